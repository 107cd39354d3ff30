"""Suggests a feedline.Loader to try: in place of an ImageFolder, or of one with slow settings."""

import copy
from dataclasses import replace
from typing import Any

import torch

from feedline.data.images.normalise import IMAGENET_MEAN, IMAGENET_STD
from feedline.data.loader import Loader
from feedline.data.workers import MOST_WORKERS
from feedline.doctor.report import Change
from feedline.doctor.stages import name_of
from feedline.errors import UserError

FASTEST = "gpu_decode", "cached", "resident"
CONVERSIONS = "ToTensor", "PILToTensor", "ToImage", "ToPureTensor", "ConvertImageDtype", "ToDtype"
DEFAULTS = {  # feedline.Loader's, which need not be written
    "image_size": 224,
    "scale": (0.08, 1.0),
    "ratio": (3 / 4, 4 / 3),
    "interpolation": "bilinear",
    "flip": 0.5,
    "mean": IMAGENET_MEAN,
    "std": IMAGENET_STD,
}


def for_image_folder(loader: Any, batch: Any, on_gpu: bool) -> tuple[Change, Loader] | None:
    """Return the lines that replace a DataLoader with the same settings, and their loader.

    Return None unless it has pairs from an ImageFolder.
    """
    dataset = loader.dataset
    is_folder = all(hasattr(dataset, name) for name in ("root", "class_to_idx", "samples"))
    is_pair = isinstance(batch, list | tuple) and [getattr(t, "ndim", 0) for t in batch] == [4, 1]
    if not (is_folder and is_pair) or (shape := tuple(batch[0].shape))[1] != 3:
        return None
    keywords: dict[str, Any] = {"image_size": shape[2] if shape[2] == shape[3] else shape[2:]}
    keywords |= {"scale": None, "flip": 0, "mean": (0, 0, 0), "std": (1, 1, 1)}  # until one is met
    left_out = [] if name_of(dataset) == "ImageFolder" else [f"{name_of(dataset)}'s own code"]
    left_out += ["target_transform"] if getattr(dataset, "target_transform", None) else []
    for step in steps_of(getattr(dataset, "transform", None)):
        if (found := keywords_for(step)) is None:
            left_out.append(name_of(step))
        keywords |= found or {}

    keywords = {"holdout": 0} | {k: value for k, value in keywords.items() if value != DEFAULTS[k]}
    if torch.cuda.is_available() and not on_gpu:
        keywords["device"] = "cpu"
    given = str(dataset.root), loader.batch_size or shape[0]
    arguments = [*map(repr, given), *(f"{key}={value!r}" for key, value in keywords.items())]
    lines = ["Replace the data set, its transforms, any sampler and the DataLoader:"]
    lines += ["  import feedline", f"  loader = feedline.Loader({', '.join(arguments)})"]
    if left_out:
        lines.append(
            f"This changes your training, since it leaves out {', '.join(left_out)}. "
            "docs/api.md has the keywords for others."
        )
    try:
        other = Loader(*given, **keywords)
    except (UserError, ValueError):  # it would not work for the user either
        return None
    return Change("feedline_loader", "\n     ".join(lines), alters_training=bool(left_out)), other


def steps_of(transform: Any) -> list[Any]:
    """Return a transform's steps, with those of any Compose inside it."""
    if name_of(transform) == "Compose":
        return [step for each in transform.transforms for step in steps_of(each)]
    return [] if transform is None else [transform]


def keywords_for(step: Any) -> dict[str, Any] | None:
    """Return the Loader's keywords that do what a transform does, or None if there are none."""
    name = name_of(step) if type(step).__module__.startswith("torchvision.") else None
    if name == "RandomResizedCrop":
        mode = getattr(step.interpolation, "value", step.interpolation)
        crop = {"scale": tuple(step.scale), "ratio": tuple(step.ratio), "interpolation": mode}
        return crop if mode in ("bilinear", "bicubic") else None
    if name == "RandomHorizontalFlip":
        return {"flip": step.p}
    if name == "Normalize":
        return {"mean": tuple(map(float, step.mean)), "std": tuple(map(float, step.std))}
    unscaled = name == "ToDtype" and not step.scale
    return {} if name in CONVERSIONS and not unscaled else None


def for_feedline_loader(loader: Loader, cores: int) -> tuple[Change, Loader] | None:
    """Return a change to the loader's settings, and a copy of the loader with it, or None."""
    feed = loader.feed
    slow_strategy = feed.strategy not in (None, "auto", *FASTEST) and loader.device.type == "cuda"
    few_workers = feed.workers is not None and feed.workers < min(cores, MOST_WORKERS)
    if keywords := ["strategy"] * slow_strategy + ["workers"] * few_workers:
        unset: dict[str, Any] = dict.fromkeys(keywords)
        other = Loader.from_feed(replace(feed, **unset), loader.split)
        words = f"Leave out the loader's {' and '.join(keywords)}, so that it chooses."
        return Change("loader_settings", words), other
    if feed.dataset.transform is not None:
        (dataset := copy.copy(feed.dataset)).transform = None
        other = Loader.from_feed(replace(feed, dataset=dataset), loader.split)
        words = "transform= runs on the CPU, one image at a time. Use keywords such as jitter=."
        return Change("slow_transform", words), other
    return None
