"""The lines that put feedline.Loader in place of a script's ImageFolder, with the same settings."""

from typing import Any

import torch

import feedline
from feedline.data.images.normalise import IMAGENET_MEAN, IMAGENET_STD
from feedline.doctor.advice import Suggestion
from feedline.errors import UserError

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


def suggest(loader: Any, batch: Any, on_gpu: bool) -> tuple[Suggestion, Any] | None:
    """The lines, and the loader that they make. None unless it has pairs from an ImageFolder."""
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
        other = feedline.Loader(*given, **keywords)
    except (UserError, ValueError):  # it would not work for the user either
        return None
    return Suggestion("feedline_loader", "\n     ".join(lines), "ladder", not left_out), other


def name_of(thing: Any) -> str:
    return getattr(thing, "__name__", type(thing).__name__)


def steps_of(transform: Any) -> list[Any]:
    if name_of(transform) == "Compose":
        return [step for each in transform.transforms for step in steps_of(each)]
    return [] if transform is None else [transform]


def keywords_for(step: Any) -> dict[str, Any] | None:
    """None for a transform that has none."""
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
