"""What feedline.Loader does so that Lightning and Accelerate treat it as they do a DataLoader.

Neither library is imported here. A program that uses one has already done that.
"""

import gc
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from feedline.errors import UserError

LIGHTNING = "lightning.pytorch", "pytorch_lightning"


def calling_trainer() -> tuple[Any, Any]:
    """Return Lightning's package and its Trainer if that asks for a batch, or else two Nones."""
    for frame, _ in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").removesuffix(".trainer.trainer")
        if package in LIGHTNING and "self" in frame.f_locals:
            return sys.modules[package], frame.f_locals["self"]
    return None, None


def state_left_in_lightning(loader: object) -> dict[str, int] | None:
    """Return the loader's saved state, if Lightning is resuming and has not handed it over.

    It hands states over as it sets the data up. `estimated_stepping_batches` makes it do that
    before it has read the checkpoint. See github.com/Lightning-AI/pytorch-lightning/issues/20550.
    """
    loop: Any = getattr(calling_trainer()[1], "fit_loop", None)
    if not (states := getattr(loop, "_combined_loader_states_to_load", None)):
        return None
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
    return next((state for each, state in zip(stateful, states) if each is loader), None)


def keep_lightning_means_exact() -> None:
    """Give the calling Trainer a callback that makes it count logged samples in floats.

    With `sync_dist`, it divides by the ranks' mean number of samples, which it rounds down. That
    is exact only with padding. See github.com/Lightning-AI/pytorch-lightning/issues/21859.
    """
    lightning, trainer = calling_trainer()
    if not trainer or any(type(each).__module__ == __name__ for each in trainer.callbacks):
        return

    class ExactMeans(lightning.Callback):  # type: ignore[name-defined]
        def on_validation_batch_end(self, trainer: Any, *_: object, **__: object) -> None:
            for metric in getattr(trainer, "_results", {}).values():
                if hasattr(metric, "cumulated_batch_size"):
                    metric.cumulated_batch_size = metric.cumulated_batch_size.float()

        on_test_batch_end = on_validation_batch_end

    trainer.callbacks.append(ExactMeans())


def accelerate_multiplies_steps() -> bool:
    """Return whether Accelerate has prepared a scheduler that steps once for every rank."""
    if not (module := sys.modules.get("accelerate.scheduler")):
        return False
    kind = module.AcceleratedScheduler  # `prepare` tells a loader nothing, so it has to look
    schedulers = [each for each in gc.get_referrers(kind) if type(each) is kind]
    return any(each.step_with_optimizer and not each.split_batches for each in schedulers)


def check_accelerate_schedule(ranks: int) -> None:
    """Refuse a scheduler that was sized from len(loader), and that Accelerate would speed up."""
    if accelerate_multiplies_steps():
        raise UserError(
            f"Accelerate steps a prepared scheduler {ranks} times for each batch, but len(loader) "
            "is already one rank's share, so a schedule made from it would end too early. Create "
            "the Accelerator with dataloader_config=DataLoaderConfiguration(split_batches=True), "
            "which steps the scheduler once, and count the schedule in this rank's steps."
        )


@dataclass
class Sampler:
    """What scripts that were written for a DistributedSampler ask of `loader.sampler`."""

    loader: Any

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def __len__(self) -> int:
        """Count a rank's samples, rounded up, so that no script takes any for left out."""
        plan = self.loader.feed.plan
        samples = plan.train_size if self.loader.split == "train" else plan.val_size
        return math.ceil(samples / plan.world_size)


@dataclass
class BatchSampler:
    """Lets Accelerate's `skip_first_batches` build a DataLoader from a loader's attributes.

    It moves the loader through an epoch, and names no samples. That DataLoader then calls
    `collate_fn` for each batch that it does not skip, and so gets the loader's own.
    """

    loader: Any
    positions: Callable[[], Iterator[object]]

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[list[int]]:
        return ([] for _ in self.positions())
