"""Why are some files slow?

The same photos are saved in four ways, and each kind is decoded on one core and by `gpu_decode`.
"""

import os
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from cookbook import lab, rig
from feedline.benchmark.race import cpu_seconds
from feedline.data.background import thread_pool

PHOTOS, FILES, BATCH = lab.size((32, 2048, 64), (2, 16, 4))


class Kind(NamedTuple):
    suffix: str
    progressive: bool = False
    size: tuple[int, int] | None = None


KINDS = {
    "Baseline JPEG": Kind(".jpg"),
    "Progressive JPEG": Kind(".jpg", progressive=True),
    "PNG": Kind(".png"),
    "Baseline JPEG, 12 megapixels": Kind(".jpg", size=lab.size((4000, 3000), (400, 300))),
}


def tiled(photo: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Copies side by side. Unlike an enlargement, they have detail in every pixel."""
    canvas = Image.new("RGB", size)
    for corner in product(range(0, size[0], photo.width), range(0, size[1], photo.height)):
        canvas.paste(photo, corner)
    return canvas


def save(kind: Kind, folder: Path, number: int, photo: Image.Image) -> Path:
    image = tiled(photo, kind.size) if kind.size else photo
    image.save(path := folder / f"{number}{kind.suffix}", quality=90, progressive=kind.progressive)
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
    lab.introduce(__doc__)
    images = rig.some_photos(PHOTOS)
    on_gpu = lab.has_gpu_for("the figures of gpu_decode")
    headings = ["`gpu_decode` alone, images/s", "Its cores"] * on_gpu
    lab.table("Decoding", "", "kB", "Pillow on one core, ms", *headings)
    for name, kind in KINDS.items():
        with tempfile.TemporaryDirectory() as scratch, thread_pool(16) as pool:
            paths = list(pool.map(partial(save, kind, Path(scratch)), range(PHOTOS), images))
            kilobytes = sum(path.stat().st_size for path in paths) / PHOTOS / 1000
            figures = by_gpu_decode(link_many(paths, Path(scratch, "set"))) if on_gpu else ()
            lab.row(name, f"{kilobytes:,.0f}", on_one_core(paths), *figures)
