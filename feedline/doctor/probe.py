"""Runs inside the script. It times the training steps, and chooses the batches that they get.

The training loader is the one whose batches are followed by a backward pass.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from feedline.doctor.examination import Phase, Replay, examine
from feedline.doctor.report import Findings, saved_in
from feedline.doctor.timing import Moment, Step
from feedline.files import write_atomically

LEAD = 3  # the ranks agree on the end of a phase this many steps ahead
MAX_UNTIMED = 20  # if this many batches are trained on and no step is recognised, none will be
ORIGINALS: dict[type, Any] = {}  # each watched class's own __iter__


@cache
def the_probe() -> "Probe":
    """Return this process's one probe. It needs FEEDLINE_DOCTOR, which the doctor sets."""
    return Probe(**json.loads(os.environ["FEEDLINE_DOCTOR"]))


def install() -> None:
    """Patch torch to count backward passes, and to time every DataLoader."""
    probe, backward = the_probe(), torch.autograd.backward

    @wraps(backward)
    def counted(*args: Any, **options: Any) -> Any:
        probe.count_backward()
        return backward(*args, **options)

    torch.autograd.backward = counted
    watch(DataLoader)


def watch(kind: Any) -> None:
    """Patch `kind`, which is DataLoader or feedline.Loader, so that every iteration is timed.

    The second may use the first for its own jobs, and those are not timed.
    """

    def timed(loader: Any) -> Iterator[Any]:
        is_inner = len(ORIGINALS) > 1 and type(loader.dataset).__name__ == "ByJob"
        return original_iter(loader) if is_inner else TimedIterator(the_probe(), loader)

    ORIGINALS[kind], kind.__iter__ = kind.__iter__, timed


def original_iter(loader: Any) -> Iterator[Any]:
    """Return what `iter(loader)` would give without the doctor."""
    return next((own for kind, own in ORIGINALS.items() if isinstance(loader, kind)), iter)(loader)


def endless(loader: Any) -> Iterator[Any]:
    """Yield the loader's batches, epoch after epoch."""
    while True:
        yield from original_iter(loader)


class TimedIterator:
    """What the script gets for `iter(loader)`. It tells the probe when each step ends."""

    def __init__(self, probe: "Probe", loader: Any) -> None:
        began = time.perf_counter()
        self.probe, self.loader, self.taken = probe, loader, 0
        self.handed_at = 0.0  # when the script got its last batch
        self.backwards = self.batches = 0  # the probe's counts at that time
        self.real = probe.substitutes_for(loader) or original_iter(loader)
        self.waited = time.perf_counter() - began  # since the last step ended
        self.asked = Moment()  # when this step first asked for a batch

    def __iter__(self) -> "TimedIterator":
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        probe = self.probe
        if self.taken and probe.backwards > self.backwards:
            rest = time.perf_counter() - self.handed_at
            probe.step_ended(self, Step(self.waited, rest, self.taken == 1, self.asked, Moment()))
            self.waited, self.asked = 0, Moment()
        began = time.perf_counter()
        batch = next(probe.substitutes_for(self.loader) or self.real)
        if not self.taken:  # an epoch's last batch may be short, so its first is the one to replay
            self.first = Replay(batch)
        self.taken, probe.batches = self.taken + 1, probe.batches + 1
        self.backwards, self.batches = probe.backwards, probe.batches
        self.handed_at = time.perf_counter()
        self.waited += self.handed_at - began
        return batch


class Probe:
    """Takes the training loader through the phases of `examine`, and saves its findings."""

    def __init__(self, folder: str, seconds: float) -> None:
        self.folder, self.seconds, self.found = Path(folder), seconds, Findings()
        self.loader: Any = None
        self.substitutes: Iterator[Any] | None = None  # what the script gets for its batches
        self.backwards = self.batches = 0  # so far, of any loader
        self.trained_on: set[int] = set()  # values of `batches` at which a backward pass ran
        self.step = 0  # the number of the training step that ended last
        self.other_batches = 0  # that it took from other loaders

    def substitutes_for(self, loader: Any) -> Iterator[Any] | None:
        return self.substitutes if loader is self.loader else None

    def save(self) -> None:
        content = json.dumps(vars(self.found), default=vars)
        write_atomically(self.folder / f"{os.getpid()}.json", content.encode())

    def count_backward(self) -> None:
        """Count a backward pass, and give up if the loop's steps are never recognised."""
        self.backwards += 1
        if not self.step:
            self.trained_on.add(self.batches)
            if len(self.trained_on) > MAX_UNTIMED:
                self.finish()

    def step_ended(self, iterator: TimedIterator, step: Step) -> None:
        """Note a step of the training loader, and begin the next phase if it is time."""
        if self.loader is None:
            self.phases = examine(iterator.loader, iterator.first, self.seconds, self.found)
            self.begin(next(self.phases))
        elif iterator.loader.dataset is not self.loader.dataset:
            self.found.second_loader = True
            return
        self.loader = iterator.loader  # a script may build its loader anew for each epoch
        self.step += 1
        before, self.other_batches = self.other_batches, self.batches - iterator.batches
        if self.other_batches <= before:  # more than before means a validation inside the step
            self.steps.append(step)
        if self.found.done:
            self.wait_if_all_are_done()
        elif self.time_is_up():
            try:
                self.begin(self.phases.send(self.steps))
            except StopIteration:
                self.substitutes = endless(iterator.first)
                self.finish()

    def begin(self, phase: Phase) -> None:
        self.phase, self.began, self.steps = phase, time.perf_counter(), list[Step]()
        self.substitutes = None if phase.loader is None else endless(phase.loader)
        self.last_step = self.folder / f"{phase.name} from {self.step}"  # a link to its number
        self.found.phase = phase.name
        self.save()

    def time_is_up(self) -> bool:
        """Return whether the phase ends here. The first rank to be ready names the step for all."""
        elapsed = (time.perf_counter() - self.began) / self.seconds
        if not self.last_step.is_symlink() and self.phase.is_long_enough(len(self.steps), elapsed):
            with suppress(FileExistsError):
                self.last_step.symlink_to(str(self.step + LEAD))
        return self.last_step.is_symlink() and self.step >= int(os.readlink(self.last_step))

    def finish(self) -> None:
        self.found.done = True
        self.save()
        self.wait_if_all_are_done()

    def wait_if_all_are_done(self) -> None:
        """Wait to be killed, so that no `finally` block runs. Until then, others need our steps."""
        while all(rank.done for rank in saved_in(self.folder)):
            if not self.folder.exists():  # the doctor has gone
                os._exit(1)
            time.sleep(1)
