"""Signs of life, by which launch/stall.py tells a slow run from one that is stuck."""

import ctypes
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

SLOTS, SLOT_BYTES = 1024, 512


class Pulse:
    beats = 0  # batches so far
    expected = 0  # above 0 while batches should keep coming. A download, say, has no pace
    reads: Any = None  # memory shared with the workers: the sample that each thread is reading


def beat() -> None:
    Pulse.beats += 1


@contextmanager
def expecting_beats() -> Iterator[None]:
    Pulse.expected += 1
    try:
        yield
    finally:
        Pulse.expected -= 1


def new_board(context: Any) -> Any:
    return context.RawArray(ctypes.c_char, SLOTS * SLOT_BYTES)


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Goes around each read of a sample, in any thread or worker."""
    if (board := Pulse.reads) is None:
        yield
        return
    at = threading.get_native_id() % SLOTS * SLOT_BYTES
    note = f"{time.monotonic_ns()} {name[-120:]}\0".encode(errors="backslashreplace")[:SLOT_BYTES]
    board[at : at + len(note)] = note
    try:
        yield
    finally:
        board[at] = 0


def reads_under_way() -> set[str]:
    """A time and a name for each."""
    board = bytes(Pulse.reads)
    slots = (board[at : at + SLOT_BYTES] for at in range(0, len(board), SLOT_BYTES) if board[at])
    return {slot.partition(b"\0")[0].decode(errors="replace") for slot in slots}
