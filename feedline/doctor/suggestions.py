"""Suggests a feedline.Loader to try: in place of an ImageFolder, or of one with slow settings."""

import copy
from dataclasses import replace
from typing import Any

import torch

from feedline.data.images.encoded import BASELINE, shares_of_kinds
from feedline.data.images.normalise import IMAGENET_MEAN, IMAGENET_STD
from feedline.data.loader import Loader
from feedline.data.workers import MOST_WORKERS
from feedline.doctor.report import LARGE_PHOTO, Suggestion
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


def for_image_folder(loader: Any, batch: Any, on_gpu: bool) -> tuple[Suggestion, Any] | None:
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
    return Suggestion("feedline_loader", "\n     ".join(lines), "ladder", not left_out), other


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


def for_feedline_loader(loader: Loader, cores: int) -> tuple[Suggestion, Loader | None]:
    """Return a change, and a copy of the loader with it if its gain would show at once."""
    feed = loader.feed
    slow_strategy = feed.strategy not in (None, "auto", *FASTEST) and loader.device.type == "cuda"
    few_workers = feed.workers is not None and feed.workers < min(cores, MOST_WORKERS)
    if keywords := ["strategy"] * slow_strategy + ["workers"] * few_workers:
        unset: dict[str, Any] = dict.fromkeys(keywords)
        other = Loader.from_feed(replace(feed, **unset), loader.split)
        words = f"Leave out the loader's {' and '.join(keywords)}, so that it chooses."
        return Suggestion("loader_settings", words, "ladder"), other
    if feed.dataset.transform is not None:
        (dataset := copy.copy(feed.dataset)).transform = None
        other = Loader.from_feed(replace(feed, dataset=dataset), loader.split)
        words = "transform= runs on the CPU, one image at a time. Use keywords such as jitter=."
        return Suggestion("slow_transform", words, "transform"), other
    return without_a_trial(loader), None


def without_a_trial(loader: Any) -> Suggestion:
    """Return advice whose gain cannot be measured here, such as a larger cache."""
    dataset = loader.feed.dataset
    if (megapixels := dataset.decoded_bytes / 3e6) > LARGE_PHOTO:
        side = round(2.5 * max(dataset.shape[1:]))
        words = (
            f'The photos have {megapixels:.1f} megapixels. Pass max_side={side}, strategy="cached".'
        )
        return Suggestion("large_photos", words, "slow_files")
    if loader.feed.name in FASTEST[1:] and not loader.state_dict()["epoch"]:
        words = "None, perhaps: the loader's cache was still filling, so later epochs are faster."
        return Suggestion("first_epoch", words, "slow_files")
    if loader.feed.name in FASTEST[1:]:
        words = (
            "If the loader's cache cannot hold all the images, raise budget_gb or pass max_side."
        )
        return Suggestion("small_cache", words, "slow_files")
    if (slow := 1 - shares_of_kinds(dataset.info)[BASELINE]) > 0.2:
        words = f"{slow:.0%} of the samples are not baseline JPEG files, so cores must make them."
    else:
        words = "The storage, the decoder or the cores cannot keep up."
    words += ' Unless your source changes its images, pass strategy="cached" and a large budget_gb.'
    return Suggestion("uncached", words, "slow_files")
