"""Turns the ranks' measurements into findings and advice, and those into text."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, NamedTuple

Notes = dict[str, Any]  # of one process: see probe.py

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
    """One piece of advice, with its gain."""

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


def step_seconds(notes: Notes, phase: str) -> float | None:
    """Return the mean time of a step in a phase, or None if too few were timed.

    After the baseline, a phase's first half is left out: workers are still filling their queues.
    """
    times = notes["times"].get(phase, [])
    if phase != "baseline":  # and so is the first batch of each epoch
        times = [(wait, rest, place) for wait, rest, place in times[len(times) // 2 :] if place > 1]
    return fmean(wait + rest for wait, rest, _ in times) if times[1:] else None


def is_slow(notes: Notes) -> bool:
    """Return whether the loader holds the script well below its ceiling."""
    actual, ceiling = (step_seconds(notes, phase) or 0 for phase in ("baseline", "replay"))
    return 0 < ceiling < HEALTHY * actual


def failure(ranks: list[Notes], status: int | None, timeout: float) -> str | None:
    """Return why there is nothing to report, or None if there is something."""
    trained = [notes for notes in ranks if notes["steps"]]
    if status and any("feedline" in notes["times"] for notes in trained):  # all else was timed
        for notes in trained:
            notes["suggestion_failed"], notes["times"]["feedline"] = True, []
        return None
    if trained and not status and all(step_seconds(notes, "replay") for notes in trained):
        return None
    if status and any("replay" in notes["times"] for notes in ranks):
        return (
            f"The script failed with status {status}, on a replayed batch. Its own error is above."
            "\nA replay goes on past len(loader) steps, so the doctor may have caused it."
        )
    if status:
        return f"The script failed with status {status}. Its own error is above."
    if any("unrecognised_loop" in notes for notes in ranks):
        return (
            "The script's loop does not take one batch after another from a DataLoader, so it "
            "cannot be timed.\nIf it calls next(iter(loader)) at each step, that is slow in "
            "itself: make the iterator once.\nIf a thread of its own fetches the batches, try it "
            "without that thread."
        )
    ending = f"was ended after --timeout={timeout:g} s" if status is None else "ended"
    if not ranks:
        return f"The script {ending}, and had not used a torch DataLoader or a feedline.Loader."
    if not trained:
        return f"The script {ending}, and no backward pass had followed a DataLoader's batch."
    return f"The script {ending} too soon to be timed. Let it train longer, or lower --seconds."


def findings(ranks: list[Notes]) -> dict[str, Any]:
    """Return what --json saves: the speeds, losses and advice of the rank that waits longest."""
    ranks = [notes for notes in ranks if notes["steps"]]
    notes = max(ranks, key=lambda each: fmean(wait for wait, *_ in each["times"]["baseline"]))
    actual, ceiling = step_seconds(notes, "baseline") or 0, step_seconds(notes, "replay") or 0
    times, ceiling = notes["times"]["baseline"], min(ceiling, actual)
    waits = [wait for wait, _, place in times if place > 1]
    if not waits and not notes["workers"]:  # an epoch is one batch, and starts no process
        waits = [wait for wait, _, _ in times]
    usual = fmean(waits or [0])
    restart = sum(max(wait - usual, 0) for wait, _, place in times if place == 1) / len(times)
    restart = min(restart, actual - ceiling)
    if "seconds" not in notes.get("stages", {}):  # it was ended before its profile
        notes["stages"] = next((each["stages"] for each in ranks if "stages" in each), {})
    steps = max(len(notes["times"].get("transfers", [])), 1)
    trials = [step_seconds(notes, phase) for phase in ("trial", "unblocked", "feedline")]
    advice = changes(notes, Timings(actual, ceiling, restart, *trials))
    return {
        "of_ceiling": ceiling / actual,
        "samples_per_s": len(ranks) * notes["batch_size"] / actual,
        "ceiling_samples_per_s": len(ranks) * notes["batch_size"] / ceiling,
        "ranks": len(ranks),
        "slowest_rank": notes["rank"],
        "on_gpu": notes["on_gpu"],
        "lost_to_loader": 1 - (ceiling + restart) / actual,
        "lost_to_epoch_starts": restart / actual,
        "loop": notes["loop"],
        "transfers": [
            each | {"seconds": each["seconds"] / steps}
            for each in notes.get("transfers", {}).values()
        ],
        "seconds_per_sample": notes["stages"].get("seconds", {}),
        "profile_error": notes["stages"].get("error"),
        "second_loader": notes.get("second_loader", False),
        "advice": list(map(asdict, advice)),
    }


def changes(notes: Notes, times: Timings) -> list[Change]:
    """Return what to change, with the largest gain first."""
    found, unequal = list[Change](), list[Change]()
    if is_slow(notes):
        found += sample_changes(notes, times)
        found += worker_changes(notes, times) if notes["is_torchs"] else ()
    if is_slow(notes) and "suggestion" in notes:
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
    """Estimate the gain if loading took `share` less time. Workers load during the step."""
    steady, ceiling = times.actual - times.restart, times.ceiling
    step = max(ceiling, steady * (1 - share)) if workers else steady - (steady - ceiling) * share
    return times.actual / (step + times.restart)


def sample_changes(notes: Notes, times: Timings) -> Iterator[Change]:
    """Yield a change for large photos, and for a stage that takes much of a sample's time."""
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


