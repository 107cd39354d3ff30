"""What captions and boxes cost, on JPEGs of 256 px that are made from a folder of photos.

python tools/measure_fields.py captions PATH SCRATCH    the loader alone, against webdataset
python tools/measure_fields.py boxes PATH SCRATCH       ResNet-50's ceiling, without and with boxes

PATH has the photos, at any depth. They are repeated to make --samples.
"""

import argparse
import io
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import count, cycle, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import webdataset
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from torchvision import models
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

import feedline
from feedline.data.images.formats import EXTENSIONS
from feedline.data.sources import shards
from feedline.data.sources.index import files_in
from feedline.files import create_once

CROP = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHARDS = 32  # so that each of webdataset's workers has some


def small_jpeg(path: Path) -> bytes:
    picture = ImageOps.fit(Image.open(path).convert("RGB"), (256, 256))
    picture.save(file := io.BytesIO(), "JPEG", quality=95)  # img2dataset's defaults
    return file.getvalue()


def write_shards(root: Path, samples: int, into: Path) -> None:
    """Write shards as img2dataset does, with about as many boxes as COCO's images have."""
    names = files_in(root, EXTENSIONS)[: min(samples, 4096)]
    photos, rng = cycle([small_jpeg(root / name) for name in names]), np.random.default_rng(0)
    for shard, keys in enumerate(np.array_split(range(samples), SHARDS)):
        with webdataset.TarWriter(str(into / f"{shard:05}.tar")) as writer:
            for key in keys.tolist():
                text = f"a photo with a caption of about the usual length, number {key}"
                corners = rng.uniform(0, 192, (rng.integers(15), 2))
                members: dict[str, Any] = {"jpg": next(photos), "txt": text, "json": {"key": key}}
                members["boxes.npy"] = np.hstack([corners, corners + 64]).astype(np.float32)
                members["labels.npy"] = rng.integers(80, size=len(corners))
                writer.write({"__key__": f"{key:09}", **members})


def prepared(sample: dict[str, Any]) -> dict[str, Any]:
    """As uint8, which is quickest to send. Feedline's images are normalised too."""
    content = torch.frombuffer(bytearray(sample["jpg"]), dtype=torch.uint8)
    return {"image": CROP(decode_image(content, ImageReadMode.RGB)), "txt": sample["txt"].decode()}


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    return (batch for _ in count() for batch in loader)


def speed(batches: Iterator[Any], steps: int, work: Callable[[Any], torch.Tensor]) -> float:
    """Return the median samples a second of three stretches, which follow one to warm up."""
    found = []
    for _ in range(4):
        began = time.perf_counter()
        for batch in islice(batches, steps):
            last = work(images := batch["image"].to(DEVICE, non_blocking=True))
        last.sum().item()
        found.append(steps * len(images) / (time.perf_counter() - began))
    return float(np.median(found[1:]))


def ours(options: argparse.Namespace, fields: list[str]) -> feedline.Loader:
    where: dict[str, Any] = {"fields": fields, "index_dir": str(options.scratch / "indexes")}
    source = shards.splits(options.scratch / "shards", None, False, **where)["val"]
    return feedline.Loader(source, options.batch_size, strategy="gpu_decode")


def captions(options: argparse.Namespace) -> None:
    tars = [str(path) for path in (options.scratch / "shards").glob("*.tar")]
    stream = webdataset.WebDataset(tars, shardshuffle=SHARDS).shuffle(1000).map(prepared).repeat()
    theirs = DataLoader(
        stream, options.batch_size, num_workers=options.workers, pin_memory=DEVICE == "cuda"
    )
    before = speed(iter(theirs), options.steps, lambda images: images)
    with ours(options, ["txt"]) as loader:
        after = speed(endless(loader), options.steps, lambda images: images)
    print(f"webdataset: {before:,.0f} pairs/s. Feedline: {after:,.0f}, or {after / before:.2f}x.")


def boxes(options: argparse.Namespace) -> None:
    torch.backends.cudnn.benchmark = True
    model = models.resnet50().to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)
    targets = torch.randint(1000, [options.batch_size], device=DEVICE)

    def step(images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            outputs = model(images.contiguous(memory_format=torch.channels_last))
        (loss := F.cross_entropy(outputs, targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    one = {"image": torch.randn(options.batch_size, 3, 224, 224, device=DEVICE)}
    print(f"The ceiling: {(ceiling := speed(repeat(one), options.steps, step)):,.0f} images/s.")
    for name, fields in ("Without boxes", []), ("With boxes", ["boxes.npy", "labels.npy"]):
        with ours(options, fields) as loader:
            print(f"{name}: {speed(endless(loader), options.steps, step) / ceiling:.1%} of it.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["captions", "boxes"])
    parser.add_argument("root", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--samples", type=int, default=50_000)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=96)
    parser.add_argument("--workers", type=int, default=16, help="of webdataset")
    given = parser.parse_args()
    create_once(given.scratch / "shards", lambda to: write_shards(given.root, given.samples, to))
    {"captions": captions, "boxes": boxes}[given.what](given)
