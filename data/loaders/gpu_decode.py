"""Each file goes to the fastest decoder that can take it, and the fused kernel does the rest.

    baseline JPEG      the GPU's JPEG engines, a whole batch in one call
    progressive JPEG   nvJPEG's hybrid path: Huffman decoding on a core, and the rest on the GPU
    anything else      the CPU, in a reader's process

All three work at once. The last two keep a core busy, so their files are dealt out in small pieces
to a pool with a thread for each core. Where the cores would have to take many files, as with PNGs
or on a GPU without engines, feedline/data/bulk.py lets the GPU help them.
"""

from collections.abc import Iterator
from functools import partial

import torch

from feedline import keys
from feedline.data import bulk
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.decoding import STREAMS, Decoding, Streams, within_gpu_memory
from feedline.data.plan import Job
from feedline.logs import without_gpu


@keys.checked
def load(
    dataset: Dataset,
    jobs: Iterator[Job],
    device: torch.device,
    workers: int,
    streams: Streams = STREAMS,
) -> Iterator[Batch]:
    without_gpu(device, "the CPU decodes and crops instead of nvJPEG and the fused kernel")
    with Decoding(dataset, device, workers, streams) as decoding:
        make = partial(bulk.batches, decoding)
        yield from within_gpu_memory(make, dataset, jobs, device, workers)
