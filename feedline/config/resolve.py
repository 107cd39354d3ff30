"""Gives a value to keys that were left null or auto. It runs once, before any work."""

from typing import Any

import numpy as np
from omegaconf import DictConfig

from feedline import keys, world
from feedline.config import schema
from feedline.config.nodes import new_folder, plain, updated
from feedline.config.origin import INFERENCE, Origin
from feedline.data.images.levels import WHITE
from feedline.errors import UserError
from feedline.logs import log

AUTO_MAX_SIDE = 2.5  # times a crop's side: a third of a 16:9 photo then still fills the crop
KEPT_BY_WEIGHTS = ("model", "task", "image_size", "val_image_size", "augment")
AUTO_KEYS = "max_side", "background", "listing"
PIXEL_KEYS = "max_side", "background", "max_value"


def resolve(cfg: DictConfig, origin: Origin) -> DictConfig:
    """Every rank must call it, and gets the same result."""
    folder = world.from_rank_zero(lambda: cfg.run_dir or str(new_folder().absolute()))
    cfg = updated(cfg, {"run_dir": folder, "nproc": world.local_size()})
    for step in from_checkpoint, preprocessing, reading, kind_of_targets:
        if changes := step(cfg, origin):
            cfg = updated(cfg, changes)
    if cfg.optim.lr == "auto":
        from feedline.config.auto_rate import peak_rate

        cfg = updated(cfg, peak_rate(cfg, origin))
    return cfg


def from_checkpoint(cfg: DictConfig, origin: Origin) -> dict[str, Any]:
    """A checkpoint that is used as it is brings its own model and preprocessing."""
    if saved := origin.trained:
        from feedline.config.saved import trusted

        log.info(f"Using the model, classes and preprocessing that {cfg.weights} records.")
        kept = {key: saved["config"][key] for key in KEPT_BY_WEIGHTS}
        kept |= {f"data.{key}": saved["config"]["data"][key] for key in PIXEL_KEYS}
        keys.check(schema.Train, plain(updated(cfg, trusted(kept, cfg, cfg.weights))))
        return kept
    if not cfg.weights and not cfg.model.get("pretrained"):
        needy = f"mode={cfg.mode}" if cfg.mode in INFERENCE else "freeze_backbone=true"
        if cfg.mode in INFERENCE or cfg.freeze_backbone:
            raise UserError(f"{needy} needs weights=RUN/best.pt, or model.pretrained=true.")
    return {}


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


def reading(cfg: DictConfig, origin: Origin) -> dict[str, Any]:
    """How files are found and decoded. To a run that has begun, `auto` is what it began with."""
    sides = np.hstack([cfg.image_size or 0, cfg.val_image_size or 0])
    max_side = round(AUTO_MAX_SIDE * sides.max()) or None
    usual = {"max_side": max_side, "background": WHITE, "listing": 2}
    if origin.resumed:
        usual |= origin.resumed["config"]["data"]
    chosen = {f"data.{key}": usual[key] for key in AUTO_KEYS if cfg.data.get(key) == "auto"}
    if not origin.resumed:
        return chosen
    from feedline.config.saved import trusted

    return trusted(chosen, cfg, f"{cfg.run_dir}/last.pt")


def kind_of_targets(cfg: DictConfig, origin: Origin) -> dict[str, Any]:
    """Targets are read as the task needs them, or as the checkpoint had them."""
    if cfg.data.get("targets") != "auto":
        return {}
    kind = cfg.task._target_.rpartition(".")[2]
    if origin.trained:
        kind = "classification"
        if origin.float_targets:
            kind = "multilabel" if origin.classes else "regression"
    kinds = {"classification": "classes", "multilabel": "multilabel", "regression": "regression"}
    return {"data.targets": kinds.get(kind.lower(), "auto")}
