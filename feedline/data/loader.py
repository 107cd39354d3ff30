"""feedline.Loader: Feedline's data path, for any training loop. See docs/api.md.

train.py gets its batches from it too. As a guest in another program, it changes nothing global,
and never waits for the other ranks.
"""

from collections.abc import Callable, Iterator, Sequence
from pkgutil import iter_modules
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, validate_call
from torch.utils._pytree import tree_leaves

from feedline import world
from feedline.data import frameworks, loaders, neighbours
from feedline.data.augment import AugmentOptions
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.feed import Feed, Load
from feedline.data.images.crops import CentreCrop, Fit, RandomResizedCrop
from feedline.data.images.formats import WHITE
from feedline.data.plan import Plan
from feedline.data.samplers import Orders
from feedline.data.sources.one_split import open_source
from feedline.errors import UserError
from feedline.keys import Share, ShareBelow1
from feedline.logs import log

NAMES = "auto", "resident", *(module.name for module in iter_modules(loaders.__path__))
CHECK_EVERY, ENOUGH_TO_JUDGE = 50, 200  # steps and samples, for the share that cannot be read


class Loader:
    """Yields (images, targets), or dicts, on the device: this rank's share, cropped and normalised.

    Each pass over it is the next epoch. The rank and the device are looked up when they are
    needed, so it may be created before the process group is.
    """

    prefetch_factor = None  # Accelerate reads it, with `batch_sampler` and `collate_fn`

    @validate_call(config=ConfigDict(arbitrary_types_allowed=True))
    def __init__(
        self,
        data: Any,
        batch_size: PositiveInt = 64,
        *,
        split: Literal["train", "val"] = "train",
        image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = 224,
        image_size_schedule: Sequence[Any] | None = None,
        strategy: str | Load | None = None,
        device: torch.device | str | int | None = None,
        workers: NonNegativeInt | None = None,
        seed: NonNegativeInt = 0,
        sampler: Any = None,
        rank: NonNegativeInt | None = None,
        world_size: PositiveInt | None = None,
        scale: tuple[float, float] | None = (0.08, 1.0),
        ratio: tuple[float, float] | None = None,
        flip: Share = 0.5,
        fraction: Share = 0.875,
        interpolation: Literal["bilinear", "bicubic"] = "bilinear",
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        max_side: PositiveInt | None = None,
        background: tuple[int, int, int] | None = WHITE,
        max_value: PositiveFloat | None = None,
        fit: bool = False,
        transform: Callable[..., Any] | None = None,
        views: PositiveInt | list[dict[str, Any]] | None = None,
        classes: list[str] | None = None,
        holdout: ShareBelow1 | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        budget_gb: Annotated[float, Field(ge=0)] | None = None,
        **augmentation: Any,
    ) -> None:
        if isinstance(strategy, str) and strategy not in NAMES:
            raise UserError(f"There is no strategy {strategy}. There are: {', '.join(NAMES)}.")
        if (rank is None) != (world_size is None) or (rank or 0) >= (world_size or 1):
            raise UserError("Give both rank and world_size, with the rank below it, or neither.")
        if views and split == "val":
            raise UserError('views is for split="train". Validation has one view, the centre.')
        if sampler is not None and split == "val":
            raise UserError('sampler is for split="train". Validation takes each sample once.')
        if fit:
            crop: Any = Fit(flip if split == "train" else 0)
        elif split == "val":
            crop = CentreCrop(fraction if image_size else 1.0)
        else:
            crop = RandomResizedCrop(scale, ratio, flip) if scale else CentreCrop(1.0, flip)
        with world.alone():
            source = open_source(data, split, classes, holdout)
        dataset = Dataset(
            {split: source},
            {split: crop},
            image_size,
            interpolation=interpolation,
            seed=seed,
            on_error=on_error,
            mean=mean,
            std=std,
            max_side=max_side,
            background=background,
            max_value=max_value,
            transform=transform,
            views=views,
            size_schedule=image_size_schedule if split == "train" else None,
        )
        if dataset.dtype.is_floating_point and mean is None:
            log.warning("Float images are not normalised unless you pass mean and std.")
        orders = None if sampler is None else Orders(sampler, seed, source, data)
        size = orders.length if orders else len(source)
        sizes = (size, 0) if split == "train" else (0, size)
        feed = Feed(
            dataset,
            Plan(*sizes, batch_size, seed, orders=orders, sizes=dataset.sizes),
            AugmentOptions(**augmentation),
            strategy=strategy,
            workers=workers,
            budget_gb=budget_gb,
            ranks=None if rank is None or world_size is None else (rank, world_size),
            given_device=None if device is None else torch.device(device),
        )
        self._attach(feed, split)
        neighbours.announce()

    @classmethod
    def from_feed(cls, feed: Feed, split: str) -> Self:
        """Make a loader for one split of a feed, whose workers it shares with any other."""
        loader = cls.__new__(cls)
        loader._attach(feed, split)
        return loader

    def _attach(self, feed: Feed, split: str) -> None:
        self.feed, self.split = feed, split
        self.dataset, self.classes = feed.dataset.sources[split], feed.dataset.classes
        self.batch_size = feed.rank_plan.batch_size
        self.skipped = feed.skipped  # the unreadable files met so far, with on_error="skip"
        self._next_pass = self._position = (0, 0)  # an epoch, and the batches already taken from it
        self._may_size_a_schedule: bool | None = None  # unknown until a rank reads the length

    @property
    def device(self) -> torch.device:
        return self.feed.device

    @property
    def sampler(self) -> frameworks.Sampler:
        return frameworks.Sampler(self)

    @property
    def batch_sampler(self) -> frameworks.BatchSampler:
        """Cover a whole epoch, so that batches are not skipped both here and by a loaded state."""
        return frameworks.BatchSampler(self, lambda: self._advance(self._next_pass[0], 0))

    def __len__(self) -> int:
        """Count this rank's batches in an epoch."""
        if self._may_size_a_schedule is None and world.size() > 1:
            self._may_size_a_schedule = not frameworks.accelerate_multiplies_steps()
            neighbours.announce()  # Lightning's ranks all come here before any takes a batch
        return self._length()

    def batches(self, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        """Yield the batches for the steps after `start`, up to `stop` or else that epoch's end.

        Steps count on through the epochs, so a run resumes from its step alone.
        """
        length = self._length()
        stop = (start // max(length, 1) + 1) * length if stop is None else stop
        self.feed.close_if_moved()
        unreadable = 0
        for step in range(start + 1, stop + 1):
            batch = self.feed.get(self.split, step - 1)
            unreadable += len(batch.skipped)
            if self.split == "train" and (step % min(CHECK_EVERY, length) == 0 or step == stop):
                seen = (step - start) * self.batch_size
                if seen >= min(ENOUGH_TO_JUDGE, length * self.batch_size // 2):
                    check_skipped(unreadable, seen, "training", self.feed.max_skipped)
            yield batch

    def __iter__(self) -> Iterator[Any]:
        """Yield the next epoch, or the rest of a loaded one, as a DataLoader would."""
        if self.split == "val":
            frameworks.keep_lightning_means_exact()
        elif (state := frameworks.state_left_in_lightning(self)) and (
            state["epoch"] == self._next_pass[0]
        ):
            self.load_state_dict(state)
        for _ in self._advance(*self._next_pass):
            if len(tree_leaves(batch := self.collate_fn())[0]):
                yield batch

    def collate_fn(self, _samples: object = None) -> Any:
        """Return the batch that the current pass has reached, as a dict or a pair."""
        epoch, taken = self._position
        self._position = epoch, taken - 1  # a state that is saved after an error must not skip it
        batch = self.feed.get(self.split, self._first_of_pass + taken - 1)
        self._position = epoch, taken
        if batch.skipped and self.split == "val":  # a fallback sample would be scored twice
            batch = batch.take([row for row in range(batch.size) if row not in batch.skipped])
        if (dataset := self.feed.dataset).of_dicts:
            own = self.dataset.field_names  # such as "label" for "target"
            present = batch.as_dict()  # mixing leaves out any text
            return {own.get(name) or name: batch[name] for name in dataset.names if name in present}
        if batch.targets is None:  # a pair of views that the source has made
            return batch.images
        return batch.images, batch.targets

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. If it is the one just loaded, it still continues that."""
        if epoch != self._next_pass[0]:
            self._next_pass = epoch, 0
        self._position = self._next_pass

    def state_dict(self) -> dict[str, int]:
        """Return how far the current pass has got. In training, all ranks have the same."""
        return {"epoch": self._position[0], "batches": self._position[1], **self._order()}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Make the next pass the rest of the saved one."""
        for key, value in self._order().items():
            if state[key] != value and state["batches"]:
                raise UserError(
                    f"This state was saved inside an epoch, with {key}={state[key]}, and this "
                    f"loader has {value}. Make them equal, or begin an epoch with set_epoch()."
                )
        self._next_pass = self._position = state["epoch"], state["batches"]

    def close(self) -> None:
        """End the workers and free any cache. Another pass would start them again."""
        self.feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _length(self) -> int:
        plan = self.feed.plan
        if self.split == "val":
            return len(plan.val_jobs())
        if not plan.steps_per_epoch:
            raise UserError(
                f"There are {plan.train_size} samples, fewer than a batch of {self.batch_size} for "
                f"each of {plan.world_size} rank(s). Lower batch_size."
            )
        return plan.steps_per_epoch

    def _advance(self, epoch: int, first: int) -> Iterator[None]:
        """Move the position through an epoch, a batch at a time, and load nothing."""
        # All this is looked up once a pass, since a loop that reads each loss idles the GPU here.
        length, self._next_pass = self._length(), (epoch + 1, 0)
        self._first_of_pass = epoch * length if self.split == "train" else 0
        self.feed.close_if_moved()
        starts_training = self.split == "train" and not self.feed.stream
        if starts_training and self._may_size_a_schedule and self.feed.plan.world_size > 1:
            frameworks.check_accelerate_schedule(world.size())
        for taken in range(first + 1, length + 1):
            self._position = epoch, taken
            yield
        self._position = self._next_pass

    def _order(self) -> dict[str, int]:
        """Return the settings that decide which samples a batch has."""
        plan = self.feed.plan
        return {"samples": len(self.dataset), "global_batch": plan.batch_size, "seed": plan.seed}


def check_skipped(skipped: int, samples: int, split: str, most: float) -> None:
    """Refuse to go on once more than the share `most` of the samples could not be read."""
    if skipped > most * samples:
        raise UserError(
            f"{skipped:,} of {samples:,} {split} samples could not be read, which is more than "
            f"data.max_skipped={most} allows. mode=check lists the files, with the reasons."
        )
