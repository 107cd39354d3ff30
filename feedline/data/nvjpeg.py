"""Decodes JPEG files on the GPU with nvJPEG, through torchcodec."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function
from torchcodec.decoders import decode_jpeg

from feedline.data.batch import Sample, Target

DECODERS = 32  # torchcodec keeps this many. One more would be built and destroyed again and again
FREE_DECODERS = threading.Semaphore(DECODERS)


class Jpeg(NamedTuple):
    sample: int  # its index
    data: Tensor
    target: Target
    progressive: bool


def has_engines(device: torch.device) -> bool:
    """Whether this GPU is sure to have JPEG hardware: A100, A30, H100, H200, B200 and their like.

    A GPU that has it and is not known here still uses it, only on shorter lists of files.
    """
    if device.type != "cuda":
        return False
    major, minor = torch.cuda.get_device_capability(device)
    return (major, minor) == (8, 0) or major in (9, 10)


def decode(files: list[Jpeg], device: torch.device) -> dict[int, Sample]:
    """Samples by index. A file that the decoder refuses despite its ordinary header is left out."""
    if not files:
        return {}
    try:
        with FREE_DECODERS, record_function("decode"):
            images = decode_jpeg([file.data for file in files], device=device)
        return {file.sample: Sample(image, file.target) for file, image in zip(files, images)}
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # one such file fails the whole call: halve the list to find it
        half = len(files) // 2
        return decode(files[:half], device) | decode(files[half:], device) if half else {}
