"""Finds what timm's pretrained weights expect: their preprocessing and their classes."""

from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig
from timm.data import ImageNetInfo, infer_imagenet_subset

from feedline.config.nodes import instantiate
from feedline.config.schema import INFERENCE
from feedline.data.sources.classes import read_classes
from feedline.errors import UserError
from feedline.logs import log


def bare_model(cfg: DictConfig) -> Any:
    """Build the model with random weights, only to read what timm says about it."""
    return instantiate(cfg.model, without=("static",), channels=3, outputs=1, pretrained=False)


def size_keys(cfg: DictConfig) -> dict[str, Any]:
    """Return the keys that tell a transformer the image's size.

    It has a weight for each position, which timm then resamples.
    """
    about = getattr(model := bare_model(cfg), "pretrained_cfg", {})
    if not about.get("fixed_input_size") or not cfg.image_size:
        return {}
    size, found = np.broadcast_to(cfg.image_size, 2), dict[str, Any]()
    if hasattr(model, "dynamic_img_size"):  # it can also take other sizes later, and pad to a patch
        size = size + -size % model.patch_embed.patch_size
        found = {"dynamic_img_size": True, "dynamic_img_pad": True}
    if size.tolist() != list(about["input_size"][1:]):
        found["img_size"] = size.tolist()
    return {f"model.{key}": value for key, value in found.items() if key not in cfg.model}


def expected_by_timm(cfg: DictConfig) -> dict[str, Any]:
    """Return the fields of a `StartingPoint` for timm's weights, without downloading those."""
    if not (about := getattr(bare_model(cfg), "pretrained_cfg", None)):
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
    """Return the names of the pretrained head's classes.

    There must be as many as it has outputs, or timm would make a new, random head.
    """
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
