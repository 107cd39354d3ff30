"""What the first weights expect: their classes, and a way to prepare images."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

from omegaconf import DictConfig

from feedline import checkpoint, world
from feedline.config.nodes import instantiate, plain
from feedline.data.images.crops import CentreCrop
from feedline.data.images.normalise import IMAGENET_MEAN, IMAGENET_STD, Statistics
from feedline.data.sources.layout import read_classes
from feedline.errors import UserError

INFERENCE = ("eval", "predict", "export")  # the modes that use trained weights as they are


@dataclass(frozen=True)
class PretrainedCfg:
    """The defaults are those for random weights."""

    classes: list[str] | None = None  # only for inference. In training, the data decides
    shape: tuple[int, ...] | None = None  # of an image in a validation batch
    dtype: str = "uint8"
    float_targets: int = 0
    target_scale: tuple[list[float], list[float]] | None = None
    statistics: Statistics = IMAGENET_MEAN, IMAGENET_STD
    interpolation: str = "bilinear"
    fraction: float = CentreCrop.fraction
    squash: bool = False
    approximate: bool = False  # they expect a padded or oblong crop, and get a square one


def pretrained_cfg(cfg: DictConfig) -> PretrainedCfg:
    if saved := checkpoint_in_use(cfg):
        return PretrainedCfg(saved["classes"], **saved["sample"])
    about = cfg.model.get("pretrained") and timm_description(json.dumps(plain(cfg.model)))
    if not about:
        return PretrainedCfg()
    _, height, width = about["input_size"]
    return PretrainedCfg(
        pretrained_classes(cfg, about) if cfg.mode in INFERENCE else None,
        shape=(3, height, height),
        statistics=(list(about["mean"]), list(about["std"])),
        interpolation=about["interpolation"],
        fraction=min(about["crop_pct"], 1.0),
        squash=about["crop_mode"] == "squash",
        approximate=height != width or about["crop_pct"] > 1 or about["crop_mode"] == "border",
    )


def checkpoint_in_use(cfg: DictConfig) -> checkpoint.Checkpoint | None:
    """What `weights` says of itself, if this mode uses it as it is."""
    if not cfg.weights or cfg.mode not in INFERENCE:
        return None
    return world.from_rank_zero(lambda: checkpoint.describe(Path(cfg.weights)))


def run_in_progress(cfg: DictConfig) -> checkpoint.Checkpoint | None:
    """What run_dir/last.pt says of itself, if this command is to continue from it."""
    if cfg.mode != "train" or not cfg.run_dir:
        return None
    last = Path(cfg.run_dir, "last.pt")
    return world.from_rank_zero(lambda: checkpoint.describe(last) if last.exists() else None)


def size_of_weights(cfg: DictConfig) -> float | None:
    """The root mean square of the first weights, in their median layer. None if they are random."""
    if cfg.weights:
        state = checkpoint.load(Path(cfg.weights))["model"]
    elif cfg.model.get("pretrained"):
        state = instantiate(cfg.model, without=("static",), channels=3, outputs=1).state_dict()
    else:
        return None
    layers = [each for each in state.values() if getattr(each, "ndim", 0) > 1]
    sizes = [each.square().mean().sqrt().item() for each in layers if each.is_floating_point()]
    return median(sizes) if sizes else None


@cache
def timm_description(model_keys: str) -> dict[str, Any] | None:
    """timm describes its weights in the model's `pretrained_cfg`. This downloads none of them."""
    node = DictConfig(json.loads(model_keys))
    bare = instantiate(node, without=("static",), channels=3, outputs=1, pretrained=False)
    return getattr(bare, "pretrained_cfg", None)


def pretrained_classes(cfg: DictConfig, about: dict[str, Any]) -> list[str]:
    """As many as the head has outputs. With any other number, timm would make a new, random one."""
    from timm.data import ImageNetInfo, infer_imagenet_subset  # here: timm is slow to import

    if not (outputs := about["num_classes"]):
        raise UserError("These weights have no head. Train one first: freeze_backbone=true.")
    if cfg.data.classes:
        classes = read_classes(Path(cfg.data.classes))
    else:
        subset = infer_imagenet_subset(about)
        classes = about.get("label_names") or (ImageNetInfo(subset).label_names() if subset else [])
    if len(classes) != outputs:
        raise UserError(
            f"The pretrained head has {outputs:,} classes, and {len(classes):,} are named. List "
            "them all, in the head's order, in data.classes=FILE; or fine-tune it on yours first."
        )
    return list(classes)
