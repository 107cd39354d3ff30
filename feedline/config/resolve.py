"""Gives a value to keys that were left null or auto. It runs once, before any work."""

from statistics import median
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf

from feedline import world
from feedline.config.nodes import instantiate, new_folder, updated
from feedline.config.start import INFERENCE, StartingPoint
from feedline.data.images.rgb import WHITE
from feedline.errors import UserError
from feedline.logs import log

AUTO_MAX_SIDE = 2.5  # times a crop's side: a third of a 16:9 photo then still fills the crop


def resolve(cfg: DictConfig, start: StartingPoint) -> DictConfig:
    """Every rank must call it, and gets the same result."""
    folder = world.from_rank_zero(lambda: cfg.run_dir or str(new_folder().absolute()))
    cfg = inherited(updated(cfg, {"run_dir": folder}), start)
    cfg = updated(cfg, preprocessing(cfg, start))
    cfg = updated(cfg, reading(cfg))
    if cfg.data.get("targets") == "auto":
        cfg = updated(cfg, kind_of_targets(cfg, start))
    if cfg.model.get("pretrained") and not (start.resumed or start.initial or start.trained):
        from feedline.config.pretrained import size_keys

        cfg = updated(cfg, size_keys(cfg))
    if "auto" in (cfg.optim.lr, cfg.layer_decay):
        cfg = updated(cfg, rates(cfg, start))
    return cfg


def inherited(cfg: DictConfig, start: StartingPoint) -> DictConfig:
    # A run that continues has its settings by now, unless this rank cannot see the run's folder.
    if saved := start.trained or start.initial or (world.rank() > 0 and start.resumed):
        from feedline.config.inherit import for_resuming, for_starting, for_using

        take = for_using if start.trained else for_starting if start.initial else for_resuming
        return take(cfg, saved)
    if not cfg.weights and not cfg.model.get("pretrained"):
        needy = f"mode={cfg.mode}" if cfg.mode in INFERENCE else "freeze_backbone=true"
        if cfg.mode in INFERENCE or cfg.freeze_backbone:
            raise UserError(f"{needy} needs weights=RUN/best.pt, or model.pretrained=true.")
    return cfg


def preprocessing(cfg: DictConfig, start: StartingPoint) -> dict[str, Any]:
    """What is not set follows the pretrained weights."""
    size, crop = cfg.image_size, cfg.augment.val
    if size is None and cfg.mode != "export" and cfg.data.image_size:
        height, width = start.shape[1:] if start.shape else (None, None)
        size = (height if height == width else [height, width]) or cfg.data.image_size
    changes = {
        "image_size": size,
        "val_image_size": cfg.val_image_size or size,
        "augment.interpolation": cfg.augment.interpolation or start.interpolation,
    }
    if "fraction" in crop and crop.fraction is None:
        changes["augment.val.fraction"] = start.fraction
        changes["augment.val.squash"] = crop.get("squash", start.squash)
    return changes


def reading(cfg: DictConfig) -> dict[str, Any]:
    """How files are found and decoded."""
    sides = np.hstack([cfg.image_size or 0, cfg.val_image_size or 0])
    max_side = round(AUTO_MAX_SIDE * sides.max()) or None
    usual = {"max_side": max_side, "background": WHITE, "listing": 2}
    return {f"data.{key}": value for key, value in usual.items() if cfg.data.get(key) == "auto"}


# optim.lr, as a share of the size of the trained weights that a run starts from; and layer_decay
WITH_BATCH_NORM, WITHOUT = (0.005, 1.0), (0.0072, 0.7)
SCRATCH_LR = 5e-4  # for random weights


def rates(cfg: DictConfig, start: StartingPoint) -> dict[str, Any]:
    found = world.from_rank_zero(lambda: suited(first_weights(cfg, start)))
    chosen = {key: value for key, value in found.items() if OmegaConf.select(cfg, key) == "auto"}
    if cfg.mode == "train":
        log.info(
            f"To suit the first weights: {', '.join(f'{k}={v:g}' for k, v in chosen.items())}."
        )
    return chosen


def first_weights(cfg: DictConfig, start: StartingPoint) -> dict[str, Any]:
    """Empty if they are random."""
    if start.initial:
        return start.initial["model"]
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


def kind_of_targets(cfg: DictConfig, start: StartingPoint) -> dict[str, Any]:
    """Targets are read as the task needs them, or as the checkpoint had them."""
    kind = cfg.task._target_.rpartition(".")[2]
    if start.trained:
        kind = "classification"
        if start.float_targets:
            kind = "multilabel" if start.classes else "regression"
    kinds = {"classification": "classes", "multilabel": "multilabel", "regression": "regression"}
    return {"data.targets": kinds.get(kind.lower(), "auto")}