def worker_changes(notes: Notes, times: Timings) -> Iterator[Change]:
    workers, steady = notes["workers"], times.actual - times.restart
    wanted = notes["trial_workers" if "trial_workers" in notes else "cores"]
    if workers and not notes["persistent"]:
        words = "The workers start again in every epoch. Pass persistent_workers=True."
        yield Change("restarting_workers", words, "model", times.actual / steady)
    words = f"Pass num_workers={wanted}, in place of {workers}."
    if notes["is_stream"] and wanted > 1:
        words += (
            " First make sure that the IterableDataset shares its samples out by "
            "get_worker_info(), or every worker will yield all of them."
        )
    if notes["cuda_batches"]:
        words = "The loader makes CUDA tensors. Have workers make CPU ones, and copy each batch."
        yield Change("cuda_in_loader", words, "cuda", times.actual / times.ceiling)
    elif times.trial:
        cause = "too_few_workers" if wanted > workers else "too_many_workers"
        yield Change(cause, words, "workers", steady / max(times.trial, times.ceiling), True)
    elif workers < wanted:  # it ended before the trial
        gain = gain_without(1 - max(workers, 0.9) / wanted, workers, times)
        yield Change("too_few_workers", words, "workers", gain)


def copy_changes(notes: Notes, times: Timings) -> Iterator[Change]:
    """Yield the change that makes copies faster, whose gain is relative to the ceiling."""
    if times.unblocked and (copies := slow_copies(notes)):
        places = " and ".join(each["place"] for each in copies if each["blocking"])
        steps = [f"copy with non_blocking=True at {places}"] if places else []
        if pageable := not all(each["pinned"] for each in copies):
            steps.insert(0, "pass pin_memory=True")
        words = "once the loader keeps up, " * is_slow(notes) + ", and ".join(steps)
        cause = "pageable_memory" if pageable else "blocking_copy"
        gain = times.ceiling / times.unblocked
        yield Change(cause, f"{words[0].upper()}{words[1:]}.", "copies", gain, True)


def slow_copies(notes: Notes) -> list[dict[str, Any]]:
    """Return the script's copies to the GPU that block, or are from pageable memory."""
    copies = [each for each in notes.get("transfers", {}).values() if each["kind"] == "copy"]
    return [each for each in copies if each["blocking"] or not each["pinned"]]


def format_findings(found: dict[str, Any]) -> str:
    device = "GPU" if found["on_gpu"] else "CPU"
    lines = [
        f"\nYour loop runs at {found['of_ceiling']:.0%} of what the {device} could do.",
        f"It trains on {found['samples_per_s']:,.0f} samples/s, and with a replayed batch on "
        f"{found['ceiling_samples_per_s']:,.0f}.",
    ]
    if (ranks := found["ranks"]) > 1:
        lines.append(
            f"Of {ranks} ranks, rank {found['slowest_rank']} waits longest for its loader."
        )
    if found["second_loader"]:
        lines.append("A second DataLoader was not replayed, so the true ceiling may be higher.")
    lines += [
        "\nWhere the rest goes:",
        f"  {found['lost_to_loader']:4.0%}  the loader, at {found['loop']}",
        f"  {found['lost_to_epoch_starts']:4.0%}  the first batch of each epoch",
    ]
    if found["transfers"]:
        lines.append("\nInside each step, and so inside the ceiling too:")
    for each in sorted(found["transfers"], key=lambda each: -each["seconds"])[:6]:
        what = "copying to the GPU" if each["kind"] == "copy" else "the host waiting for the GPU"
        lines.append(f"  {1000 * each['seconds']:7.2f} ms  {what}, at {each['place']}")
    if found["profile_error"]:
        lines.append(f"\nLoading a sample outside the workers failed: {found['profile_error']}")
    if found["seconds_per_sample"]:
        lines.append("\nInside the loader, for each sample:")
    lines += [
        f"  {1000 * seconds:7.2f} ms  {stage}"
        for stage, seconds in found["seconds_per_sample"].items()
    ]

    if found["advice"]:
        lines.append("\nWhat to change:")
    elif found["of_ceiling"] >= HEALTHY and found["second_loader"]:
        lines.append("\nThis loader is not the problem. The second one may be.")
    elif found["of_ceiling"] >= HEALTHY:
        lines.append("\nLoading is not the problem.")
    else:
        lines.append("\nThe loader costs time, but no single cause stands out.")
    for number, change in enumerate(found["advice"], 1):
        how = "measured" if change["measured"] else "estimated"
        gain = f"{change['gain']:.2f}x, {how}"
        lines += [
            f"  {number}. {change['words']}",
            f"     {gain}. In Feedline's repository, see docs/{LESSONS[change['lesson']]}",
        ]
    return "\n".join(lines)
