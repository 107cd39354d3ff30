"""Where a job's weights come from, and what they expect: their classes and their preprocessing.

This is the one place that reads a job's checkpoint. Everything else gets the `StartingPoint`.
"""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from feedline import world
from feedline.checkpoints.storage import Checkpoint
from feedline.data.images.crops import CentreCrop
from feedline.data.images.normalise import IMAGENET_MEAN, IMAGENET_STD, Statistics

INFERENCE = ("eval", "predict", "export")  # the modes that use trained weights as they are


@dataclass(frozen=True)
class StartingPoint:
    """At most one of the three checkpoints is set. The defaults are those for random weights."""

    resumed: Checkpoint | None = None  # run_dir/last.pt, which this run continues
    initial: Checkpoint | None = None  # `weights`, from which a new run starts
    trained: Checkpoint | None = None  # `weights`, which a mode of INFERENCE uses as they are

    classes: list[str] | None = None  # only for inference. In training, the data decides
    shape: tuple[int, ...] | None = None  # of an image in a validation batch
    dtype: str = "uint8"
    float_targets: int = 0
    target_scale: tuple[list[float], list[float]] | None = None
    statistics: Statistics = IMAGENET_MEAN, IMAGENET_STD
    interpolation: str = "bilinear"
    fraction: float = CentreCrop.fraction
    squash: bool = False

    @property
    def settles_range(self) -> bool:
        """Before format 3, a run could take dark 16-bit files as they are. It keeps them so."""
        return bool(self.resumed or (self.trained and self.trained["format"] < 3))


def load(path: Path) -> Checkpoint:
    from feedline.checkpoints import storage

    return storage.load(path)


def last_checkpoint(cfg: DictConfig) -> Checkpoint | None:
    """run_dir/last.pt, if this command is to continue from it."""
    last = Path(cfg.run_dir or "", "last.pt")
    return load(last) if cfg.mode == "train" and cfg.run_dir and last.exists() else None


def find_starting_point(cfg: DictConfig, last: Checkpoint | None) -> StartingPoint:
    """Every rank must call it. `last` is the result of `last_checkpoint`, if that is at hand."""
    resumed, initial = world.from_rank_zero(lambda: last or last_checkpoint(cfg)), None
    if cfg.weights and not resumed:
        initial = world.from_rank_zero(lambda: load(Path(cfg.weights)))
        if cfg.mode in INFERENCE:
            return as_trained(initial)
    if not cfg.model.get("pretrained"):
        return StartingPoint(resumed, initial)
    from feedline.config.pretrained import expected_by_timm

    return StartingPoint(resumed, initial, **expected_by_timm(cfg))


def as_trained(saved: Checkpoint) -> StartingPoint:
    return StartingPoint(trained=saved, classes=saved["classes"], **saved["sample"])
