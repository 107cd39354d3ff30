"""Decodes PNG files on the GPU: nvCOMP inflates them, and a Triton kernel undoes their filters.

One file's stream can only be inflated from its start to its end, so a call takes as long as its
largest file does, and pays only with a great many files. See bulk.py.
"""

import ctypes
import threading
import zlib
from ctypes import byref, c_size_t, c_void_p
from functools import cache
from importlib import import_module

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.profiler import record_function

from feedline.data.images.decoded import Decoded
from feedline.data.images.encoded import PNG, Encoded, Header, empty_block, row_dtype
from feedline.data.transfer import to_device, wait_for_stream
from feedline.logs import log

ROWS = 32  # of an image, that are unfiltered together
ADLER = 65521  # the modulus of zlib's checksum
LAST_FILTER = 4
ONE_AT_A_TIME = threading.Lock()  # the first launch compiles


class Options(ctypes.Structure):
    """nvCOMP's options for inflating. Zeros are its defaults."""

    _fields_ = (("defaults", ctypes.c_int * 16),)


@cache
def library() -> ctypes.CDLL:
    return import_module("nvidia.libnvcomp").load_library()


def works(device: torch.device) -> bool:
    """Return whether nvCOMP runs here. It may be built for another CUDA, or for newer GPUs."""
    black = zlib.compress(bytes(2))[2:]  # one gray pixel, behind its filter's number
    rows = np.array([(0, 0, 0, len(black), *Header(PNG, 1, 1, channels=1), 0)], row_dtype(0))
    try:
        return bool(decode(Encoded(rows, [torch.tensor([*black], dtype=torch.uint8)]), device))
    except Exception as error:
        log.warning(f"nvCOMP cannot run here, so the cores decode all PNGs. ({error!s:.200})")
        return False


def decode(files: Encoded, device: torch.device) -> Decoded:
    """Decode PNG files on the GPU, and leave out any whose stream is at fault."""
    if not files:
        return Decoded.of({})
    height, width, channels = (files.rows[name] for name in ("height", "width", "channels"))
    sizes = height * (1 + width * channels)  # each row begins with the number of its filter
    padded = (sizes + 15) // 16 * 16
    filtered, decoded = empty_block(int(padded.sum()), device), files.room_on(device)
    places = filtered.data_ptr() + padded.cumsum() - padded
    moved = Encoded(files.rows, [block.to(device, non_blocking=True) for block in files.blocks])
    columns = places, decoded.addresses(), height, width, channels
    table = to_device(torch.from_numpy(np.column_stack(columns)), device)
    found = table.new_zeros(len(files), 3)
    with ONE_AT_A_TIME, record_function("decode PNG"):
        whole = inflate(moved, places, sizes)
        checksum_kernel[(len(files),)](table, found, BLOCK=1024)
        unfilter_kernel[(len(files),)](table, found, ROWS=ROWS)
    found, whole = found.to("cpu", non_blocking=True), whole.to("cpu", non_blocking=True)
    wait_for_stream(device)

    plain, weighted, largest_filter = found.numpy().T
    checksums = (weighted + sizes) % ADLER << 16 | (plain + 1) % ADLER
    ends = (files.addresses() + files.rows["length"]).tolist()
    stored = [int.from_bytes(ctypes.string_at(end - 4, 4)) for end in ends]
    return decoded[whole.numpy() & (checksums == stored) & (largest_filter <= LAST_FILTER)]


def inflate(files: Encoded, places: np.ndarray, sizes: np.ndarray) -> Tensor:
    """Queue the streams' inflating to those addresses. Returns which of them had that size."""
    device, nvcomp = files.blocks[0].device, library()
    columns = np.stack([files.addresses(), files.rows["length"], sizes, 0 * sizes, places])
    starts, lengths, wanted, got, outputs = to_device(torch.from_numpy(columns), device)
    count, asked = c_size_t(len(files)), c_size_t()
    stream = c_void_p(torch.cuda.current_stream().cuda_stream)
    name = "nvcompBatchedDeflateDecompressGetTempSize"  # version 5, which DALI needs, adds Async
    ask = getattr(nvcomp, f"{name}Async", None) or getattr(nvcomp, name)
    largest, total = c_size_t(sizes.max()), c_size_t(sizes.sum())
    status = ask(count, largest, Options(), byref(asked), total, stream)
    scratch, faults = empty_block(asked.value, device), torch.ones_like(got, dtype=torch.int32)
    status = status or nvcomp.nvcompBatchedDeflateDecompressAsync(
        *map(pointer, (starts, lengths, wanted, got)),
        *(count, pointer(scratch), asked, pointer(outputs), Options(), pointer(faults), stream),
    )
    if status:
        raise RuntimeError(f"nvCOMP failed with status {status}.")
    return (faults == 0) & (got == wanted)


