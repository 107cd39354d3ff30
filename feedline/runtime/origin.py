"""Where the first weights come from, and what they expect: classes, and a way to prepare images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from torch import Tensor

from feedline import world
from feedline.data.crops import CentreCrop
from feedline.data.dataset import Dataset
from feedline.data.normalise import IMAGENET_MEAN, IMAGENET_STD, Statistics
from feedline.data.sources.layout import read_classes
from feedline.errors import UserError
from feedline.notes import log
from feedline.runtime import checkpoint
from feedline.runtime.config import build

USING = ("eval", "predict", "export")  # the modes that use trained weights as they are
RECORDED = ("model", "task", "image_size", "val_image_size", "augment")


@dataclass(frozen=True)
class Origin:
    """The defaults are those for random weights."""

    saved: checkpoint.Checkpoint | None = None
    classes: list[str] | None = None  # if the weights are used as they are; else the data decides
    shape: tuple[int, ...] | None = None  # of an image in a validation batch
    dtype: str = "uint8"
    float_targets: int = 0
    statistics: Statistics = IMAGENET_MEAN, IMAGENET_STD
    interpolation: str = "bilinear"
    fraction: float = CentreCrop.fraction
    squash: bool = False


def find_origin(cfg: DictConfig) -> Origin:
    """To use a checkpoint as it is, `cfg` takes on its model and preprocessing."""
    saved = (
        world.from_rank_zero(lambda: checkpoint.load(Path(cfg.weights))) if cfg.weights else None
    )
    if saved and cfg.mode in USING:
        for key in RECORDED:
            cfg[key] = saved["config"][key]
        cfg.data.max_side = saved["config"]["data"]["max_side"]
        log.info(f"Using the model, classes and preprocessing that {cfg.weights} records.")
        return Origin(saved, saved["classes"], **saved["sample"])
    if cfg.model.get("pretrained"):
        return of_pretrained(cfg, saved)
    if cfg.mode in USING:
        raise UserError(f"mode={cfg.mode} needs weights=RUN/best.pt, or model.pretrained=true.")
    if cfg.freeze_backbone and not saved:
        raise UserError("freeze_backbone=true needs weights=RUN/best.pt, or model.pretrained=true.")
    return Origin(saved)


def describe_samples(dataset: Dataset) -> dict[str, Any]:
    """For a checkpoint, so that its model can be built again without the data."""
    target = dataset.example_target
    return {
        "shape": dataset.shapes["val"],
        "dtype": str(dataset.dtype).removeprefix("torch."),
        "float_targets": len(target) if isinstance(target, Tensor) else 0,
    }


def of_pretrained(cfg: DictConfig, saved: checkpoint.Checkpoint | None) -> Origin:
    """timm describes its weights in the model's `pretrained_cfg`. This downloads none of them."""
    bare = build(cfg.model, without=("static",), channels=3, outputs=1, pretrained=False)
    if not (about := getattr(bare, "pretrained_cfg", None)):
        return Origin(saved)
    _, height, width = about["input_size"]
    if height != width or about["crop_pct"] > 1 or about["crop_mode"] == "border":
        log.info("These weights expect a padded or oblong crop. A plain, square one is used.")
    return Origin(
        saved,
        pretrained_classes(cfg, about) if cfg.mode in USING else None,
        shape=(3, height, height),
        statistics=(list(about["mean"]), list(about["std"])),
        interpolation=about["interpolation"],
        fraction=min(about["crop_pct"], 1.0),
        squash=about["crop_mode"] == "squash",
    )


def pretrained_classes(cfg: DictConfig, about: dict[str, Any]) -> list[str]:
    """As many as the head has outputs. With any other number, timm would make a new, random one."""
    from timm.data import ImageNetInfo, infer_imagenet_subset  # here: timm is slow to import

    if not (outputs := about["num_classes"]):
        raise UserError("These weights have no head. Train one first: freeze_backbone=true.")
    if cfg.data.classes:
        classes = read_classes(Path(cfg.data.classes))
    else:
        subset = infer_imagenet_subset(about)
        classes = about.get("label_names") or (ImageNetInfo(subset).label_names() if subset else [])
    if len(classes) != outputs:
        raise UserError(
            f"The pretrained head has {outputs:,} classes, and {len(classes):,} are named. List "
            "them all, in the head's order, in data.classes=FILE; or fine-tune it on yours first."
        )
    return list(classes)
