"""What timm's pretrained weights expect: their preprocessing and their classes."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from timm.data import ImageNetInfo, infer_imagenet_subset

from feedline.config.nodes import instantiate
from feedline.config.origin import INFERENCE
from feedline.data.sources.classes import read_classes
from feedline.errors import UserError
from feedline.logs import log


def expected_by_timm(cfg: DictConfig) -> dict[str, Any]:
    """timm describes its weights in the model's `pretrained_cfg`. This downloads none of them."""
    bare = instantiate(cfg.model, without=("static",), channels=3, outputs=1, pretrained=False)
    if not (about := getattr(bare, "pretrained_cfg", None)):
        return {}
    _, height, width = about["input_size"]
    if height != width or about["crop_pct"] > 1 or about["crop_mode"] == "border":
        log.info("These weights expect a padded or oblong crop. A plain, square one is used.")
    return {
        "classes": pretrained_classes(cfg, about) if cfg.mode in INFERENCE else None,
        "shape": (3, height, height),
        "statistics": (list(about["mean"]), list(about["std"])),
        "interpolation": about["interpolation"],
        "fraction": min(about["crop_pct"], 1.0),
        "squash": about["crop_mode"] == "squash",
    }


def pretrained_classes(cfg: DictConfig, about: dict[str, Any]) -> list[str]:
    """As many as the head has outputs. With any other number, timm would make a new, random one."""
    if not (outputs := about["num_classes"]):
        raise UserError("These weights have no head. Train one first: freeze_backbone=true.")
    if cfg.data.classes:
        classes = read_classes(Path(cfg.data.classes), cfg.data.get("encoding"))
    else:
        subset = infer_imagenet_subset(about)
        classes = about.get("label_names") or (ImageNetInfo(subset).label_names() if subset else [])
    if len(classes) != outputs:
        raise UserError(
            f"The pretrained head has {outputs:,} classes, and {len(classes):,} are named. List "
            "them all, in the head's order, in data.classes=FILE; or fine-tune it on yours first."
        )
    return list(classes)
