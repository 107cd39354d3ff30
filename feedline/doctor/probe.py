"""Runs inside the script. It takes the training DataLoader through these phases:

    as_is       its own batches
    replay      one batch over and over, which gives the ceiling
    transfers   the same, with each copy to the GPU and each wait for it timed
    unblocked   the same, pinned, and copied with non_blocking=True
    trial       its own batches, from another number of workers

The training loader is the one whose batches are followed by a backward pass.
"""

import copy
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from feedline.doctor import advice, guard, stages, transfers
from feedline.doctor.replay import Replay
from feedline.doctor.steps import Mark, Steps
from feedline.files import write_atomically

LEAST_STEPS, LEAD = 6, 3  # in a phase; and how far ahead the ranks agree on a change of phase
LONGEST_WARM_UP = 3  # times --seconds
PLENTY = 100  # steps, for all the phases after as_is
UNFOLLOWED = 20  # if so many batches are trained on, and no step is seen, none will be
own_iterator = DataLoader.__iter__


def install() -> None:
    probe, backward = Probe(**json.loads(os.environ["FEEDLINE_DOCTOR"])), torch.autograd.backward

    @wraps(backward)
    def counted(*args: Any, **options: Any) -> Any:
        probe.count_backward()
        return backward(*args, **options)

    probe.guard.install()
    torch.autograd.backward = counted
    DataLoader.__iter__ = lambda loader: Watched(probe, loader)  # type: ignore[assignment,method-assign,return-value]


class Watched:
    """What the script gets for `iter(loader)`."""

    def __init__(self, probe: "Probe", loader: DataLoader) -> None:
        began = time.perf_counter()
        self.probe, self.loader, self.taken = probe, loader, 0
        self.handed = 0.0  # when the script got its last batch
        self.backwards = self.batches = 0  # the probe's counts at that time
        self.real: Any = None if probe.replaces(loader) else own_iterator(loader)
        self.waited = time.perf_counter() - began  # since the last step ended
        self.asked = Mark()  # when this step first asked for a batch
        probe.save()

    def __iter__(self) -> "Watched":
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        probe = self.probe
        if self.taken and probe.backwards > self.backwards:
            with probe.lock:
                probe.step_ended(self, time.perf_counter() - self.handed)
            self.waited, self.asked = 0, Mark()
        began = time.perf_counter()
        batch = next(probe.substitutes if probe.replaces(self.loader) else self.real)
        if not self.taken:  # an epoch's last batch may be short, so its first is the one to replay
            self.first = Replay(batch)
        self.taken, probe.batches = self.taken + 1, probe.batches + 1
        self.backwards, self.batches = probe.backwards, probe.batches
        self.handed = time.perf_counter()
        self.waited += self.handed - began
        return batch


