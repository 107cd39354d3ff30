"""A trained model with its task and its preprocessing, for the modes and for feedline.load."""

import torch
from omegaconf import DictConfig
from torch import Tensor

from feedline.checkpoints.state import module_of
from feedline.config.start import StartingPoint
from feedline.data.batch import Batch, Target
from feedline.data.dataset import Dataset
from feedline.data.sources import Source
from feedline.data.sources.unlabelled import Blank
from feedline.errors import UserError
from feedline.training import tasks
from feedline.training.acceleration import MixedPrecision
from feedline.training.inputs import make_augment
from feedline.training.networks import make_network


class Trained:
    def __init__(
        self, cfg: DictConfig, start: StartingPoint, dataset: Dataset, device: torch.device
    ) -> None:
        self.amp, self.passes = MixedPrecision(cfg.precision, device), cfg.accumulate
        self.augment = make_augment(cfg, dataset, self.amp)
        self.task = tasks.make_task(cfg, start, dataset, device)
        self.network = make_network(cfg, start, self.task, self.augment, self.amp).eval()
        module_of(self.task).eval()

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Tensor:
        """float32 outputs."""
        with self.amp.autocast():
            return tasks.predict(self.task, self.network, batch, self.passes)


def placeholder(start: StartingPoint) -> Target:
    """Stands in for a target where there is none."""
    return torch.zeros(start.float_targets) if start.float_targets else 0


def without_data(start: StartingPoint) -> dict[str, Source]:
    """One blank sample, of the kind that the model takes."""
    if start.shape == ():
        raise UserError("This model takes no images. Build it, and load the checkpoint's `model`.")
    image = torch.zeros(start.shape or (3, 1, 1), dtype=getattr(torch, start.dtype))
    return {"val": Blank(image, placeholder(start), start.classes or [])}
