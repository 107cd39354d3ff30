"""A trained model with its task and its preprocessing, for the modes and for feedline.load."""

import torch
from omegaconf import DictConfig
from torch import Tensor

from feedline.checkpoints.state import Attributes, module_of, saved_entry
from feedline.config.start import StartingPoint
from feedline.data.batch import Batch, Target
from feedline.data.feed import Feed
from feedline.data.loader import Loader
from feedline.data.sources import Source
from feedline.data.sources.unlabelled import Given
from feedline.errors import UserError
from feedline.training import tasks
from feedline.training.acceleration import MixedPrecision
from feedline.training.networks import make_network


class Trained:
    """A checkpoint's task and network in eval mode, for the data of this feed."""

    def __init__(self, cfg: DictConfig, start: StartingPoint, feed: Feed) -> None:
        self.loader, self.augment = Loader.from_feed(feed, "val"), feed.make_augment()
        self.amp, self.passes = MixedPrecision(cfg.precision, feed.device), cfg.accumulate
        self.task = tasks.make_task(cfg, self.loader)
        self.network = make_network(cfg, start, self.task, self.loader)
        tasks.set_up(self.task, self.network)
        if start.trained and "task" in start.trained:  # only training may need some of it
            saved = saved_entry(start.trained, "task", feed.device)
            Attributes(self.task).load_state_dict(saved, strict=False)
        self.network.eval()
        module_of(self.task).eval()

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Tensor:
        """Return the float32 outputs for a batch."""
        with self.amp.autocast():
            return tasks.predict(self.task, self.network, batch, self.passes)


def placeholder(start: StartingPoint) -> Target:
    """Return a target of the trained kind, for samples that have none."""
    return torch.zeros(start.float_targets) if start.float_targets else 0


def without_data(start: StartingPoint) -> dict[str, Source]:
    """Return a source of one blank sample, of the kind that the model takes."""
    if start.shape == ():
        raise UserError("This model takes no images. Build it, and load the checkpoint's `model`.")
    image = torch.zeros(start.shape or (3, 1, 1), dtype=getattr(torch, start.dtype))
    return {"val": Given([image], placeholder(start), start.classes or [])}
