"""`gpu_decode`, each time with one thing changed. bench.py can race them:

python bench.py 'loaders=[gpu_decode,{name:gpu_decode,_target_:cookbook.untuned.read_in_threads}]'
"""

import threading
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torchcodec.decoders import decode_jpeg

from data.loaders import gpu_decode
from feedline.data import readers, uncropped
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.images import nvjpeg
from feedline.data.images.decoded import Decoded
from feedline.data.images.encoded import Encoded
from feedline.data.plan import Job
from feedline.data.readers import read_files

NO_BLOCK = torch.empty(0, dtype=torch.uint8)  # with no room in it, the files come back in an array


def tensor_per_image(*args: Any, **options: Any) -> Iterator[Batch]:
    """Decodes through torchcodec's own function, which takes and gives a list of tensors."""
    turns = threading.Semaphore(2)  # as many decoders as gpu_decode has

    def decode(files: Encoded, backend: int, device: torch.device, scoring: bool) -> Decoded:
        if not files:
            return Decoded.of({})
        places = files.rows[["start", "length"]].tolist()
        contents = [files.blocks[0][start : start + length] for start, length in places]
        with turns:
            images = decode_jpeg(contents, device=device)
        samples = zip(images, files.rows["record"])
        return Decoded.of(dict(zip(files.rows["index"].tolist(), samples)))

    with patch.object(nvjpeg, "decode", decode):
        yield from gpu_decode.load(*args, **options)


class ThreadReader:
    """Reads in the thread that asks. One at a time is quicker than all fighting for the GIL."""

    turn = threading.Lock()

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def read(self, job: Job, pngs: bool, pin: bool) -> Encoded:
        with self.turn:
            (rows, *_), content = read_files(self.dataset, job, NO_BLOCK, pngs)
        block = NO_BLOCK if content is None else torch.from_numpy(content)
        return Encoded(rows, [block.pin_memory() if pin else block])

    def decode(self, job: Job, pin: bool) -> Decoded:
        return uncropped.decode_all(self.dataset, job)

    def close(self) -> None:
        """There is no process to end."""


def read_in_threads(*args: Any, **options: Any) -> Iterator[Batch]:
    # A wait for the GIL would pass for slow storage, and start yet more threads.
    with (
        patch.object(readers, "Reader", ThreadReader),
        patch("feedline.data.sources.MOST", 1),
    ):
        yield from gpu_decode.load(*args, **options)
