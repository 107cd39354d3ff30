"""The time and the memory that a table of a million rows, and a large Parquet file, take to open.

python tools/measure_sources.py SCRATCH     Linux only
"""

import os
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.data.sources import folder, parquet, table

ROWS = 1_000_000


def make(root: Path) -> None:
    (root / "val").mkdir(parents=True)
    with open(root / "labels.csv", "w") as file:
        print("file,label", file=file)
        for number in range(ROWS):
            (root / "val" / (name := f"{7919 * number % ROWS:012}.jpg")).touch()
            print(f"{name},class {number % 1000}", file=file)
    for count in 4, 16:  # row groups of 100 MB
        (root / f"parquet-{count}").mkdir()
        images = [{"bytes": os.urandom(100_000), "path": "a.jpg"} for _ in range(1000)]
        group = pa.table({"image": images, "label": [0, 1] * 500})
        options = {"write_batch_size": 16, "use_dictionary": False}
        with pq.ParquetWriter(
            root / f"parquet-{count}/train.parquet", group.schema, **options
        ) as out:
            for _ in range(count):
                out.write_table(group)


def measure(name: str, work: Callable[[], object]) -> None:
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    print(f"{name}: {time.perf_counter() - began:.1f} s, and {peak / 1e6:.0f} MB more at the peak")


if __name__ == "__main__":
    root = Path(sys.argv[1]).absolute()
    cache = str(root / f"cache-{os.getpid()}")
    jobs = {
        "make": partial(make, root) if not root.exists() else int,
        "data=table": partial(table.splits, root / "val", None, True, str(root / "labels.csv")),
        "data.val_labels": partial(
            folder.splits, root, None, False, val_labels=str(root / "labels.csv")
        ),
        **{
            f"Parquet, {n / 10} GB": partial(
                parquet.splits, root / f"parquet-{n}", None, True, cache_dir=cache
            )
            for n in (4, 16)
        },
    }
    for job in jobs.items():  # each in a process of its own, for its own peak
        (process := get_context("fork").Process(target=measure, args=job)).start()
        process.join()
