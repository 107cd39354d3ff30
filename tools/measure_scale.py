"""Start-up time and memory at ImageNet's size. Linux only.

It fills a scratch folder with hard links to small JPEG files, named as ImageNet's are.

python tools/measure_scale.py SCRATCH
"""

import os
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pack
from feedline.config.start import StartingPoint
from feedline.training import inputs
from tests.photos import photo, save
from tests.running import configure, curve, family, run, started, wait_until
from tools.slow_server import serving

SAMPLES, CLASSES = 1_300_000, 1000


def make_links(root: Path, count: int) -> None:
    for label in range(CLASSES):
        name = f"n{label:08}"
        save(photo(label, 32, 32), original := root / "val" / name / "0.jpg")
        (folder := root / "train" / name).mkdir(parents=True)
        for number in range(count // CLASSES):
            os.link(original, folder / f"{name}_{number:05}.JPEG")


def index_mb(arguments: Sequence[str]) -> str:
    """What the index holds, and the most that it took while it was built."""
    cfg = configure(*arguments)
    tracemalloc.start()
    _sources = inputs.make_sources(cfg, StartingPoint())
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return f"index {held / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB"


def first_step_seconds(arguments: Sequence[str]) -> str:
    """From the command's start, so importing PyTorch counts."""
    with tempfile.TemporaryDirectory() as folder:
        began, log = time.perf_counter(), Path(folder, "metrics.jsonl")
        with started(*arguments, "log_every=1", f"run_dir={folder}"):
            wait_until(lambda: log.exists() and log.stat().st_size, 600)
            return f"first step after {time.perf_counter() - began:.1f} s"


def own_mb(process: Any) -> float:
    """The pages that it has written to, and shares with no other."""
    return sum(region.private_dirty for region in process.memory_maps()) / 1e6


def growth_mb(arguments: Sequence[str], steps: Sequence[int] = (200, 2200)) -> str:
    """The memory that is a process's own, early on and later."""
    readings = []
    with (
        tempfile.TemporaryDirectory() as folder,
        started(*arguments, "loader.workers=8", "log_every=100", f"run_dir={folder}") as training,
    ):
        for step in steps:
            while len(curve(folder, "train/loss")) < step // 100:
                assert training.poll() is None
                time.sleep(0.5)
            rank, *workers = (own_mb(member) for member in family(training))
            readings.append(
                f"step {step}: rank {rank:.0f} MB, largest worker {max(workers):.0f} MB"
            )
    return "; ".join(readings)


if __name__ == "__main__":
    folder, shards = Path(sys.argv[1], "folder"), Path(sys.argv[1], "shards")
    if not folder.exists():
        make_links(folder, SAMPLES)
        run(f"data.root={folder}", f"out={shards}", script=pack, run_dir=None)
    with serving(shards, 0.02, processes=1) as url, tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        for kind, root in ("folder", folder), ("shards", shards), ("shards", url):
            keys = f"data={kind}", f"data.root={root}", "image_size=8", "nproc=1", "loader=pinned"
            print(f"{root}, first run: {first_step_seconds(keys)}")
            print(f"  then: {first_step_seconds(keys)}; {index_mb(keys)}", flush=True)
            if kind == "folder":
                print(f"  {growth_mb(keys)}", flush=True)
