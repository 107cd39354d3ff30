"""Why are some files slow?

The same photos are saved in four ways, and each kind is decoded on one core and by `gpu_decode`.
"""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from cookbook import lab, rig
from feedline.benchmark.usage import cpu_seconds
from feedline.data.background import thread_pool

PHOTOS, FILES, BATCH = lab.size((32, 2048, 64), (2, 16, 4))


def enlarged(image: Image.Image) -> Image.Image:
    """To 12 megapixels, with a sensor's noise, without which the file would be far too small."""
    width, height = lab.size((4032, 3024), (400, 300))
    noise = np.random.default_rng(0).integers(-6, 7, (height, width, 1), np.int16)
    pixels = np.asarray(image.resize((width, height))) + noise
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def save(kind: str, folder: Path, number: int, image: Image.Image) -> Path:
    path = folder / f"{number}.{'png' if kind == 'PNG' else 'jpg'}"
    image = enlarged(image) if "12" in kind else image
    image.save(path, quality=90, progressive="Progressive" in kind)
    return path


def link_many(paths: list[Path], root: Path) -> list[str]:
    """A data set of links to these files. Returns train.py's keys."""
    for split, count in ("train", FILES), ("val", 2):
        for number in range(count):
            (folder := root / split / str(number % 2)).mkdir(parents=True, exist_ok=True)
            os.link(paths[number % len(paths)], folder / f"{number}{paths[0].suffix}")
    return ["data=folder", f"data.root={root}", f"batch_size={BATCH}", "cuda_graph=false"]


def on_one_core(paths: list[Path]) -> str:
    """Pillow's milliseconds for a file."""
    began = time.thread_time()
    for path in paths:
        Image.open(path).load()
    return f"{1000 * (time.thread_time() - began) / len(paths):.1f}"


def by_gpu_decode(keys: list[str]) -> tuple[lab.Speed, str]:
    """Its speed with no training, and the cores that it keeps busy."""
    with rig.Rig(*keys).loader("gpu_decode") as watch:
        began, cpu = time.perf_counter(), cpu_seconds()
        speed = rig.speed(watch, 16, train=False)
        return speed, f"{(cpu_seconds() - cpu) / (time.perf_counter() - began):.1f}"


if __name__ == "__main__":
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # as train.py does
    lab.introduce(__doc__)
    images = rig.some_photos(PHOTOS)
    on_gpu = lab.has_gpu_for("the figures of gpu_decode")
    headings = ["`gpu_decode` alone, images/s", "Its cores"] * on_gpu
    lab.table("Decoding", "", "kB", "Pillow on one core, ms", *headings)
    for kind in "Baseline JPEG", "Progressive JPEG", "PNG", "Baseline JPEG, 12 megapixels":
        with tempfile.TemporaryDirectory() as scratch, thread_pool(16) as pool:
            paths = list(pool.map(partial(save, kind, Path(scratch)), range(PHOTOS), images))
            kilobytes = sum(path.stat().st_size for path in paths) / PHOTOS / 1000
            figures = by_gpu_decode(link_many(paths, Path(scratch, "set"))) if on_gpu else ()
            lab.row(kind, f"{kilobytes:,.0f}", on_one_core(paths), *figures)
