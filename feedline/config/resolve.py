"""Gives a value to keys that were left null or auto. It runs once, before any work."""

from typing import Any

import numpy as np
from omegaconf import DictConfig

from feedline import world
from feedline.config.nodes import new_folder, updated
from feedline.config.origin import INFERENCE, Origin
from feedline.data.images.levels import WHITE
from feedline.errors import UserError

AUTO_MAX_SIDE = 2.5  # times a crop's side: a third of a 16:9 photo then still fills the crop


def resolve(cfg: DictConfig, origin: Origin) -> DictConfig:
    """Every rank must call it, and gets the same result."""
    folder = world.from_rank_zero(lambda: cfg.run_dir or str(new_folder().absolute()))
    cfg = inherited(updated(cfg, {"run_dir": folder}), origin)
    cfg = updated(cfg, preprocessing(cfg, origin))
    cfg = updated(cfg, reading(cfg))
    if cfg.data.get("targets") == "auto":
        from feedline.config.targets import kind_of_targets

        cfg = updated(cfg, kind_of_targets(cfg, origin))
    if cfg.model.get("pretrained") and not (origin.resumed or origin.initial or origin.trained):
        from feedline.config.pretrained import size_keys

        cfg = updated(cfg, size_keys(cfg))
    if "auto" in (cfg.optim.lr, cfg.layer_decay):
        from feedline.config.auto_rate import rates

        cfg = updated(cfg, rates(cfg, origin))
    return cfg


def inherited(cfg: DictConfig, origin: Origin) -> DictConfig:
    # A run that continues has its settings by now, unless this rank cannot see the run's folder.
    if saved := origin.trained or origin.initial or (world.rank() > 0 and origin.resumed):
        from feedline.config.inherit import for_resuming, for_starting, for_using

        take = for_using if origin.trained else for_starting if origin.initial else for_resuming
        return take(cfg, saved)
    if not cfg.weights and not cfg.model.get("pretrained"):
        needy = f"mode={cfg.mode}" if cfg.mode in INFERENCE else "freeze_backbone=true"
        if cfg.mode in INFERENCE or cfg.freeze_backbone:
            raise UserError(f"{needy} needs weights=RUN/best.pt, or model.pretrained=true.")
    return cfg


def preprocessing(cfg: DictConfig, origin: Origin) -> dict[str, Any]:
    """What is not set follows the pretrained weights."""
    size, crop = cfg.image_size, cfg.augment.val
    if size is None and cfg.mode != "export" and cfg.data.image_size:
        height, width = origin.shape[1:] if origin.shape else (None, None)
        size = (height if height == width else [height, width]) or cfg.data.image_size
    changes = {
        "image_size": size,
        "val_image_size": cfg.val_image_size or size,
        "augment.interpolation": cfg.augment.interpolation or origin.interpolation,
    }
    if "fraction" in crop and crop.fraction is None:
        changes["augment.val.fraction"] = origin.fraction
        changes["augment.val.squash"] = crop.get("squash", origin.squash)
    return changes


def reading(cfg: DictConfig) -> dict[str, Any]:
    """How files are found and decoded."""
    sides = np.hstack([cfg.image_size or 0, cfg.val_image_size or 0])
    max_side = round(AUTO_MAX_SIDE * sides.max()) or None
    usual = {"max_side": max_side, "background": WHITE, "listing": 2}
    return {f"data.{key}": value for key, value in usual.items() if cfg.data.get(key) == "auto"}
