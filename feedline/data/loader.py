"""feedline.Loader: Feedline's data path, for a training loop of your own. See docs/api.md.

It is built from the parts that train.py uses, and gives the same batches. As a guest in another
program, it changes nothing global, and never waits for the other ranks.
"""

import ctypes
import math
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from itertools import cycle, islice
from multiprocessing.util import Finalize
from pkgutil import iter_modules
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, validate_call
from torch.utils._pytree import tree_leaves

from feedline import QUEUES, world
from feedline.data import frameworks, loaders, neighbours
from feedline.data.augment import Augment, AugmentOptions
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.images.crops import CentreCrop, Fit, RandomResizedCrop
from feedline.data.images.rgb import WHITE
from feedline.data.plan import Job, Plan
from feedline.data.sources.one_split import open_source
from feedline.data.stream import Load, Stream, cache_room, suited
from feedline.data.workers import MOST_WORKERS
from feedline.errors import UserError
from feedline.keys import Share, ShareBelow1
from feedline.logs import log

NAMES = "auto", "resident", *(module.name for module in iter_modules(loaders.__path__))
OMP_PAUSE_SOFT = 1  # from <omp.h>
STARTED: "weakref.WeakSet[Loader]" = weakref.WeakSet()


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
        strategy: str | Load | None = None,
        device: torch.device | str | int | None = None,
        workers: NonNegativeInt | None = None,
        seed: NonNegativeInt = 0,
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
        if fit:
            crop: Any = Fit(flip if split == "train" else 0)
        elif split == "val":
            crop = CentreCrop(fraction if image_size else 1.0)
        else:
            crop = RandomResizedCrop(scale, ratio, flip) if scale else CentreCrop(1.0, flip)
        with world.alone():
            self.dataset = source = open_source(data, split, classes, holdout)
            self._dataset = Dataset(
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
            )
        if self._dataset.dtype.is_floating_point and mean is None:
            log.warning("Float images are not normalised unless you pass mean and std.")
        self.batch_size, self.split, self.workers = batch_size, split, workers
        self.strategy, self.budget_gb = strategy, budget_gb
        self.skipped: set[str] = set()  # the unreadable files met so far, with on_error="skip"
        self._ranks = None if rank is None or world_size is None else (rank, world_size)
        self._device = None if device is None else torch.device(device)
        self._augmentation = AugmentOptions(**augmentation)
        self._next_pass = self._position = (0, 0)  # an epoch, and the batches already taken from it
        self._stream: Stream | None = None
        self._of_pass: tuple[Plan, torch.device, int] | None = None  # the last is its length
        self._chosen = strategy
        self._may_size_a_schedule: bool | None = None  # unknown until a rank reads the length
        neighbours.announce()

    @property
    def classes(self) -> list[str]:
        return self._dataset.classes

    @property
    def sampler(self) -> Self:
        """For `loader.sampler.set_epoch(epoch)`, as DDP scripts and Lightning call it."""
        return self

    @property
    def batch_sampler(self) -> frameworks.BatchSampler:
        """Always a whole epoch, so that batches are not skipped both here and by a loaded state."""
        return frameworks.BatchSampler(self, lambda: self._advance(self._next_pass[0], 0))

    @property
    def plan(self) -> Plan:
        rank, ranks = self._ranks or (world.rank(), world.size())
        size = len(self.dataset)
        return Plan(size, size, self.batch_size * ranks, self._dataset.seed, rank, ranks)

    @property
    def device(self) -> torch.device:
        """By default the GPU that the program has selected, or else the one for this rank."""
        device = self._device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if device.type != "cuda":
            return device
        if (device.index or 0) >= (gpus := torch.cuda.device_count()):
            raise UserError(
                f'device="{device}", but PyTorch sees {gpus} GPU(s). Check nvidia-smi, or leave '
                "`device` out."
            )
        if device.index is None:
            return torch.device("cuda", neighbours.own_gpu(self.plan.rank, self._world_size))
        return device

    def __len__(self) -> int:
        """This rank's batches in an epoch."""
        if self._may_size_a_schedule is None and world.size() > 1:
            self._may_size_a_schedule = not frameworks.accelerate_multiplies_steps()
            neighbours.announce()  # Lightning's ranks all come here before any takes a batch
        return self._length()

    def __iter__(self) -> Iterator[Any]:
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
        """The batch that the current pass has reached: a dict or a pair, as the samples are."""
        epoch, taken = self._position
        self._position = epoch, taken - 1  # a state that is saved after an error must not skip it
        batch = self._batch(epoch, taken - 1)
        self._position = epoch, taken
        self.skipped.update(batch.skipped.values())
        if batch.skipped and self.split == "val":  # a stand-in would be scored twice
            kept = [row for row in range(batch.size) if row not in batch.skipped]
            batch = batch.map(lambda tensor: tensor[kept])
        if getattr(self._dataset, "of_dicts", False):
            own = getattr(self.dataset, "field_names", {})  # such as "label" for "target"
            return {own.get(name) or name: batch[name] for name in vars(self._dataset)["names"]}
        if batch.targets is None:  # a pair of views that the source has made
            return batch.images
        return batch.images, batch.targets

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. If it is the one just loaded, it still continues that."""
        if epoch != self._next_pass[0]:
            self._next_pass = epoch, 0
        self._position = self._next_pass

    def state_dict(self) -> dict[str, int]:
        """How far the current pass has got. It is the same on every rank, in training."""
        return {"epoch": self._position[0], "batches": self._position[1], **self._order()}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The next pass is the rest of the saved one."""
        for key, value in self._order().items():
            if state[key] != value and state["batches"]:
                raise UserError(
                    f"This state was saved inside an epoch, with {key}={state[key]}, and this "
                    f"loader has {value}. Make them equal, or begin an epoch with set_epoch()."
                )
        self._next_pass = self._position = state["epoch"], state["batches"]

    def close(self) -> None:
        """End the workers and free any cache. Another pass would start them again."""
        if self._stream:
            self._stream.close()
        self._stream = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy that is sent to a spawned rank starts its own workers."""
        return vars(self) | {"_stream": None}

    @property
    def _world_size(self) -> int:
        """The program's ranks, which may be more than those that share this data."""
        return max(self.plan.world_size, world.size())

    def _length(self) -> int:
        plan = self.plan
        if self.split == "val":
            return val_batches(plan)
        if not plan.steps_per_epoch:
            raise UserError(
                f"There are {plan.train_size} samples, fewer than a batch of {self.batch_size} for "
                f"each of {plan.world_size} rank(s). Lower batch_size."
            )
        return plan.steps_per_epoch

    def _advance(self, epoch: int, first: int) -> Iterator[None]:
        """Move the position through an epoch, a batch at a time, and load nothing."""
        length, self._next_pass, self._of_pass = self._length(), (epoch + 1, 0), None
        for taken in range(first + 1, length + 1):
            self._position = epoch, taken
            yield
        self._position = self._next_pass

    def _order(self) -> dict[str, int]:
        """What decides which samples a batch has."""
        plan = self.plan
        return {"samples": plan.train_size, "global_batch": plan.batch_size, "seed": plan.seed}

    def _batch(self, epoch: int, number: int) -> Batch:
        # Once in a pass, since in a loop that reads every loss, the GPU idles during this call.
        self._of_pass = self._of_pass or (self.plan, self.device, self._length())
        plan, device, length = self._of_pass
        if self._stream and self._started_for != (plan, device):
            self.close()
        stream = self._stream or self._start(plan, device)
        with world.alone(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            try:
                return stream.get(epoch * length + number)
            except BaseException:  # Ctrl-C in a notebook too: the next pass starts afresh
                self.close()
                raise

    def _start(self, plan: Plan, device: torch.device) -> Stream:
        if self._may_size_a_schedule and self.split == "train" and plan.world_size > 1:
            frameworks.check_accelerate_schedule(world.size())
        load = self._load(device)
        with world.alone():
            augment = Augment(self._dataset, device, self._augmentation)
        self._stream = Stream(load, augment, partial(endless, plan, self.split))
        self._started_for = plan, device
        STARTED.add(self)
        # Unlike atexit, this also runs as a rank from mp.spawn ends, and never in a forked copy.
        # Its priority puts it before the closing of a DataLoader's queues, which have 10.
        Finalize(self, self._stream.close, exitpriority=20)
        return self._stream

    def _load(self, device: torch.device) -> Load:
        """The strategy's `load`, with this rank's share of the machine."""
        ranks_here = neighbours.count(self._world_size, device)
        workers, budget_gb, name = self.workers, self.budget_gb, self.strategy
        if workers is None:
            workers = min(neighbours.cores(self._world_size, ranks_here), MOST_WORKERS)
        if callable(name):
            return partial(name, workers=workers)
        if budget_gb is None and name != "resident":
            budget_gb = cache_room(ranks_here) / 1e9
        if name in (None, "auto"):
            name = suited(self._dataset, device, 1e9 * (budget_gb or 0))
        self._chosen = name
        nvjpeg = name in ("gpu_decode", "cached", "resident") and device.type == "cuda"
        if nvjpeg and QUEUES not in os.environ:
            warnings.warn(
                "Import feedline before the program first uses CUDA. Otherwise it cannot set "
                f"{QUEUES}, and JPEG decoding may wait behind your training step.",
                stacklevel=6,
            )
        if name in ("cached", "resident"):
            load = import_module(f"{loaders.__name__}.cached").load
            return partial(load, workers=workers, on_gpu=name == "resident", budget_gb=budget_gb)
        return partial(import_module(f"{loaders.__name__}.{name}").load, workers=workers)


def forget_streams() -> None:
    """A forked child has none of its parent's threads, so its loaders start afresh."""
    for loader in STARTED:
        # It must never be freed here, even at exit, since that would end the parent's workers.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(loader._stream))
        loader._stream = None


def pause_openmp() -> None:
    """Augmenting on the CPU starts OpenMP's threads, for which a forked child would wait for ever.

    This ends them. Each process starts its own again when it next needs them.
    """
    if STARTED and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(OMP_PAUSE_SOFT)


os.register_at_fork(before=pause_openmp, after_in_child=forget_streams)


def val_batches(plan: Plan) -> int:
    """As many as rank 0 has, if the samples suffice, since a step may hold a collective."""
    share = len(range(plan.rank, plan.val_size, plan.world_size))
    return min(share, math.ceil(plan.val_size / plan.batch_size))


def endless(plan: Plan, split: str, step: int) -> Iterator[tuple[int, Job]]:
    """One split's jobs, epoch after epoch, numbered from `step`."""
    if split == "train":
        return enumerate(plan.train_jobs(step, sys.maxsize), step)
    if len(jobs := plan.val_jobs()) < val_batches(plan):  # it has a sample less than rank 0
        jobs[-1:] = jobs[-1].parts(math.ceil(len(jobs[-1].indices) / 2))
    return enumerate(islice(cycle(jobs), step % len(jobs), None), step)
