"""From the `data` and `augment` keys to a Dataset."""

from pathlib import Path

import torch
from omegaconf import DictConfig

from feedline.data.dataset import Dataset
from feedline.data.sources import Source, unlabelled
from feedline.data.sources.layout import read_classes
from feedline.errors import UserError
from feedline.runtime.config import build, plain
from feedline.runtime.origin import USING, Origin

RANDOM_WEIGHTS = Origin()
AUTO_MAX_SIDE = 2.5  # times a crop's side: a third of a 16:9 photo then still fills the crop


def make_dataset(cfg: DictConfig, origin: Origin = RANDOM_WEIGHTS) -> Dataset:
    """Keys that were left null get their values here, so that the run folder records them."""
    keys = cfg.augment
    if cfg.image_size is None and cfg.data.image_size and cfg.mode != "export":
        cfg.image_size = origin.shape[1] if origin.shape else cfg.data.image_size
    cfg.val_image_size = cfg.val_image_size or cfg.image_size
    if cfg.data.max_side == "auto":
        side = max(cfg.image_size, cfg.val_image_size) if cfg.image_size else None
        cfg.data.max_side = side and round(AUTO_MAX_SIDE * side)
    keys.interpolation = keys.interpolation or origin.interpolation
    if "fraction" in keys.val and keys.val.fraction is None:
        keys.val = {"squash": origin.squash} | plain(keys.val) | {"fraction": origin.fraction}
    dataset = Dataset(
        make_sources(cfg, origin),
        crops={"train": build(keys.train), "val": build(keys.val)},
        image_size=cfg.image_size,
        val_image_size=cfg.val_image_size,
        interpolation=keys.interpolation,
        seed=cfg.seed,
        skip_bad=cfg.data.on_error == "skip",
        mean=plain(keys)["mean"],
        std=plain(keys)["std"],
        rgb_statistics=origin.statistics,
        max_side=cfg.data.max_side,
    )
    keys.mean, keys.std = dataset.mean, dataset.std
    return dataset


def make_sources(cfg: DictConfig, origin: Origin = RANDOM_WEIGHTS) -> dict[str, Source]:
    root, classes = Path(cfg.data.root), origin.classes
    if classes is None and cfg.data.classes:
        classes = read_classes(Path(cfg.data.classes))
    no_target = torch.zeros(origin.float_targets) if origin.float_targets else 0
    try:
        if cfg.mode == "export":
            image = torch.zeros(origin.shape or (3, 1, 1), dtype=getattr(torch, origin.dtype))
            return {"val": unlabelled.Blank(image, no_target, classes or [])}
        if cfg.mode == "predict":
            tensors, key = "image_key" in cfg.data, cfg.data.get("image_key")
            return {"val": unlabelled.in_folder(root, no_target, classes or [], tensors, key)}
        options = {"root": root, "classes": classes, "training": cfg.mode not in USING}
        return build(cfg.data, without=("on_error", "image_size", "max_side"), **options)
    except OSError as error:
        raise UserError(f"Cannot open the data: {error}") from error
