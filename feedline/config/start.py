"""Where a job's weights come from, and what they expect: their classes and their preprocessing."""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from feedline import world
from feedline.checkpoints import storage
from feedline.checkpoints.storage import Checkpoint
from feedline.config.schema import INFERENCE
from feedline.data.images.crops import CentreCrop
from feedline.data.images.normalise import IMAGENET_MEAN, IMAGENET_STD, Statistics
from feedline.errors import UserError

ABOUT_RUN = "step", "config", "data", "classes", "train_size", "sample"


@dataclass(frozen=True)
class StartingPoint:
    """The checkpoint or the pretrained weights that a job begins from, if there are any."""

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
    return {key: checkpoint.get(key) for key in (*ABOUT_RUN, "record")} | {"stamp": stamp}


def find_starting_point(cfg: DictConfig, last: Checkpoint | None) -> StartingPoint:
    """Read what the job begins from, on all ranks together. `last` is `last_checkpoint`'s."""
    resumed, initial = world.from_rank_zero(lambda: last or last_checkpoint(cfg)), None
    if cfg.weights and not resumed:
        initial = world.from_rank_zero(lambda: load_run(Path(cfg.weights), "model"))
        if cfg.mode in INFERENCE:
            return as_trained(initial)
    if not cfg.model.get("pretrained"):
        return StartingPoint(resumed, initial)
    from feedline.config.pretrained import expected_by_timm

    return StartingPoint(resumed, initial, **expected_by_timm(cfg))


def as_trained(saved: Checkpoint) -> StartingPoint:
    """Return the starting point for using a checkpoint's weights as they are."""
    return StartingPoint(trained=saved, classes=saved["classes"], **saved["sample"])
