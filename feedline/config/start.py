"""Where a run's weights come from, and what they expect: their classes and their preprocessing."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from feedline import world
from feedline.checkpoints import storage
from feedline.checkpoints.storage import Checkpoint
from feedline.config.nodes import instantiate
from feedline.config.schema import INFERENCE
from feedline.data.images.crops import CentreCrop
from feedline.data.images.normalise import IMAGENET_MEAN, IMAGENET_STD, Statistics
from feedline.data.sources.classes import read_classes
from feedline.errors import UserError
from feedline.logs import log

ABOUT_RUN = "step", "config", "data", "classes", "train_size", "sample"


@dataclass(frozen=True)
class StartingPoint:
    """The checkpoint or the pretrained weights that a run begins from, if there are any."""

    resumed: Checkpoint | None = None  # run_dir/last.pt, without its state; this run continues it
    initial: Checkpoint | None = None  # `weights`, from which a new run starts
    trained: Checkpoint | None = None  # `weights`, which a mode of INFERENCE uses as they are

    classes: list[str] | None = None  # only for inference. In training, the data decides
    shape: tuple[int, ...] | None = None  # of an image in a validation batch
    dtype: str = "uint8"
    float_targets: int = 0
    target_scale: tuple[list[float], list[float]] | None = None
    any_range: bool = False  # whether dark 16-bit files may be taken as they are
    statistics: Statistics = IMAGENET_MEAN, IMAGENET_STD
    interpolation: str = "bilinear"
    fraction: float = CentreCrop.fraction
    squash: bool = False

    @property
    def dependencies(self) -> dict[str, str]:
        """The digests of the files and networks that this run must share with its checkpoint."""
        saved = self.resumed or self.trained
        return dict(saved["data"]["dependencies"]) if saved and saved["data"] else {}


def load_run(path: Path, *entries: str) -> Checkpoint:
    """Load a checkpoint that train.py wrote, which must have these entries of its state."""
    checkpoint = storage.load(path)
    if missing := [key for key in (*ABOUT_RUN, *entries) if key not in checkpoint]:
        raise UserError(f'{path} has no "{missing[0]}", so it is not a checkpoint of train.py\'s.')
    return checkpoint


def last_checkpoint(cfg: DictConfig) -> Checkpoint | None:
    """Return what run_dir/last.pt says about its run, if this command is to continue that."""
    path = Path(cfg.run_dir or "", "last.pt")
    if cfg.mode != "train" or not cfg.run_dir or not (stamp := storage.stamp_of(path)):
        return None
    checkpoint = load_run(path)
    return {key: checkpoint.get(key) for key in (*ABOUT_RUN, "record", "val_size")} | {
        "stamp": stamp
    }


def find_starting_point(cfg: DictConfig, last: Checkpoint | None) -> StartingPoint:
    """Read what the run begins from, on all ranks together. `last` is `last_checkpoint`'s."""
    resumed, initial = world.from_rank_zero(lambda: last or last_checkpoint(cfg)), None
    if cfg.weights and not resumed:
        initial = world.from_rank_zero(lambda: load_run(Path(cfg.weights), "model"))
        if cfg.mode in INFERENCE:
            return as_trained(initial)
    start = StartingPoint(resumed, initial)
    return as_pretrained(cfg, start) if cfg.model.get("pretrained") else start


def as_trained(saved: Checkpoint) -> StartingPoint:
    """Return the starting point for using a checkpoint's weights as they are."""
    return StartingPoint(trained=saved, classes=saved["classes"], **saved["sample"])


def as_pretrained(cfg: DictConfig, start: StartingPoint) -> StartingPoint:
    """Add what timm's pretrained weights expect, without downloading them."""
    if not (about := getattr(bare_model(cfg), "pretrained_cfg", None)):
        return start
    _, height, width = about["input_size"]
    if height != width or about["crop_pct"] > 1 or about["crop_mode"] == "border":
        log.info("These weights expect a padded or oblong crop. A plain, square one is used.")
    return replace(
        start,
        classes=pretrained_classes(cfg, about) if cfg.mode in INFERENCE else None,
        shape=(3, height, height),
        statistics=(list(about["mean"]), list(about["std"])),
        interpolation=about["interpolation"],
        fraction=min(about["crop_pct"], 1.0),
        squash=about["crop_mode"] == "squash",
    )


def bare_model(cfg: DictConfig) -> Any:
    """Build the nn.Module with random weights, only to read what timm says about it."""
    return instantiate(cfg.model, without=("static",), channels=3, outputs=1, pretrained=False)


def pretrained_classes(cfg: DictConfig, about: dict[str, Any]) -> list[str]:
    """Return the names of the pretrained head's classes.

    There must be as many as it has outputs, or timm would make a new, random head.
    """
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if not (outputs := about["num_classes"]):
        raise UserError("These weights have no head. Train one first: freeze_backbone=true.")
    if cfg.data.classes:
        classes = read_classes(Path(cfg.data.classes), cfg.data.get("encoding"))
    else:
        subset = infer_imagenet_subset(about)
        classes = about.get("label_names") or (ImageNetInfo(subset).label_names() if subset else [])
    if len(classes) != outputs:
        raise UserError(
            f"The pretrained head has {outputs:,} classes, and {len(classes):,} are named. List "
            "them all, in the head's order, in data.classes=FILE; or fine-tune it on yours first."
        )
    return list(classes)
