"""Says what to change, from one rank's measurements, with the largest gain first."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

# The stages of loading a sample, as stages.py names them.
WAITING, DECODING = "reading (waiting for storage)", "decoding"
MODEL, COLLATING, REST = "running a model", "collate_fn", "the rest"
TRANSFORM = "transform"  # followed by its name
MIN_GAIN = 1.05  # smaller ones are not reported
LARGE_PHOTO = 1.5  # megapixels
HEALTHY = 0.9  # of the ceiling
LESSONS = {
    "ladder": "cookbook/00_ladder.md",
    "cuda": "cookbook/01_cuda_in_collate.md",
    "model": "cookbook/03_model_in_workers.md",
    "transform": "cookbook/04_per_sample.md",
    "copies": "cookbook/05_ddp_copies.md",
    "workers": "cookbook/06_cheap_samples.md",
    "slow_files": "cookbook/09_slow_files.md",
    "shards": "data.md#shards",
}
REMEDIES = {  # by stage: the cause, what to do, and the lesson
    WAITING: ("slow_storage", "Copy the data to a local disk, or pack it into shards.", "shards"),
    MODEL: ("model_in_workers", "Run it in the training loop, on the whole batch.", "model"),
    TRANSFORM: ("slow_transform", "Apply it to the batch, on the device.", "transform"),
    COLLATING: ("slow_collate", "Do its work on the device, after the copy.", "transform"),
}


class Suggestion(NamedTuple):
    """A change that brings in feedline.Loader, or alters it."""

    cause: str
    words: str
    lesson: str
    is_equal: bool = True  # whether the script would train as before


@dataclass
class Change:
    cause: str
    words: str
    lesson: str
    gain: float  # as a multiple of today's speed
    measured: bool = False


@dataclass
class Timings:
    """Seconds for each step, in the phases of probe.py."""

    actual: float
    ceiling: float
    restart: float  # the part of `actual` that goes to starting epochs
    trial: float | None
    unblocked: float | None
    feedline: float | None

    @property
    def loader_is_slow(self) -> bool:
        return self.ceiling < HEALTHY * self.actual


def changes(notes: dict[str, Any], times: Timings) -> list[Change]:
    found, unequal = list[Change](), list[Change]()
    if times.loader_is_slow:
        found += sample_changes(notes, times)
        found += worker_changes(notes, times) if notes["is_torchs"] else ()
    if times.loader_is_slow and "suggestion" in notes:
        cause, words, lesson, is_equal = notes["suggestion"]
        if notes.get("suggestion_failed"):
            words += "\n     The script failed on these batches, which are on the device already."
        gain = times.actual / (times.feedline or times.ceiling)
        if times.feedline or notes["is_torchs"] or not found:  # a mere guess yields to a cause
            (found if is_equal else unequal).append(
                Change(cause, words, lesson, gain, bool(times.feedline))
            )
    # A cause comes before the extra workers, or the other loader, that only hide it.
    hiding = "too_few_workers", "feedline_loader"
    found.sort(key=lambda each: -each.gain / (1.15 if each.cause in hiding else 1))
    found += [*copy_changes(notes, times), *unequal]
    return [each for each in found if each.gain >= MIN_GAIN]


def gain_without(share: float, workers: int, times: Timings) -> float:
    """The gain if loading took `share` less time. Workers load during the step, not before it."""
    steady, ceiling = times.actual - times.restart, times.ceiling
    step = max(ceiling, steady * (1 - share)) if workers else steady - (steady - ceiling) * share
    return times.actual / (step + times.restart)


def sample_changes(notes: dict[str, Any], times: Timings) -> Iterator[Change]:
    """A stage that takes much of a sample's time."""
    spent = notes["stages"].get("seconds", {})
    if large := (megapixels := notes["stages"].get("megapixels", 0)) > LARGE_PHOTO:
        words = f"The photos have {megapixels:.1f} megapixels. Shrink them once, beforehand."
        gain = gain_without(1 - 0.3 / megapixels, notes["workers"], times)
        yield Change("large_photos", words, "slow_files", gain)
    for stage, seconds in spent.items():
        kind = TRANSFORM if stage.startswith(TRANSFORM) else stage
        share = seconds / (sum(spent.values()) or 1)
        if share > 0.4 and kind in REMEDIES and not (large and kind == TRANSFORM):
            cause, remedy, lesson = REMEDIES[kind]
            words = f"{share:.0%} of a sample's time goes to {stage}. {remedy}"
            yield Change(cause, words, lesson, gain_without(share, notes["workers"], times))


def worker_changes(notes: dict[str, Any], times: Timings) -> Iterator[Change]:
    workers, cores, steady = notes["workers"], notes["cores"], times.actual - times.restart
    if workers and not notes["persistent"]:
        words = "The workers start again in every epoch. Pass persistent_workers=True."
        yield Change("restarting_workers", words, "model", times.actual / steady)
    if notes["cuda_batches"]:
        words = "The loader makes CUDA tensors. Have workers make CPU ones, and copy each batch."
        yield Change("cuda_in_loader", words, "cuda", times.actual / times.ceiling)
    elif times.trial:
        cause = "too_few_workers" if notes["trial_workers"] > workers else "too_many_workers"
        words = workers_text(notes, notes["trial_workers"])
        yield Change(cause, words, "workers", steady / max(times.trial, times.ceiling), True)
    elif workers < (wanted := notes.get("trial_workers", cores)):  # it ended before the trial
        gain = gain_without(1 - max(workers, 0.9) / wanted, workers, times)
        yield Change("too_few_workers", workers_text(notes, wanted), "workers", gain)


def workers_text(notes: dict[str, Any], wanted: int) -> str:
    words = f"Pass num_workers={wanted}, in place of {notes['workers']}."
    if notes["is_stream"] and wanted > 1:
        words += (
            " First make sure that the IterableDataset shares its samples out by "
            "get_worker_info(), or every worker will yield all of them."
        )
    return words


def copy_changes(notes: dict[str, Any], times: Timings) -> Iterator[Change]:
    """Faster copies raise the ceiling itself, so they gain nothing until the loader keeps up."""
    if times.unblocked and (copies := slow_copies(notes)):
        places = " and ".join(each["place"] for each in copies if each["blocking"])
        steps = [f"copy with non_blocking=True at {places}"] if places else []
        if pageable := not all(each["pinned"] for each in copies):
            steps.insert(0, "pass pin_memory=True")
        words = "once the loader keeps up, " * times.loader_is_slow + ", and ".join(steps)
        cause = "pageable_memory" if pageable else "blocking_copy"
        gain = times.ceiling / times.unblocked
        yield Change(cause, f"{words[0].upper()}{words[1:]}.", "copies", gain, True)


def slow_copies(notes: dict[str, Any]) -> list[dict[str, Any]]:
    copies = [each for each in notes.get("transfers", {}).values() if each["kind"] == "copy"]
    return [each for each in copies if each["blocking"] or not each["pinned"]]
