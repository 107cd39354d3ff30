"""The report's time and size with 1,000 classes and 50,000 images; and mode=predict's memory.

python tools/measure_report.py SCRATCH     Linux only
"""

import os
import sys
import time
from pathlib import Path

import psutil

from feedline.report import page
from tests.photos import photo, save
from tests.running import finish, run, started

write = page.write


def timed(outcome: page.Outcome) -> Path:
    began = time.perf_counter()
    path = write(outcome)
    print(f"report: {time.perf_counter() - began:.1f} s, {path.stat().st_size / 1e6:.2f} MB")
    return path


def link(root: Path, split: str, each: int) -> None:
    for label in range(1000):
        (folder := root / split / f"n{label:08}").mkdir(parents=True)
        if not (original := root / f"{label}.jpg").exists():
            save(photo(label, 32, 32), original)
        for number in range(each):
            os.link(original, folder / f"{number}.jpg")


if __name__ == "__main__":
    root, keys = Path(sys.argv[1]).absolute(), ("image_size=8", "batch_size=500", "model.width=4")
    for split, each in {"train": 1, "val": 50, "few": 100, "many": 1000}.items():
        link(root, split, each)
    page.write = timed
    run("data=folder", f"data.root={root}", *keys, "epochs=1", "report=true", run_dir=root / "run")
    for name in "few", "many":
        use = "mode=predict", f"weights={root}/run/last.pt", "predict.embeddings=true"
        with started(*use, *keys, f"data.root={root / name}", f"run_dir={root}/{name}-out") as job:
            peak = 0
            while job.poll() is None:
                peak = max(peak, psutil.Process(job.pid).memory_info().rss)
                time.sleep(0.2)
            finish(job)
        print(f"mode=predict on {name}: the rank's memory peaks at {peak / 1e6:.0f} MB")
