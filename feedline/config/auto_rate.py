"""optim.lr=auto and layer_decay=auto: rates that suit the weights that a run starts from."""

from statistics import median
from typing import Any

from omegaconf import DictConfig, OmegaConf

from feedline import world
from feedline.config.nodes import instantiate
from feedline.config.origin import Origin
from feedline.logs import log

# optim.lr, as a share of the size of the trained weights that a run starts from; and layer_decay
WITH_BATCH_NORM, WITHOUT = (0.005, 1.0), (0.0072, 0.7)
SCRATCH_LR = 5e-4  # for random weights


def rates(cfg: DictConfig, origin: Origin) -> dict[str, Any]:
    found = world.from_rank_zero(lambda: suited(first_weights(cfg, origin)))
    chosen = {key: value for key, value in found.items() if OmegaConf.select(cfg, key) == "auto"}
    if cfg.mode == "train":
        log.info(
            f"To suit the first weights: {', '.join(f'{k}={v:g}' for k, v in chosen.items())}."
        )
    return chosen


def first_weights(cfg: DictConfig, origin: Origin) -> dict[str, Any]:
    """Empty if they are random."""
    if origin.initial:
        return origin.initial["model"]
    if cfg.mode == "train" and cfg.model.get("pretrained"):
        return instantiate(cfg.model, without=("static",), channels=3, outputs=1).state_dict()
    return {}


def suited(state: dict[str, Any]) -> dict[str, float]:
    """Adam moves a weight by about `lr` a step, and one model's are ten times another's in size.

    Smaller rates in the early layers help a vision transformer, and not a ResNet. Batch norm is
    what tells the two kinds apart here.
    """
    layers = [each for each in state.values() if getattr(each, "ndim", 0) > 1]
    sizes = [each.square().mean().sqrt().item() for each in layers if each.is_floating_point()]
    if not sizes or not median(sizes):
        return {"optim.lr": SCRATCH_LR, "layer_decay": 1.0}
    has_batch_norm = any(name.endswith("running_var") for name in state)
    share, decay = WITH_BATCH_NORM if has_batch_norm else WITHOUT
    return {"optim.lr": float(f"{share * median(sizes):.2g}"), "layer_decay": decay}
