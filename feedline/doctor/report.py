"""What a rank has found, and how the doctor prints it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from feedline.errors import UserError

HEALTHY = 0.9  # of the ceiling
MIN_GAIN = 1.05  # smaller ones are not reported
HIDING = "too_few_workers", "feedline_loader"  # these changes may only hide another cause
LESSONS = {  # by cause
    "feedline_loader": "cookbook/00_ladder.md",
    "loader_settings": "cookbook/00_ladder.md",
    "cuda_in_loader": "cookbook/01_cuda_in_collate.md",
    "model_in_workers": "cookbook/03_model_in_workers.md",
    "restarting_workers": "cookbook/03_model_in_workers.md",
    "slow_transform": "cookbook/04_per_sample.md",
    "slow_collate": "cookbook/04_per_sample.md",
    "pageable_memory": "cookbook/05_ddp_copies.md",
    "blocking_copy": "cookbook/05_ddp_copies.md",
    "too_few_workers": "cookbook/06_cheap_samples.md",
    "too_many_workers": "cookbook/06_cheap_samples.md",
    "large_photos": "cookbook/09_slow_files.md",
    "slow_storage": "data.md#shards",
}


@dataclass
class Change:
    """One piece of advice."""

    cause: str
    words: str
    gain: float = 1.0  # as a multiple of today's speed
    measured: bool = False
    alters_training: bool = False


@dataclass
class Findings:
    """What one rank has found so far."""

    phase: str | None = None  # the latest to begin, once a training step has been recognised
    done: bool = False
    rank: int = 0
    loop: str = ""  # FILE:LINE
    on_gpu: bool = False
    batch_size: int = 0
    second_loader: bool = False  # whether another loader feeds the step too
    actual: float = 0  # seconds for each step, on the script's own batches
    wait: float = 0  # the part of `actual` that goes to waiting for a batch
    restart: float = 0  # the part of `actual` that goes to starting epochs
    ceiling: float = 0  # seconds for each step, on a replayed batch
    transfers: list[dict[str, Any]] = field(default_factory=list)
    seconds_per_sample: dict[str, float] = field(default_factory=dict)  # by stage
    advice: list[Change] = field(default_factory=list)


def saved_in(folder: Path) -> list[Findings]:
    """Return the findings that each rank has saved."""
    ranks = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    return [Findings(**r | {"advice": [Change(**each) for each in r["advice"]]}) for r in ranks]


def check_timed(ranks: list[Findings], status: int | None, timeout: float) -> None:
    """Raise a UserError that says why, unless every rank has measured its ceiling."""
    if ranks and all(rank.ceiling for rank in ranks):
        return
    if status and any(rank.phase == "replay" for rank in ranks):
        raise UserError(
            f"The script failed with status {status}, on a replayed batch. Its own error is above."
            "\nA replay goes on past len(loader) steps, so the doctor may have caused it."
        )
    if status:
        raise UserError(f"The script failed with status {status}. Its own error is above.")
    if any(rank.done and not rank.phase for rank in ranks):
        raise UserError(
            "The script's loop does not take one batch after another from a DataLoader, so it "
            "cannot be timed.\nIf it calls next(iter(loader)) at each step, that is slow in "
            "itself: make the iterator once.\nIf a thread of its own fetches the batches, try it "
            "without that thread."
        )
    ending = f"was ended after --timeout={timeout:g} s" if status is None else "ended"
    raise UserError(
        f"The script {ending} too soon to be timed. Let it train longer, or lower --seconds."
        if ranks
        else f"The script {ending}, and had not trained on a torch DataLoader or a feedline.Loader."
    )


def summarise(ranks: list[Findings]) -> dict[str, Any]:
    """Return what --json saves: the findings of the rank that waits longest, and the speeds."""
    slowest = max(ranks, key=lambda rank: rank.wait)
    # A cause comes before a change that only hides it, unless that gains far more.
    advice = sorted(
        (change for change in slowest.advice if change.gain >= MIN_GAIN),
        key=lambda c: (c.alters_training, -c.gain / (1.15 if c.cause in HIDING else 1)),
    )
    return vars(slowest) | {
        "ranks": len(ranks),
        "of_ceiling": slowest.ceiling / slowest.actual,
        "samples_per_s": len(ranks) * slowest.batch_size / slowest.actual,
        "ceiling_samples_per_s": len(ranks) * slowest.batch_size / slowest.ceiling,
        "lost_to_loader": 1 - (slowest.ceiling + slowest.restart) / slowest.actual,
        "lost_to_epoch_starts": slowest.restart / slowest.actual,
        "advice": list(map(vars, advice)),
    }


def print_summary(found: dict[str, Any]) -> None:
    device = "GPU" if found["on_gpu"] else "CPU"
    print(f"\nYour loop runs at {found['of_ceiling']:.0%} of what the {device} could do.")
    speeds = found["samples_per_s"], found["ceiling_samples_per_s"]
    print("It trains on {:,.0f} samples/s, and with a replayed batch on {:,.0f}.".format(*speeds))
    if found["ranks"] > 1:
        print(f"Of {found['ranks']} ranks, rank {found['rank']} waits longest for its loader.")
    if found["second_loader"]:
        print("A second DataLoader was not replayed, so the true ceiling may be higher.")
    if not found["done"]:
        print(f"The script failed or ended while the doctor tried {found['phase']}.")

    print("\nWhere the rest goes:")
    print(f"  {found['lost_to_loader']:4.0%}  the loader, at {found['loop']}")
    print(f"  {found['lost_to_epoch_starts']:4.0%}  the first batch of each epoch")
    if found["transfers"]:
        print("\nInside each step, and so inside the ceiling too:")
    for each in sorted(found["transfers"], key=lambda each: -each["seconds"])[:6]:
        what = "copying to the GPU" if each["kind"] == "copy" else "the host waiting for the GPU"
        print(f"  {1000 * each['seconds']:7.2f} ms  {what}, at {each['place']}")
    if found["seconds_per_sample"]:
        print("\nInside the loader, for each sample:")
    for stage, seconds in found["seconds_per_sample"].items():
        print(f"  {1000 * seconds:7.2f} ms  {stage}")

    if found["advice"]:
        print("\nWhat to change:")
    elif found["of_ceiling"] >= HEALTHY:
        print("\nThis loader is not the problem.")
    else:
        print("\nThe loader costs time, but no single cause stands out.")
    for number, change in enumerate(found["advice"], 1):
        gain = f"{change['gain']:.2f}x, {'measured' if change['measured'] else 'estimated'}"
        print(f"  {number}. {change['words']}")
        print(f"     {gain}. In Feedline's repository, see docs/{LESSONS[change['cause']]}")
