"""Feedline, webdataset and litdata, each reading its shards from a local server that adds 20 ms.

python tools/measure_url.py PATH SCRATCH     where PATH holds train/ and val/

It times the loaders alone, within one epoch, and each starts with nothing on its disk.
"""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import litdata
import torch
import webdataset
from litdata.streaming.downloader import Downloader, register_downloader
from litdata.streaming.resolver import Dir
from torch.utils.data import DataLoader
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

import feedline
import pack
from feedline import machine
from feedline.data.sources import folder, shards
from tests.running import run
from tools.slow_server import serving

BATCH, WORKERS = 256, machine.cores()
CROP = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class OverHttp(Downloader):
    """litdata has none for plain HTTP."""

    def download_file(self, url: str, path: str) -> None:
        if not os.path.exists(path):
            with urlopen(url) as reply, open(partial := self._temp_download_path(path), "wb") as to:
                shutil.copyfileobj(reply, to, 1 << 20)
            self._publish_file(partial, path)


def prepared(sample: tuple[bytes, Any]) -> tuple[torch.Tensor, int]:
    """As uint8, which is quickest to send. Feedline's images are normalised too."""
    content = torch.frombuffer(bytearray(sample[0]), dtype=torch.uint8)
    return CROP(decode_image(content, ImageReadMode.RGB)), int(sample[1])


def write_both(root: Path, scratch: Path) -> None:
    run(f"data.root={root}", f"out={scratch}/tar", "shard_mb=64", script=pack, run_dir=None)
    files = folder.splits(root, None, True)["train"]
    writer = litdata.streaming.Cache(str(scratch / "lit"), chunk_bytes="64MB")
    for index in range(len(files)):
        writer[index] = files.read(index)
    writer.done()
    writer.merge()


def loaders(url: str, scratch: Path, cache: str) -> Iterable[tuple[str, Any]]:
    options: dict[str, Any] = {"num_workers": WORKERS, "pin_memory": DEVICE == "cuda"}
    source = shards.splits(f"{url}/tar", None, True, cache_dir=cache)["train"]
    yield "Feedline", feedline.Loader(source, BATCH)
    tars = [f"{url}/tar/train/{path.name}" for path in (scratch / "tar/train").iterdir()]
    stream = webdataset.WebDataset(tars, shardshuffle=100).shuffle(1000).to_tuple("jpg", "cls")
    yield "webdataset", DataLoader(stream.map(prepared), BATCH, **options)
    place = Dir(tempfile.mkdtemp(dir=cache), f"{url}/lit")
    stream = litdata.StreamingDataset(place, shuffle=True, transform=prepared)
    yield "litdata", litdata.StreamingDataLoader(stream, batch_size=BATCH, **options)


if __name__ == "__main__":
    root, scratch = map(Path, sys.argv[1:])
    if not (scratch / "lit/index.json").exists():
        (scratch / "lit").mkdir(parents=True)
        write_both(root, scratch)
    register_downloader("http://", OverHttp)
    warm_up = 2 * WORKERS + 2  # batches: all that the workers hold
    stretch = min(48, (len(folder.splits(root, None, True)["train"]) // BATCH - 2 * warm_up) // 3)
    with serving(scratch, 0.02) as url, tempfile.TemporaryDirectory(dir=scratch.parent) as cache:
        began = time.perf_counter()
        for name, loader in loaders(url, scratch, cache):
            times, batches = [], iter(loader)
            for count in 1, warm_up, stretch, stretch, stretch:
                for images, _ in islice(batches, count):
                    last = images.to(DEVICE, non_blocking=True)
                last.sum().item()
                times.append(time.perf_counter() - began)
                began = time.perf_counter()
            speeds = [round(stretch * BATCH / seconds) for seconds in times[2:]]
            print(f"{name}: first batch after {times[0]:.1f} s, then {speeds} images/s", flush=True)
            getattr(loader, "close", lambda: None)()
            del loader, batches
            began = time.perf_counter()
