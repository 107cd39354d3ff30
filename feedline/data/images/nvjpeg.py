"""Decodes JPEG files on the GPU, with the copy of nvJPEG that torchcodec ships.

It is called through ctypes, for two things that torchcodec's own function does not offer. A whole
list of files is decoded into one block of memory, with no Python work for each image. And a
decoder's buffers are made large at the start: enlarging one makes CUDA wait for the whole GPU.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_size_t, c_void_p
from functools import cache
from itertools import product
from pathlib import Path
from queue import LifoQueue
from typing import Any

import numpy as np
import torch
from torch.profiler import record_function

from feedline.data.images.decode import fast_decoders, upright
from feedline.data.images.decoded import Decoded
from feedline.data.images.encoded import Encoded
from feedline.data.transfer import wait_for_stream
from feedline.logs import log

HYBRID, GPU_HUFFMAN, ENGINES = 1, 2, 3  # from nvjpeg.h: three backends,
AS_LIBJPEG = 1 << 5  # the flag to interpolate chroma, as Pillow does, and not to repeat it,
INTERLEAVED_RGB, FULL_CHROMA = 5, 0  # an output format and a subsampling,
OUT_OF_MEMORY, ARCH_MISMATCH = 5, 7  # two statuses, and those that do not blame a file
FAILURES = {1: "NOT_INITIALIZED", 6: "EXECUTION_FAILED", 7: "ARCH_MISMATCH", 8: "INTERNAL_ERROR"}
DECODERS = {ENGINES: 2, GPU_HUFFMAN: 1, HYBRID: 64}  # at most, per GPU
USUAL_FILES, USUAL_SIDE = 256, 2500  # the engines' buffers start out large enough for these
PADDING = 16 << 20  # other buffers grow in steps of this many bytes


class Refusal(Exception):
    """nvJPEG does not take a file, or the arguments."""


class Failure(Exception):
    """nvJPEG itself has failed. The arguments are its function and the status."""


@cache
def library() -> ctypes.CDLL:
    """Load torchcodec's library, whose symbols include those of the nvJPEG that it links to."""
    if not (decoders := fast_decoders()):
        raise OSError("torchcodec does not load")
    return ctypes.CDLL(str(Path(decoders.__path__[0]).with_name("libtorchcodec_image.so")))


def call(name: str, *arguments: Any) -> None:
    """Call a function of nvJPEG, without the GIL, and turn its status into an exception."""
    if (status := getattr(library(), f"nvjpeg{name}")(*arguments)) == OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("The GPU ran out of memory while decoding JPEG files.")
    if status in FAILURES:
        raise Failure(name, status)
    if status:
        raise Refusal(f"nvjpeg{name} returned {status}")


@cache  # so that each is said once
def report(name: str, status: int) -> None:
    """Warn that nvJPEG has failed."""
    log.warning(
        f"nvjpeg{name} failed with status {status}, {FAILURES[status]}. Wherever that happens, a "
        "slower decoder takes the files. Check that the driver and torchcodec suit this GPU."
    )


class Decoder:
    """An nvJPEG handle and its buffers, for one thread at a time."""

    def __init__(self, backend: int, flags: int) -> None:
        self.handle, self.state, self.is_small = c_void_p(), c_void_p(), backend == ENGINES
        call("CreateEx", backend, None, None, flags, byref(self.handle))
        call("SetDeviceMemoryPadding", c_size_t(PADDING), self.handle)
        call("SetPinnedMemoryPadding", c_size_t(PADDING), self.handle)
        call("JpegStateCreate", self.handle, byref(self.state))

    def close(self) -> None:
        call("JpegStateDestroy", self.state)
        call("Destroy", self.handle)

    def decode(self, files: Encoded, decoded: Decoded) -> None:
        """Write the pixels to where `decoded` points, and wait until they are there."""
        if self.is_small:
            largest = USUAL_FILES, USUAL_SIDE, USUAL_SIDE, FULL_CHROMA, INTERLEAVED_RGB
            call("DecodeBatchedPreAllocate", self.handle, self.state, *largest)
            self.is_small = False
        starts, lengths = files.addresses(), files.rows["length"].copy()
        outputs = np.zeros((len(files.rows), 8), np.int64)  # four planes' addresses, then pitches
        outputs[:, 0], outputs[:, 4] = decoded.addresses(), decoded.rows["strides"][:, 1]
        arrays = [c_void_p(array.ctypes.data) for array in (starts, lengths, outputs)]
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        call("DecodeBatchedInitialize", self.handle, self.state, len(outputs), 1, INTERLEAVED_RGB)
        try:
            call("DecodeBatched", self.handle, self.state, *arrays, stream)
        finally:
            wait_for_stream(decoded.blocks[0].device)


@cache
def idle_decoders(device: torch.device, backend: int, flags: int) -> LifoQueue[Decoder | None]:
    """Return the pool of such decoders. None stands for one that has not been needed yet."""
    idle: LifoQueue[Decoder | None] = LifoQueue()
    for _ in range(DECODERS[backend]):
        idle.put(None)
    return idle


@contextmanager
def borrow(device: torch.device, backend: int, scoring: bool = False) -> Iterator[Decoder]:
    """Lend a decoder from the pool, and wait if all are in use."""
    # The flag is free on the other backends, but leaves the engines a quarter of their speed.
    flags = AS_LIBJPEG if scoring or backend != ENGINES else 0
    decoder = idle_decoders(device, backend, flags).get()
    try:
        yield (decoder := decoder or Decoder(backend, flags))
    finally:
        idle_decoders(device, backend, flags).put(decoder)


def release(device: torch.device) -> None:
    """Give back the memory of the decoders that are not in use."""
    for backend, flags in product(DECODERS, (0, AS_LIBJPEG)):
        with (idle := idle_decoders(device, backend, flags)).mutex:
            unused, idle.queue[:] = list(idle.queue), [None] * len(idle.queue)
        for decoder in filter(None, unused):
            decoder.close()


@cache
def backends(device: torch.device) -> list[int]:
    """Return the backends that work here.

    Many GPUs have no engines, and some builds of torchcodec have no nvJPEG.
    """
    found = []
    for backend in (HYBRID, ENGINES) if device.type == "cuda" else ():
        try:
            with suppress(OSError, AttributeError, Refusal), borrow(device, backend):
                found.append(backend)
        except Failure as failure:
            if (backend, failure.args[1]) != (ENGINES, ARCH_MISMATCH):  # a GPU without any
                report(*failure.args)
    return found


def decode(files: Encoded, backend: int, device: torch.device, scoring: bool) -> Decoded:
    """Decode files to upright images. Leave out any that nvJPEG refuses, and all if it fails."""
    if not files:
        return Decoded.of({})
    decoded = files.room_on(device)
    # The engines write at once, whatever is still queued on the stream, and that may be the crop
    # of the batch that had this memory before. See github.com/meta-pytorch/torchcodec/pull/1634.
    wait_for_stream(device)
    try:
        with borrow(device, backend, scoring) as decoder, record_function("decode"):
            decoder.decode(files, decoded)
    except Failure as failure:
        report(*failure.args)
        return Decoded.of({})
    except Refusal:  # one such file fails the whole list: halve it to find the file
        halves = files.parts((len(files) + 1) // 2) if len(files) > 1 else []
        return Decoded.joined(decode(half, backend, device, scoring) for half in halves)
    turned = files.rows["orientation"] > 1
    orientations = iter(files.rows["orientation"][turned].tolist())
    return decoded[~turned] + decoded[turned].map(lambda image: upright(image, next(orientations)))
