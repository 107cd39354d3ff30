"""What the doctor tries on a rank's training loader, and what it concludes."""

import copy
import math
from collections.abc import Generator, Iterator
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory

from feedline import world
from feedline.data import neighbours
from feedline.doctor import stages, timing
from feedline.doctor.report import HEALTHY, Change, Findings
from feedline.doctor.timing import Step

MIN_STEPS = 6  # in each phase
PATIENCE = 3  # times --seconds
MAX_WORKERS = 32
LARGE_PHOTO = 1.5  # megapixels
REMEDIES = {  # by stage: the cause, and what to do
    stages.WAITING: ("slow_storage", "Copy the data to a local disk, or pack it into shards."),
    stages.MODEL: ("model_in_workers", "Run it in the training loop, on the whole batch."),
    stages.TRANSFORM: ("slow_transform", "Apply it to the batch, on the device."),
    stages.COLLATING: ("slow_collate", "Do its work on the device, after the copy."),
}


class Phase(NamedTuple):
    """A stretch of training steps to time."""

    name: str
    loader: Any = None  # whose batches the script gets in place of its own
    share: float = 0.5  # of --seconds, that it lasts at least
    steps: int = MIN_STEPS  # at least
    wanted: int = 0  # steps that it also waits for, but only up to PATIENCE

    def is_long_enough(self, steps: int, elapsed: float) -> bool:
        has_wanted = steps >= self.wanted or elapsed > PATIENCE
        return elapsed > self.share and steps >= self.steps and has_wanted


Phases = Generator[Phase, list[Step], None]  # each `yield` of a phase gives back its steps


class Replay:
    """Yields one batch without end, in place of the script's loader and at no cost."""

    def __init__(self, batch: Any) -> None:
        self.batch = tree_map(lambda leaf: leaf, batch)  # the script may alter its containers
        self.tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
        self.versions = self.versions_now()

    def versions_now(self) -> list[int]:
        """Return each tensor's count of changes in place. An inference tensor has none."""
        return [each._version for each in self.tensors if not each.is_inference()]

    def __iter__(self) -> Iterator[Any]:
        """Yield the batch. Copying takes time, so it is copied only if the script changes it."""
        changed = self.versions_now() != self.versions

        def fresh(x: Tensor) -> Tensor:
            return torch.empty_like(x, pin_memory=x.is_pinned()).copy_(x) if changed else x

        while True:
            yield tree_map_only(Tensor, fresh, self.batch)


def examine(loader: Any, replay: Replay, seconds: float, found: Findings) -> Phases:
    """Yield the phases in turn, and put what they show into `found`."""
    found.rank, found.loop = world.rank(), timing.line_of_the_script()
    found.on_gpu = torch.cuda.is_initialized()
    found.batch_size = loader.batch_size or next((len(t) for t in replay.tensors if t.ndim), 1)
    is_torchs = isinstance(loader, DataLoader)
    workers = loader.num_workers if is_torchs else 1
    queue = workers * (loader.prefetch_factor or 0) if is_torchs else 24  # batches made in advance

    yield Phase("warm-up", share=0, steps=3, wanted=queue)  # until those that piled up are gone
    steps = yield Phase("baseline", share=1, steps=max(MIN_STEPS, queue))
    found.actual, found.wait = timing.mean_seconds(steps), fmean(step.wait for step in steps)
    found.ceiling = min(timing.settled_seconds((yield Phase("replay", replay))), found.actual)
    found.restart = min(restart_seconds(steps, workers), found.actual - found.ceiling)
    is_slow = found.ceiling < HEALTHY * found.actual
    if found.on_gpu:
        yield from try_copies(replay, found, is_slow)
    found.seconds_per_sample, megapixels = stages.profile(loader, seconds / 5)
    if not is_slow:
        return

    found.advice += sample_changes(megapixels, workers, found)
    ranks = neighbours.count(world.size(), torch.device("cuda" if found.on_gpu else "cpu"))
    cores = neighbours.cores(world.size(), ranks)
    if is_torchs and any(tensor.is_cuda for tensor in replay.tensors):
        words = "The loader makes CUDA tensors. Have workers make CPU ones, and copy each batch."
        found.advice.append(Change("cuda_in_loader", words, found.actual / found.ceiling))
    elif is_torchs:
        yield from try_workers(loader, cores, found)
    yield from try_feedline(loader, replay, cores, found)


def restart_seconds(steps: list[Step], workers: int) -> float:
    """Return the part of a mean step that goes to waiting for the first batches of epochs."""
    # Where an epoch is one batch and starts no process, its wait is an ordinary one.
    ordinary = [step for step in steps if not step.is_first] or ([] if workers else steps)
    usual = fmean([step.wait for step in ordinary] or [0])
    return sum(max(step.wait - usual, 0) for step in steps if step.is_first) / len(steps)