def pointer(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


@triton.jit
def checksum_kernel(table: tl.tensor, found: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Compute the two sums of Adler-32, over one image's filtered bytes."""
    row, result = table + tl.program_id(0) * 5, found + tl.program_id(0) * 3
    source = tl.load(row).to(tl.pointer_type(tl.uint8))
    size = (tl.load(row + 2) * (1 + tl.load(row + 3) * tl.load(row + 4))).to(tl.int32)
    plain, weighted = tl.zeros((BLOCK,), tl.int64), tl.zeros((BLOCK,), tl.int64)
    for start in range(0, size, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(source + at, at < size, 0).to(tl.int64)
        plain += values
        weighted += values * (size - at)
    tl.store(result, tl.sum(plain))
    tl.store(result + 1, tl.sum(weighted))


@triton.jit
def prediction(method: tl.tensor, left: tl.tensor, up: tl.tensor, corner: tl.tensor) -> tl.tensor:
    """Predict a value by PNG's None, Sub, Up, Average or Paeth. A file stores the difference."""
    to_left, to_up = tl.abs(up - corner), tl.abs(left - corner)
    to_corner = tl.abs(left + up - 2 * corner)
    paeth = tl.where(to_up <= to_corner, up, corner)
    paeth = tl.where((to_left <= to_up) & (to_left <= to_corner), left, paeth)
    simple = tl.where(method == 1, left, tl.where(method == 2, up, 0))
    return tl.where(method == 4, paeth, tl.where(method == 3, (left + up) >> 1, simple))


@triton.jit
def unfilter_kernel(table: tl.tensor, found: tl.tensor, ROWS: tl.constexpr) -> None:
    """Undo the filters of one image in each program, and write it as RGB.

    A pixel needs its neighbours to the left and above. So ROWS rows advance together, each one
    pixel behind the row above it.
    """
    row = table + tl.program_id(0) * 5
    source = tl.load(row).to(tl.pointer_type(tl.uint8))
    image = tl.load(row + 1).to(tl.pointer_type(tl.uint8))
    height, width = tl.load(row + 2).to(tl.int32), tl.load(row + 3).to(tl.int32)
    channels = tl.load(row + 4).to(tl.int32)
    zero = tl.zeros((ROWS, 4), tl.int32)
    lane, colour = zero + tl.arange(0, ROWS)[:, None], zero + tl.arange(0, 4)[None, :]
    channel, largest = tl.minimum(colour, channels - 1), zero  # gray gives all three colours
    for top in range(0, height, ROWS):
        y = top + lane
        line = source + y * (1 + width * channels)
        method = tl.load(line, y < height, 0).to(tl.int32)
        left, corner, largest = zero, zero, tl.maximum(largest, method)
        for step in range(width + ROWS - 1):
            x = step - lane
            inside = (x >= 0) & (x < width) & (y < height) & (colour < 3)
            pixel = image + (y * width + x) * 3 + colour
            earlier = tl.load(pixel - 3 * width, inside & (lane == 0) & (y > 0), 0).to(tl.int32)
            up = tl.where(lane == 0, earlier, tl.gather(left, tl.maximum(lane - 1, 0), 0))
            stored = tl.load(line + 1 + x * channels + channel, inside, 0).to(tl.int32)
            left = tl.where(inside, (stored + prediction(method, left, up, corner)) & 255, 0)
            corner = up
            tl.store(pixel, left.to(tl.uint8), inside)
        tl.debug_barrier()  # the next rows read the last of these
    tl.store(found + tl.program_id(0) * 3 + 2, tl.max(largest).to(tl.int64))
