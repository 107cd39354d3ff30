"""What every experiment shares: its command line, a stopwatch, and a table to print.

It imports little, because each spawned worker of an experiment imports it again.
"""

import argparse
import time
from collections.abc import Callable
from statistics import harmonic_mean
from typing import NamedTuple, TypeVar

import torch

from feedline import machine

T = TypeVar("T")

parser = argparse.ArgumentParser(description="An experiment on feeding a GPU.")
parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that it runs")
parser.add_argument("keys", nargs="*", help="where photos are used: data=folder data.root=PATH")
arguments = parser.parse_intermixed_args()

GPU = torch.cuda.device_count() > 0  # unlike is_available(), this does not start CUDA
DEVICE = torch.device("cuda:0" if GPU else "cpu")
QUICK = arguments.quick or not GPU
REPEATS = 3


def size(full: T, quick: T) -> T:
    return quick if QUICK else full


def introduce(doc: str | None) -> None:
    print(f"# {str(doc).splitlines()[0]}\n")
    print(f"On {machine.name_of(DEVICE)}, {machine.cores()} cores, torch {torch.__version__}.")
    if QUICK:
        print("A quick run, at tiny sizes: its timings mean little.")


def has_gpu_for(part: str) -> bool:
    if not GPU:
        print(f"\nNeeds a GPU: {part}.")
    return GPU


def now() -> float:
    """The time, once the GPU has done all that is queued."""
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Speed(NamedTuple):
    repeats: list[float]

    @property
    def mean(self) -> float:
        return harmonic_mean(self.repeats)

    def __str__(self) -> str:
        """The mean, and half the range of the repeats."""
        return f"{self.mean:,.0f} ± {(max(self.repeats) - min(self.repeats)) / 2:,.0f}"


def speed(work: Callable[[], object], samples: int, calls: int = 1) -> Speed:
    """Samples a second, if each call of `work` does `samples`. The first repeat is a warm-up."""
    repeats = []
    for _ in range(1 + REPEATS):
        began = now()
        for _ in range(calls):
            work()
        repeats.append(calls * samples / (now() - began))
    return Speed(repeats[1:])


def table(title: str, *headings: str) -> None:
    """Begin a Markdown table."""
    print(f"\n## {title}\n")
    row(*headings)
    print("|---" * len(headings) + "|")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
