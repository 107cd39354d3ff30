"""Turns the ranks' measurements into the findings, and the findings into text."""

from dataclasses import asdict
from statistics import fmean
from typing import Any

from feedline.doctor.advice import HEALTHY, LESSONS, Timings, changes

Notes = dict[str, Any]  # of one process: see probe.py


def step_seconds(notes: Notes, phase: str) -> float | None:
    """After as_is, a phase's first half is left out: workers are still filling their queues."""
    times = notes["times"].get(phase, [])
    if phase != "as_is":  # and so is the first batch of each epoch
        times = [(wait, rest, place) for wait, rest, place in times[len(times) // 2 :] if place > 1]
    return fmean(wait + rest for wait, rest, _ in times) if times[1:] else None


def failure(ranks: list[Notes], status: int | None, timeout: float) -> str | None:
    """Why there is nothing to report, if there is not."""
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
    ranks = [notes for notes in ranks if notes["steps"]]
    notes = max(ranks, key=lambda each: fmean(wait for wait, *_ in each["times"]["as_is"]))
    actual, ceiling = step_seconds(notes, "as_is") or 0, step_seconds(notes, "replay") or 0
    times, ceiling = notes["times"]["as_is"], min(ceiling, actual)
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
