"""Gives a value to the keys that were left null or auto. It runs once, before any work."""

import secrets
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from omegaconf import DictConfig, OmegaConf

from feedline import world
from feedline.config.inherit import inherit
from feedline.config.nodes import instantiate, plain, updated
from feedline.config.schema import INFERENCE
from feedline.config.start import StartingPoint, bare_model
from feedline.data.images.formats import WHITE
from feedline.data.sources.classes import read_classes
from feedline.data.sources.index import few
from feedline.data.views import sizes_by_epoch
from feedline.errors import UserError
from feedline.logs import log

AUTO_MAX_SIDE = 2.5  # times a crop's side: a third of a 16:9 photo then still fills the crop
SCRATCH_LR = 5e-4  # optim.lr=auto, for random weights, unless a recipe has a scratch_lr
# For trained weights: optim.lr, as a share of their size; and layer_decay.
WITH_BATCH_NORM, WITHOUT_BATCH_NORM = (0.005, 1.0), (0.0072, 0.7)
FALLING = "loss", "mae", "mse"  # the built-in scores of which less is better
RISING = (
    *("top1", "top5", "f1", "balanced_accuracy", "auroc", "map", "knn"),
    *("miou", "dice", "pixel_accuracy"),
)
BUILT_IN_SCORES = dict.fromkeys(FALLING, "min") | dict.fromkeys(RISING, "max")


def resolve(cfg: DictConfig, start: StartingPoint) -> DictConfig:
    """Return the run's final settings. Every rank must call it, and gets the same result.

    A key comes from the command, or else from the checkpoint, or else from the steps below.
    """
    check_weights(cfg, start)
    if start.trained:
        cfg = inherit(cfg, cfg.mode, start.trained)
    elif start.initial:
        cfg = inherit(cfg, "start", start.initial)
    elif start.resumed and world.rank() > 0:  # `checked` did this, if this rank sees the folder
        cfg = inherit(cfg, "resume", start.resumed)
    if taken := [key for key in cfg.given.get("inherited", ()) if not key.startswith("choices.")]:
        say = log.info if cfg.mode == "train" else log.debug  # a trained model's keys are no news
        say(f"These keys come from the checkpoint, and not from conf/: {', '.join(taken)}.")

    for step in (
        run_dir,
        monitor_mode,
        sizes_and_crops,
        decoding,
        kind_of_targets,
        model_size,
        rates,
    ):
        if changes := step(cfg, start):
            cfg = updated(cfg, changes)
    return cfg


def check_weights(cfg: DictConfig, start: StartingPoint) -> None:
    """Refuse a run that needs trained weights and has none, or has them for other classes."""
    if not (start.resumed or cfg.weights or cfg.model.get("pretrained")):
        needy = f"mode={cfg.mode}" if cfg.mode in INFERENCE else "freeze_backbone=true"
        if cfg.mode in INFERENCE or cfg.freeze_backbone:
            raise UserError(f"{needy} needs weights=RUN/best.pt, or model.pretrained=true.")
    if start.trained and cfg.data.classes:
        trained_on = start.trained["classes"]
        if read_classes(Path(cfg.data.classes), cfg.data.get("encoding")) != trained_on:
            raise UserError(
                f"data.classes={cfg.data.classes} differs from the classes that the model was "
                f"trained on, which are {few(trained_on)}, in that order. Leave it out."
            )


def run_dir(cfg: DictConfig, start: StartingPoint) -> dict[str, Any]:
    """Choose a folder if the command names none. All ranks must call it, and get rank 0's."""
    return {"run_dir": world.from_rank_zero(lambda: cfg.run_dir or str(new_folder().absolute()))}


def new_folder() -> Path:
    """Return an unused name under runs/, for a run or a sweep."""
    return Path("runs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}")