class Probe:
    def __init__(self, folder: str, seconds: float) -> None:
        self.folder, self.seconds = Path(folder), seconds
        self.loader: Any = None
        self.backwards = self.batches = 0  # so far, of any loader
        self.trained_on: set[int] = set()  # the batches, by their count, until a step is seen
        self.others = 0  # the batches of other loaders that the last step took
        self.guard, self.lock = guard.Guard(self.folder), threading.RLock()
        self.substitutes: Iterator[Any] = iter(())
        self.notes: dict[str, Any] = {"done": False, "steps": 0, "times": {}}
        self.saved = 0.0
        self.unpatch: Callable[[], Any] = lambda: None
        self.begin("warm_up")

    def replaces(self, loader: DataLoader) -> bool:
        return loader is self.loader and self.phase not in ("warm_up", "as_is")

    def begin(self, phase: str) -> None:
        self.phase, self.began, self.steps = phase, time.perf_counter(), Steps()
        self.notes["times"][phase] = self.steps.ended

    def save(self) -> None:
        self.notes["rank"] = dist.get_rank() if dist.is_initialized() else 0
        write_atomically(self.folder / f"{os.getpid()}.json", json.dumps(self.notes).encode())
        self.saved = time.perf_counter()

    def count_backward(self) -> None:
        self.backwards += 1
        if self.notes["steps"]:
            return
        self.trained_on.add(self.batches)
        if len(self.trained_on) > UNFOLLOWED:
            self.give_up("unfollowed")
        has_only_ours = not self.batches and "feedline.data.loader" in sys.modules
        if has_only_ours and self.backwards > UNFOLLOWED:
            self.give_up("feedline_loader")

    def give_up(self, reason: str) -> NoReturn:
        self.notes |= {reason: True, "done": True}
        self.save()
        guard.wait_for_the_end(self.folder)

    def step_ended(self, iterator: Watched, seconds: float) -> None:
        if self.loader is None or iterator.loader.dataset is self.loader.dataset:
            self.loader = iterator.loader  # a script may build its loader anew for each epoch
        if iterator.loader is not self.loader:
            self.notes["second_loader"] = True
            return
        self.notes["steps"] += 1
        before, self.others = self.others, self.batches - iterator.batches
        if self.others <= before:  # more than before means a validation inside the step
            self.steps.add((iterator.waited, seconds, iterator.taken), iterator.asked)
        if changing := self.time_is_up(iterator):
            self.steps.collect(wait=True)
            getattr(self, f"after_{self.phase}")(iterator)
        if changing or self.notes["steps"] == 1 or time.perf_counter() > self.saved + 0.5:
            self.save()

    def time_is_up(self, iterator: Watched) -> bool:
        """The first rank that thinks so names a step, and all change there."""
        agreed = self.folder / f"{self.phase}.step"
        if not agreed.is_symlink() and self.phase_is_long_enough(iterator):
            with suppress(FileExistsError):
                agreed.symlink_to(str(self.notes["steps"] + LEAD))
        return agreed.is_symlink() and self.notes["steps"] >= int(os.readlink(agreed))

    def phase_is_long_enough(self, iterator: Watched) -> bool:
        steps, elapsed = len(self.steps.ended), (time.perf_counter() - self.began) / self.seconds
        queue = self.loader.num_workers * (self.loader.prefetch_factor or 0)
        if self.phase == "warm_up":  # until the batches that piled up at the start are gone
            return steps >= LEAD and (steps >= queue or elapsed > LONGEST_WARM_UP)
        if self.phase == "as_is":
            return elapsed > 1 and steps >= max(LEAST_STEPS, queue) and self.has_room(iterator)
        rounds = self.notes["trial_workers"] if self.phase == "trial" else 0
        share = 0.1 if self.phase == "transfers" else 0.5
        return elapsed > share and steps >= LEAST_STEPS * max(rounds, 1)

    def has_room(self, iterator: Watched) -> bool:
        """A script that saves after each epoch is ended there, so replays must start before."""
        length = stages.length_of(self.loader) or sys.maxsize
        early = iterator.taken + LEAD <= length / 2 or length - iterator.taken > PLENTY
        return early or length < 2 * LEAST_STEPS  # waiting would not help so short an epoch

    def after_warm_up(self, iterator: Watched) -> None:
        self.notes["loop"] = transfers.line_of_the_script()
        self.notes |= stages.describe(self.loader, iterator.first.batch)
        self.begin("as_is")

    def after_as_is(self, iterator: Watched) -> None:
        self.guard.forbid_saving(self.conclude)
        self.substitutes = iter(iterator.first)
        self.begin("replay")

    def after_replay(self, iterator: Watched) -> None:
        if not torch.cuda.is_initialized():
            return self.after_unblocked(iterator)
        self.unpatch = transfers.time_them(self.notes.setdefault("transfers", {}))
        self.begin("transfers")

    def after_transfers(self, iterator: Watched) -> None:
        self.unpatch()
        if not advice.slow_copies(self.notes):
            return self.after_unblocked(iterator)
        self.substitutes = iter(Replay(pin_memory(next(self.substitutes))))
        self.unpatch = transfers.unblock()
        self.begin("unblocked")

    def after_unblocked(self, _: Watched) -> None:
        self.unpatch()
        self.notes["stages"] = stages.profile(self.loader, self.seconds / 5)
        if (workers := stages.workers_to_try(self.notes)) is None:
            self.conclude()
        other = copy.copy(self.loader)
        options = {
            "num_workers": workers,
            "prefetch_factor": 2 if workers else None,
            "_iterator": None,
        }
        vars(other).update(options | {"persistent_workers": workers > 0})
        self.notes["trial_workers"], self.substitutes = workers, passes_over(other)
        self.begin("trial")

    def after_trial(self, _: Watched) -> None:
        self.conclude()

    def conclude(self) -> NoReturn:
        self.lock.acquire()  # for good: if this is another thread, the loop's must stop too
        self.steps.collect(wait=True)
        self.save()
        if "stages" not in self.notes:
            self.notes["stages"] = stages.profile(self.loader, self.seconds / 5)
        self.notes["done"] = True
        self.save()
        guard.wait_for_the_end(self.folder)


def passes_over(loader: DataLoader) -> Iterator[Any]:
    while True:
        yield from own_iterator(loader)
