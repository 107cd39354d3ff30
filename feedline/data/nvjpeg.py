"""What nvJPEG needs from us, through torchcodec."""

import io
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchcodec.decoders import decode_jpeg

from feedline.data.background import side_stream

DECODERS = 4  # torchcodec keeps this many. A fifth would be built and destroyed again and again
FREE_DECODERS = threading.Semaphore(DECODERS)


def decode_jpegs(files: list[Tensor], device: torch.device) -> list[Tensor | None]:
    """An image per file, or None where the decoder refuses it despite its ordinary header."""
    if not files:
        return []
    try:
        with FREE_DECODERS if device.type == "cuda" else nullcontext():
            return list(decode_jpeg(files, device=device))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # one such file fails the whole call: halve the list to find it
        if len(files) == 1:
            return [None]
        half = len(files) // 2
        return decode_jpegs(files[:half], device) + decode_jpegs(files[half:], device)


@cache
def warm_up(device: torch.device, threads: int, typical_bytes: int) -> None:
    """Show each decoder some unusually large photos before training starts.

    A decoder enlarges its buffers whenever it meets a larger photo than before, and freeing the
    old ones makes CUDA wait for the whole GPU. This gets some of that done early. The first batches
    are slower all the same: docs/performance.md has the figures.
    """
    side = min(max(math.isqrt(8 * typical_bytes // 3), 64), 2048)
    noise, file = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8), io.BytesIO()
    Image.fromarray(noise).save(file, "JPEG", subsampling=0)
    files = [torch.frombuffer(file.getvalue(), dtype=torch.uint8)] * 32
    decoders = min(threads, DECODERS)
    together = threading.Barrier(decoders)  # only calls that overlap get a decoder each

    def decode(number: int) -> None:
        together.wait()
        torch.cuda.set_device(device)
        with torch.cuda.stream(side_stream(device, number)):
            decode_jpeg(files, device=device)

    with ThreadPoolExecutor(decoders) as pool:
        list(pool.map(decode, range(decoders)))