def monitor_mode(cfg: DictConfig, start: StartingPoint) -> dict[str, Any]:
    """Say whether a built-in `monitor` should rise or fall, and refuse to guess for any other."""
    if cfg.monitor_mode and not cfg.monitor:
        raise UserError("monitor_mode needs the score's name too. Add monitor=NAME.")
    if cfg.mode != "train" or cfg.monitor_mode or not cfg.monitor:
        return {}
    if cfg.monitor in BUILT_IN_SCORES:
        return {"monitor_mode": BUILT_IN_SCORES[cfg.monitor]}
    raise UserError(
        f"monitor={cfg.monitor} is not a built-in score. If it is your own, add monitor_mode=max "
        "where higher is better, or monitor_mode=min.\n"
        f"The built-in scores are: {', '.join(BUILT_IN_SCORES)}."
    )


def sizes_and_crops(cfg: DictConfig, start: StartingPoint) -> dict[str, Any]:
    """Choose the sizes, the interpolation and the validation crop that the weights expect."""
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


def decoding(cfg: DictConfig, start: StartingPoint) -> dict[str, Any]:
    """Choose how files are found and decoded."""
    scheduled = sizes_by_epoch(plain(cfg)["image_size_schedule"] or []).values()
    sides = np.hstack([cfg.image_size or 0, cfg.val_image_size or 0, *scheduled])
    max_side = round(AUTO_MAX_SIDE * sides.max()) or None
    usual = {"max_side": max_side, "background": WHITE, "listing": 2}
    return {f"data.{key}": value for key, value in usual.items() if cfg.data.get(key) == "auto"}


def kind_of_targets(cfg: DictConfig, start: StartingPoint) -> dict[str, Any]:
    """Choose how targets are read: as the task needs them, or as the checkpoint had them."""
    if cfg.data.get("targets") != "auto":
        return {}
    kind = cfg.task._target_.rpartition(".")[2]
    if start.trained:
        kind = "classification"
        if start.float_targets:
            kind = "multilabel" if start.classes else "regression"
    kinds = {"classification": "classes", "multilabel": "multilabel", "regression": "regression"}
    return {"data.targets": kinds.get(kind.lower(), "auto")}


def model_size(cfg: DictConfig, start: StartingPoint) -> dict[str, Any]:
    """Return keys that tell a pretrained transformer the image's size, if it has no checkpoint.

    It has a weight for each position, which timm then resamples.
    """
    if not cfg.model.get("pretrained") or start.resumed or start.initial or start.trained:
        return {}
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


def rates(cfg: DictConfig, start: StartingPoint) -> dict[str, Any]:
    """Choose an auto optim.lr or layer_decay for the first weights. All ranks must call it."""
    if "auto" not in (cfg.optim.lr, cfg.layer_decay):
        return {}
    scratch = cfg.get("scratch_lr", SCRATCH_LR)
    found = world.from_rank_zero(lambda: rates_for(first_weights(cfg, start), scratch))
    chosen = {key: value for key, value in found.items() if OmegaConf.select(cfg, key) == "auto"}
    if cfg.mode == "train":
        values = ", ".join(f"{key}={value:g}" for key, value in chosen.items())
        log.info(f"Chose {values}, to suit the weights that training starts from.")
    return chosen


def first_weights(cfg: DictConfig, start: StartingPoint) -> dict[str, Any]:
    """Return the state dict that a new run starts from, or an empty one for random weights."""
    if start.initial:
        return start.initial["model"]
    if cfg.mode == "train" and cfg.model.get("pretrained"):
        return instantiate(cfg.model, without=("static",), channels=3, outputs=1).state_dict()
    return {}


def rates_for(state: dict[str, Any], scratch: float = SCRATCH_LR) -> dict[str, float]:
    """Return the optim.lr and the layer_decay with which to fine-tune a state dict.

    Adam moves a weight by about `lr` a step, and one model's are ten times another's in size.
    Smaller rates in the early layers help a vision transformer, and not a ResNet. Batch norm is
    what tells the two kinds apart here.
    """
    layers = [each for each in state.values() if getattr(each, "ndim", 0) > 1]
    sizes = [each.square().mean().sqrt().item() for each in layers if each.is_floating_point()]
    if not sizes or not median(sizes):
        return {"optim.lr": scratch, "layer_decay": 1.0}
    has_batch_norm = any(name.endswith("running_var") for name in state)
    share, decay = WITH_BATCH_NORM if has_batch_norm else WITHOUT_BATCH_NORM
    return {"optim.lr": float(f"{share * median(sizes):.2g}"), "layer_decay": decay}