def try_copies(replay: Replay, found: Findings, is_slow: bool) -> Phases:
    """Time each copy to the GPU and each wait for it. Try pinned copies that do not block."""
    unpatch = timing.time_transfers(transfers := dict[str, Any]())
    steps = yield Phase("transfers", replay, share=0.1)
    unpatch()
    found.transfers = [t | {"seconds": t["seconds"] / len(steps)} for t in transfers.values()]
    copies = [each for each in found.transfers if each["kind"] == "copy"]
    pageable = not all(each["pinned"] for each in copies)
    places = " and ".join(each["place"] for each in copies if each["blocking"])
    if not (pageable or places):
        return
    pinned, unpatch = Replay(pin_memory(next(iter(replay)))), timing.unblock()
    gain = found.ceiling / timing.settled_seconds((yield Phase("non_blocking", pinned)))
    unpatch()
    edits = ["pass pin_memory=True"] * pageable
    edits += [f"copy with non_blocking=True at {places}"] if places else []
    words = "once the loader keeps up, " * is_slow + ", and ".join(edits)
    cause = "pageable_memory" if pageable else "blocking_copy"
    found.advice.append(Change(cause, f"{words[0].upper()}{words[1:]}.", gain, measured=True))


def sample_changes(megapixels: float, workers: int, found: Findings) -> Iterator[Change]:
    """Yield a change for large photos, and for a stage that takes much of a sample's time."""

    def gain_without(share: float) -> float:
        """Estimate the gain if loading took `share` less time. Workers load during the step."""
        steady, ceiling = found.actual - found.restart, found.ceiling
        step = steady * (1 - share) if workers else steady - (steady - ceiling) * share
        return found.actual / (max(step, ceiling) + found.restart)

    if large := megapixels > LARGE_PHOTO:
        words = f"The photos have {megapixels:.1f} megapixels. Shrink them once, beforehand."
        yield Change("large_photos", words, gain_without(1 - 0.3 / megapixels))
    for stage, seconds in found.seconds_per_sample.items():
        kind = stages.TRANSFORM if stage.startswith(stages.TRANSFORM) else stage
        share = seconds / sum(found.seconds_per_sample.values())
        if share > 0.4 and kind in REMEDIES and not (large and kind == stages.TRANSFORM):
            cause, remedy = REMEDIES[kind]
            words = f"{share:.0%} of a sample's time goes to {stage}. {remedy}"
            yield Change(cause, words, gain_without(share))


def try_workers(loader: Any, cores: int, found: Findings) -> Phases:
    """Advise workers that persist, and try the number of them that a sample's time suggests."""
    workers, steady = loader.num_workers, found.actual - found.restart
    if workers and not loader.persistent_workers:
        words = "The workers start again in every epoch. Pass persistent_workers=True."
        found.advice.append(Change("restarting_workers", words, found.actual / steady))
    if (wanted := workers_to_try(workers, cores, found)) == workers:
        return
    other = copy.copy(loader)
    # Through vars(), since a DataLoader refuses to have some of these set once it is built.
    vars(other).update(num_workers=wanted, persistent_workers=wanted > 0, _iterator=None)
    other.prefetch_factor = 2 if wanted else None
    steps = yield Phase("num_workers", other, steps=MIN_STEPS * max(wanted, 1))
    words = f"Pass num_workers={wanted}, in place of {workers}."
    if isinstance(loader.dataset, IterableDataset) and wanted > 1:
        words += (
            " First make sure that the IterableDataset shares its samples out by "
            "get_worker_info(), or every worker will yield all of them."
        )
    cause = "too_few_workers" if wanted > workers else "too_many_workers"
    gain = steady / max(timing.settled_seconds(steps), found.ceiling)
    found.advice.append(Change(cause, words, gain, measured=True))


def workers_to_try(workers: int, cores: int, found: Findings) -> int:
    """Return the number of workers that a sample's time suggests: `workers`, if none is better."""
    if not (sample := sum(found.seconds_per_sample.values())):
        return workers
    if (batch := sample * found.batch_size) < (found.actual - found.ceiling) / 4:
        return 0  # sending a batch costs more than making it
    # A worker that waits for storage leaves its core to others.
    useful = cores * sample / max(sample - found.seconds_per_sample[stages.WAITING], 1e-9)
    wanted = min(math.ceil(1.5 * batch / found.ceiling), round(useful), MAX_WORKERS)
    return workers if wanted < workers <= 1.5 * useful else wanted


def try_feedline(loader: Any, replay: Replay, cores: int, found: Findings) -> Phases:
    """Try the feedline.Loader that could replace the script's, if there is one."""
    from feedline.doctor import suggestions  # it imports the whole data engine

    if isinstance(loader, DataLoader):
        suggestion = suggestions.for_image_folder(loader, replay.batch, found.on_gpu)
    else:
        suggestion = suggestions.for_feedline_loader(loader, cores)
    if suggestion:
        change, other = suggestion
        change.gain = found.actual / found.ceiling  # this stands if the script fails in the trial
        found.advice.append(change)
        steps = yield Phase("feedline.Loader", other, share=0, steps=2 * MIN_STEPS, wanted=48)
        change.gain, change.measured = found.actual / timing.settled_seconds(steps), True
