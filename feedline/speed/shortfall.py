"""How far a run is from its ceiling, where the rest of the time goes, and what to try.

The ceiling is the speed of the step on a batch that is already on the device.
"""

from collections.abc import Mapping

import numpy as np

from feedline.speed.clock import Times

CAUSES = {"data": "waiting for data", "host": "the host", "ranks": "other ranks"}
LARGE = 0.1  # a shortfall that deserves advice

A_CACHE = "loader=cached, which decodes only once, or on slow storage more loader.streams"
A_LARGER_CACHE = "a larger loader.budget_gb, or data.max_side (the first epoch is always slower)"
NEXT_LOADER = {"gpu_decode": A_CACHE, "cached": A_LARGER_CACHE, "resident": A_LARGER_CACHE}


def split(ranks: list[Times], ceiling_step: float) -> dict[str, float]:
    """The seconds that the mean rank spent, by cause. "ceiling" is the time that the steps need.

    A step ends on all ranks together, at its all-reduce. So the rank that began it last has the
    shortest step, and whatever more the others took, they spent waiting for that one.
    """
    steps = np.array([rank.steps for rank in ranks])  # [rank, step]
    unhindered = float(steps.min(axis=0).sum())
    needed = min(ceiling_step * steps.shape[1], unhindered)
    return {
        "ceiling": needed,
        "data": float(np.mean([sum(rank.waits) for rank in ranks])),
        "host": unhindered - needed,
        "ranks": float((steps - steps.min(axis=0)).sum(axis=1).mean()),
    }


def shares(seconds: Mapping[str, float]) -> dict[str, float]:
    """As fractions that add up to 1, under the names that the run folder uses."""
    whole = sum(seconds.values())
    lost = {f"lost_to_{cause}": seconds[cause] / whole for cause in CAUSES}
    return {"of_ceiling": seconds["ceiling"] / whole} | lost


def total(parts: list[dict[str, float]]) -> dict[str, float]:
    return {cause: sum(each.get(cause, 0) for each in parts) for cause in ("ceiling", *CAUSES)}


def describe(whole: Mapping[str, float], later: Mapping[str, float]) -> str:
    parts = shares(later)
    lost = [f"{parts[f'lost_to_{cause}']:.0%} to {words}" for cause, words in CAUSES.items()]
    return (
        f"Training ran at {shares(whole)['of_ceiling']:.0%} of its ceiling. The second half ran at "
        f"{parts['of_ceiling']:.0%}, and lost {lost[0]}, {lost[1]} and {lost[2]}."
    )


def advice(
    seconds: Mapping[str, float], loader: str, on_gpu: bool, graphed: bool, late_rank: int
) -> list[str]:
    """A line for each cause that explains much of a large shortfall."""
    lost = sum(seconds[cause] for cause in CAUSES)
    if lost < LARGE * (lost + seconds["ceiling"]):
        return []
    if on_gpu:
        faster = NEXT_LOADER.get(loader, "loader=gpu_decode, which decodes on the GPU")
    else:
        faster = NEXT_LOADER.get(loader, "more loader.workers, or loader=cached")
    lighter = "fewer loader.workers" + ", or loader=cached" * (loader not in ("cached", "resident"))
    if not on_gpu:
        host = f"The model shares its cores with the loader, or another program. Try {lighter}."
    elif graphed:
        host = f"The loader, or another program, takes a share of the GPU itself. Try {lighter}."
    else:
        host = f"The host cannot queue the step's kernels in time. Try a CUDA graph, {lighter}."
    if not on_gpu and min(seconds["data"], seconds["host"]) >= lost / 3:  # workers cure only one
        return ["The model and the loader compete for too few cores. Try a smaller image_size."]
    lines = {
        "data": f"The {'GPU' if on_gpu else 'model'} waited for data. Try {faster}.",
        "host": host,
        "ranks": f"The ranks waited for each other, and most for rank {late_rank}, whose batches "
        "came late. Check that it has as many free cores, and as fast a disk, as the others.",
    }
    return [lines[cause] for cause in CAUSES if seconds[cause] >= lost / 3]
