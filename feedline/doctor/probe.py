"""Runs inside the script. It takes the training loader through these phases:

    baseline    its own batches
    replay      one batch over and over, which gives the ceiling
    transfers   the same, with each copy to the GPU and each wait for it timed
    unblocked   the same, pinned, and copied with non_blocking=True
    trial       its own batches, from another number of workers
    feedline    the batches of the feedline.Loader that the doctor would suggest

The training loader is the one whose batches are followed by a backward pass.
"""

import copy
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from feedline.doctor import report, stages, timing
from feedline.files import write_atomically

PHASES = "warm_up", "baseline", "replay", "transfers", "unblocked", "trial", "feedline"
MIN_STEPS = 6  # in each phase
LEAD = 3  # the ranks agree on a change of phase this many steps ahead
MAX_WARM_UP = 3  # times --seconds
MAX_UNTIMED = 20  # if this many batches are trained on and no step is recognised, none will be
FEEDLINE_STEPS = 48  # of which the later half count. By then, it has no batches made in advance
ORIGINALS: dict[type, Any] = {}  # each watched class's own __iter__


@cache
def the_probe() -> "Probe":
    """Return this process's one probe. It needs FEEDLINE_DOCTOR, which the doctor sets."""
    return Probe(**json.loads(os.environ["FEEDLINE_DOCTOR"]))


def original_iter(loader: Any) -> Iterator[Any]:
    """Return what `iter(loader)` would give without the doctor."""
    return next(own(loader) for kind, own in ORIGINALS.items() if isinstance(loader, kind))


def watch(kind: Any) -> None:
    """Patch `kind`, which is DataLoader or feedline.Loader, so that every iteration is timed.

    The second may use the first for its own jobs, and those are not timed.
    """

    def timed(loader: Any) -> Iterator[Any]:
        is_inner = len(ORIGINALS) > 1 and type(loader.dataset).__name__ == "ByJob"
        return original_iter(loader) if is_inner else TimedIterator(the_probe(), loader)

    ORIGINALS[kind], kind.__iter__ = kind.__iter__, timed


def install() -> None:
    """Patch torch to count backward passes, and to time every DataLoader."""
    probe, backward = the_probe(), torch.autograd.backward

    @wraps(backward)
    def counted(*args: Any, **options: Any) -> Any:
        probe.count_backward()
        return backward(*args, **options)

    torch.autograd.backward = counted
    watch(DataLoader)


class Replay:
    """Yields one batch without end, in place of the script's loader and at no cost."""

    def __init__(self, batch: Any) -> None:
        self.batch = tree_map(lambda leaf: leaf, batch)  # the script may alter its containers
        self.versions = self.versions_now()

    def versions_now(self) -> list[int]:
        """Return each tensor's count of changes in place."""
        tensors = (leaf for leaf in tree_leaves(self.batch) if isinstance(leaf, Tensor))
        return [each._version for each in tensors if not each.is_inference()]  # those have none

    def __iter__(self) -> Iterator[Any]:
        """Yield the batch. Copying takes time, so it is copied only if the script changes it."""
        changed = self.versions_now() != self.versions

        def fresh(x: Tensor) -> Tensor:
            return torch.empty_like(x, pin_memory=x.is_pinned()).copy_(x) if changed else x

        while True:
            yield tree_map_only(Tensor, fresh, self.batch)


class TimedIterator:
    """What the script gets for `iter(loader)`. It tells the probe when each step ends."""

    def __init__(self, probe: "Probe", loader: Any) -> None:
        began = time.perf_counter()
        self.probe, self.loader, self.taken = probe, loader, 0
        self.handed_at = 0.0  # when the script got its last batch
        self.backwards = self.batches = 0  # the probe's counts at that time
        self.real: Any = None if probe.replaces(loader) else original_iter(loader)
        self.waited = time.perf_counter() - began  # since the last step ended
        self.asked = timing.Moment()  # when this step first asked for a batch
        probe.save()

    def __iter__(self) -> "TimedIterator":
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        probe = self.probe
        if self.taken and probe.backwards > self.backwards:
            probe.step_ended(self, time.perf_counter() - self.handed_at)
            self.waited, self.asked = 0, timing.Moment()
        began = time.perf_counter()
        batch = next(probe.substitutes if probe.replaces(self.loader) else self.real)
        if not self.taken:  # an epoch's last batch may be short, so its first is the one to replay
            self.first = Replay(batch)
        self.taken, probe.batches = self.taken + 1, probe.batches + 1
        self.backwards, self.batches = probe.backwards, probe.batches
        self.handed_at = time.perf_counter()
        self.waited += self.handed_at - began
        return batch


