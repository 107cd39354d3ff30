"""optim.lr=auto: a learning rate that suits the weights that a run starts from."""

from statistics import median
from typing import Any

from omegaconf import DictConfig

from feedline import world
from feedline.config.nodes import instantiate
from feedline.config.origin import Origin
from feedline.logs import log

AUTO_LR = 0.005  # times the size of the trained weights that a run starts from
SCRATCH_LR = 5e-4  # for random ones


def peak_rate(cfg: DictConfig, origin: Origin) -> dict[str, Any]:
    """Adam moves a weight by about `lr` a step, and one model's are ten times another's in size."""
    size = cfg.mode == "train" and world.from_rank_zero(lambda: size_of_weights(cfg, origin))
    if not size:
        return {"optim.lr": SCRATCH_LR}
    rate = float(f"{AUTO_LR * size:.2g}")
    log.info(f"optim.lr={rate:g}, to suit weights of a typical size of {size:.2g}.")
    return {"optim.lr": rate}


def size_of_weights(cfg: DictConfig, origin: Origin) -> float | None:
    """The root mean square of the first weights, in their median layer. None if they are random."""
    if origin.initial:
        state = origin.initial["model"]
    elif cfg.model.get("pretrained"):
        state = instantiate(cfg.model, without=("static",), channels=3, outputs=1).state_dict()
    else:
        return None
    layers = [each for each in state.values() if getattr(each, "ndim", 0) > 1]
    sizes = [each.square().mean().sqrt().item() for each in layers if each.is_floating_point()]
    return median(sizes) if sizes else None
