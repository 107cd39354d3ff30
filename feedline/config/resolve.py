"""Gives a value to keys that were left null or auto. After this, nothing changes a key."""

from typing import Any

import numpy as np
from omegaconf import DictConfig

from feedline import world
from feedline.config import schema
from feedline.config.nodes import plain, updated
from feedline.config.pretrained import (
    INFERENCE,
    checkpoint_in_use,
    pretrained_cfg,
    run_in_progress,
    size_of_weights,
)
from feedline.config.saved import trusted
from feedline.config.sweep import new_folder
from feedline.data.images.levels import WHITE
from feedline.errors import UserError
from feedline.logs import log

AUTO_MAX_SIDE = 2.5  # times a crop's side: a third of a 16:9 photo then still fills the crop
AUTO_LR = 0.005  # times the size of the trained weights that a run starts from
SCRATCH_LR = 5e-4  # for random ones
KEPT_BY_WEIGHTS = ("model", "task", "image_size", "val_image_size", "augment")
AUTO_KEYS = "max_side", "background", "listing"
PIXEL_KEYS = "max_side", "background", "max_value"


def resolve(cfg: DictConfig) -> DictConfig:
    """Every rank must call it, and gets the same result."""
    for step in run_folder, from_checkpoint, preprocessing, reading, kind_of_targets, peak_rate:
        cfg = updated(cfg, step(cfg))
    return cfg


def run_folder(cfg: DictConfig) -> dict[str, Any]:
    folder = world.from_rank_zero(lambda: cfg.run_dir or str(new_folder().absolute()))
    return {"run_dir": folder, "nproc": world.local_size()}


def from_checkpoint(cfg: DictConfig) -> dict[str, Any]:
    """A checkpoint that is used as it is brings its own model and preprocessing."""
    if saved := checkpoint_in_use(cfg):
        log.info(f"Using the model, classes and preprocessing that {cfg.weights} records.")
        kept = {key: saved["config"][key] for key in KEPT_BY_WEIGHTS}
        kept |= {f"data.{key}": saved["config"]["data"][key] for key in PIXEL_KEYS}
        schema.check(plain(updated(cfg, trusted(kept, cfg, cfg.weights))), None)
        return kept
    if not cfg.weights and not cfg.model.get("pretrained"):
        needy = f"mode={cfg.mode}" if cfg.mode in INFERENCE else "freeze_backbone=true"
        if cfg.mode in INFERENCE or cfg.freeze_backbone:
            raise UserError(f"{needy} needs weights=RUN/best.pt, or model.pretrained=true.")
    return {}


def preprocessing(cfg: DictConfig) -> dict[str, Any]:
    """What is not set follows the pretrained weights."""
    expected, size, crop = pretrained_cfg(cfg), cfg.image_size, cfg.augment.val
    if expected.approximate:
        log.info("These weights expect a padded or oblong crop. A plain, square one is used.")
    if size is None and cfg.mode != "export" and cfg.data.image_size:
        height, width = expected.shape[1:] if expected.shape else (None, None)
        size = (height if height == width else [height, width]) or cfg.data.image_size
    changes = {
        "image_size": size,
        "val_image_size": cfg.val_image_size or size,
        "augment.interpolation": cfg.augment.interpolation or expected.interpolation,
    }
    if "fraction" in crop and crop.fraction is None:
        changes["augment.val.fraction"] = expected.fraction
        changes["augment.val.squash"] = crop.get("squash", expected.squash)
    return changes


def reading(cfg: DictConfig) -> dict[str, Any]:
    """How files are found and decoded. To a run that has begun, `auto` is what it began with."""
    sides = np.hstack([cfg.image_size or 0, cfg.val_image_size or 0])
    max_side = round(AUTO_MAX_SIDE * sides.max()) or None
    usual = {"max_side": max_side, "background": WHITE, "listing": 2}
    if begun := run_in_progress(cfg):
        usual |= begun["config"]["data"]
    chosen = {f"data.{key}": usual[key] for key in AUTO_KEYS if cfg.data.get(key) == "auto"}
    return trusted(chosen, cfg, f"{cfg.run_dir}/last.pt") if begun else chosen


def kind_of_targets(cfg: DictConfig) -> dict[str, Any]:
    """Targets are read as the task needs them, or as the checkpoint had them."""
    if cfg.data.get("targets") != "auto":
        return {}
    kind = cfg.task._target_.rpartition(".")[2]
    if saved := checkpoint_in_use(cfg):
        kind = "classification"
        if saved["sample"]["float_targets"]:
            kind = "multilabel" if saved["classes"] else "regression"
    kinds = {"classification": "classes", "multilabel": "multilabel", "regression": "regression"}
    return {"data.targets": kinds.get(kind.lower(), "auto")}


def peak_rate(cfg: DictConfig) -> dict[str, Any]:
    """Adam moves a weight by about `lr` a step, and one model's are ten times another's in size."""
    if cfg.optim.lr != "auto":
        return {}
    if begun := run_in_progress(cfg):
        return trusted({"optim.lr": begun["config"]["optim"]["lr"]}, cfg, f"{cfg.run_dir}/last.pt")
    if not (size := cfg.mode == "train" and world.from_rank_zero(lambda: size_of_weights(cfg))):
        return {"optim.lr": SCRATCH_LR}
    rate = float(f"{AUTO_LR * size:.2g}")
    log.info(f"optim.lr={rate:g}, to suit weights of a typical size of {size:.2g}.")
    return {"optim.lr": rate}