class Probe:
    """Takes the training loader through the phases, and saves its `notes` for the doctor.

    Each method begin_PHASE begins that phase or, if it does not apply, skips ahead or finishes.
    """

    def __init__(self, folder: str, seconds: float) -> None:
        self.folder, self.seconds = Path(folder), seconds
        self.loader: Any = None
        self.backwards = self.batches = 0  # so far, of any loader
        self.trained_on: set[int] = set()  # values of `batches` at which a backward pass ran
        self.other_batches = 0  # that the last step took from other loaders
        self.substitutes: Iterator[Any] = iter(())
        self.notes: dict[str, Any] = {"done": False, "steps": 0, "times": {}}
        self.saved_at = 0.0
        self.unpatch: Callable[[], Any] = lambda: None
        self.begin("warm_up")

    def replaces(self, loader: Any) -> bool:
        """Return whether the script now gets `substitutes` in place of this loader's batches."""
        return loader is self.loader and self.phase not in ("warm_up", "baseline")

    def begin(self, phase: str) -> None:
        self.phase, self.began, self.steps = phase, time.perf_counter(), timing.StepTimes()
        self.notes["times"][phase] = self.steps.ended

    def save(self) -> None:
        self.notes["rank"] = dist.get_rank() if dist.is_initialized() else 0
        write_atomically(self.folder / f"{os.getpid()}.json", json.dumps(self.notes).encode())
        self.saved_at = time.perf_counter()

    def count_backward(self) -> None:
        """Count a backward pass, and give up if the loop's steps are never recognised."""
        self.backwards += 1
        if self.notes["steps"]:
            return
        self.trained_on.add(self.batches)
        if len(self.trained_on) > MAX_UNTIMED:
            self.finish(unrecognised_loop=True)

    def finish(self, **notes: Any) -> NoReturn:
        """Save the notes and wait to be killed, so that not even a `finally` block runs."""
        self.notes |= {"done": True, **notes}
        self.save()
        while self.folder.exists():
            time.sleep(1)
        os._exit(1)  # the doctor has gone

    def step_ended(self, iterator: TimedIterator, seconds: float) -> None:
        """Note a step, which took `seconds` once it had its batch, and maybe change phase."""
        if self.loader is None or iterator.loader.dataset is self.loader.dataset:
            self.loader = iterator.loader  # a script may build its loader anew for each epoch
        if iterator.loader is not self.loader:
            self.notes["second_loader"] = True
            return
        self.notes["steps"] += 1
        before, self.other_batches = self.other_batches, self.batches - iterator.batches
        if self.other_batches <= before:  # more than before means a validation inside the step
            self.steps.add((iterator.waited, seconds, iterator.taken), iterator.asked)
        if changing := self.time_is_up():
            self.steps.collect(wait=True)
            if self.phase == PHASES[-1]:
                self.finish()
            getattr(self, f"begin_{PHASES[PHASES.index(self.phase) + 1]}")(iterator)
        if changing or self.notes["steps"] == 1 or time.perf_counter() > self.saved_at + 0.5:
            self.save()

    def time_is_up(self) -> bool:
        """Return whether the phase ends here. The first rank to be ready names the step for all."""
        agreed = self.folder / f"{self.phase}.step"
        if not agreed.is_symlink() and self.phase_is_long_enough():
            with suppress(FileExistsError):
                agreed.symlink_to(str(self.notes["steps"] + LEAD))
        return agreed.is_symlink() and self.notes["steps"] >= int(os.readlink(agreed))

    def phase_is_long_enough(self) -> bool:
        steps, elapsed = len(self.steps.ended), (time.perf_counter() - self.began) / self.seconds
        queue = stages.batches_in_advance(self.loader)
        if self.phase == "warm_up":  # until the batches that piled up at the start are gone
            return steps >= LEAD and (steps >= queue or elapsed > MAX_WARM_UP)
        if self.phase == "baseline":
            return elapsed > 1 and steps >= max(MIN_STEPS, queue)
        if self.phase == "feedline":
            return steps >= (FEEDLINE_STEPS if elapsed < MAX_WARM_UP else 2 * MIN_STEPS)
        rounds = self.notes["trial_workers"] if self.phase == "trial" else 0
        share = 0.1 if self.phase == "transfers" else 0.5
        return elapsed > share and steps >= MIN_STEPS * max(rounds, 1)

    def begin_baseline(self, iterator: TimedIterator) -> None:
        self.notes["loop"] = timing.line_of_the_script()
        self.notes |= stages.describe(self.loader, iterator.first.batch)
        self.begin("baseline")

    def begin_replay(self, iterator: TimedIterator) -> None:
        self.substitutes = iter(iterator.first)
        self.begin("replay")

    def begin_transfers(self, iterator: TimedIterator) -> None:
        if not torch.cuda.is_initialized():
            return self.begin_trial(iterator)
        self.unpatch = timing.time_transfers(self.notes.setdefault("transfers", {}))
        self.begin("transfers")

    def begin_unblocked(self, iterator: TimedIterator) -> None:
        self.unpatch()
        if not report.slow_copies(self.notes):
            return self.begin_trial(iterator)
        self.substitutes = iter(Replay(pin_memory(next(self.substitutes))))
        self.unpatch = timing.unblock()
        self.begin("unblocked")

    def begin_trial(self, iterator: TimedIterator) -> None:
        """Profile the loader, and try another number of workers if that may help."""
        self.unpatch()
        self.notes["stages"] = stages.profile(self.loader, self.seconds / 5)
        if (workers := stages.workers_to_try(self.notes)) is None:
            return self.begin_feedline(iterator)
        other = copy.copy(self.loader)
        # Through vars(), since a DataLoader refuses to have some of these set once it is built.
        vars(other).update(num_workers=workers, persistent_workers=workers > 0, _iterator=None)
        other.prefetch_factor = 2 if workers else None
        self.notes["trial_workers"], self.substitutes = workers, endless(other)
        self.begin("trial")

    def begin_feedline(self, iterator: TimedIterator) -> None:
        self.substitutes = iter(())  # which ends the trial's workers
        if not report.is_slow(self.notes):
            self.finish()
        from feedline.doctor import suggestions  # it imports the whole data engine

        if isinstance(self.loader, DataLoader):
            batch, on_gpu = iterator.first.batch, self.notes["on_gpu"]
            found = suggestions.for_image_folder(self.loader, batch, on_gpu)
        else:
            found = suggestions.for_feedline_loader(self.loader, self.notes["cores"])
        if not found:
            self.finish()
        self.notes["suggestion"], other = found
        if other is None:
            self.finish()
        self.substitutes = endless(other)
        self.begin("feedline")


def endless(loader: Any) -> Iterator[Any]:
    """Yield the loader's batches, epoch after epoch."""
    while True:
        yield from original_iter(loader)
