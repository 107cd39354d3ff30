"""Shares files between the cores and the GPU's own processors: PNGs, and JPEGs without engines.

The GPU gives each such file to a few threads, and training all but stops while they work. A call
takes as long as its largest file, however many there are. So the files of several batches form one
group. The cores decode all of it that they can, largest first, and when the group is due the GPU
takes the rest in one call. Under a slow model, nothing is left for it.
"""

import operator
import os
import shlex
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from itertools import chain, groupby, islice
from threading import Event
from typing import Any

import numpy as np
import torch

from feedline import machine, world
from feedline.data import uncropped
from feedline.data.background import in_background, record_event, stream_pool, use_on_current_stream
from feedline.data.batch import Batch
from feedline.data.decoding import Decoding, threads_within
from feedline.data.images import nvjpeg
from feedline.data.images.decoded import Decoded
from feedline.data.images.encoded import BASELINE, PNG, Encoded
from feedline.data.plan import Job
from feedline.errors import UserError
from feedline.logs import log

MANY = 0.2  # of the files. With fewer, the cores cope
MOST_FILES, FEWEST_FILES = 4096, 256  # in a group
MOST_BYTES = 3 << 30  # of a group's pixels
COPIES = 12  # the memory that groups take in all, on the GPU or the host, over one group's pixels
READ_AT_ONCE = 128  # files, by one reader
UNKNOWN_NVCOMP = 7  # the first version whose interface gpu_png.py has not been checked against
SLOWER = 8  # the GPU's time for a single file, over a core's


def batches(
    decoding: Decoding,
    jobs: Iterator[Job],
    room: float,
    fetch: Callable[..., Decoded] = operator.call,
) -> Iterator[Batch]:
    """Yield a batch for each job, within `room` bytes of the GPU: in groups, or else in threads.

    `fetch(decode, job)` returns a job's samples. That of a cache decodes only what it lacks.
    """
    if not (first := next(jobs, None)):
        return
    dataset, jobs, batch_size = decoding.dataset, chain([first], jobs), len(first.indices)
    if bulk := bulk_for(decoding, batch_size, room):
        yield from bulk.batches(jobs, fetch)
    else:
        threads = max(1, int(min(decoding.threads, threads_within(room, dataset, batch_size))))
        yield from in_background(partial(fetch, decoding), dataset, jobs, decoding.device, threads)


def bulk_for(decoding: Decoding, batch_size: int, room: float) -> "Bulk | None":
    """Return a `Bulk`, or None if the files are too few or too large, or the memory too small."""
    dataset, shares = decoding.dataset, decoding.shares
    pixels = min(MOST_BYTES, min(room, machine.free_memory() / world.local_size()) / COPIES)
    fitting = int(pixels / max(dataset.full_bytes, dataset.output_bytes))
    if fitting < max(FEWEST_FILES, batch_size):
        return None
    pngs = png_decoder(decoding.device) if shares[PNG] > MANY else None
    lacks_engines = decoding.backends and nvjpeg.ENGINES not in decoding.backends
    helps = pngs or (lacks_engines and shares[BASELINE] > MANY)
    return Bulk(decoding, min(fitting, MOST_FILES), pngs) if helps else None


@cache  # so that the advice is given once
def png_decoder(device: torch.device) -> Callable[[Encoded, torch.device], Decoded] | None:
    """Return the function that decodes PNGs on this GPU, or None if it cannot run."""
    is_nvidia = device.type == "cuda" and torch.version.cuda  # ROCm's devices are "cuda" too
    if not is_nvidia or not uncropped.kernel_works(device):
        return None
    if not has_nvcomp():
        wheel = f"nvidia-libnvcomp-cu{str(torch.version.cuda).partition('.')[0]}<{UNKNOWN_NVCOMP}"
        log.warning(
            "Only the cores decode these PNGs. With nvCOMP, the GPU would take what they cannot: "
            f"{shlex.quote(sys.executable)} -m pip install {shlex.quote(wheel)}"
        )
        return None
    from feedline.data.images import gpu_png

    return gpu_png.decode if gpu_png.works(device) else None


def has_nvcomp() -> bool:
    """Return whether a version of nvCOMP is installed whose interface is known."""
    try:
        return int(import_module("nvidia.libnvcomp").__version__.split(".")[0]) < UNKNOWN_NVCOMP
    except ImportError:
        return False


@contextmanager
def naming_files(names: Iterator[str]) -> Iterator[None]:
    """List the PNG files of a call in which the GPU fails. nvCOMP has no mode that checks them."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        with tempfile.NamedTemporaryFile("wb", suffix="-pngs.txt", delete=False) as listing:
            listing.writelines(os.fsencode(f"{name}\n") for name in names)
        log.error(  # at once, since the loop's own thread may meet the fault first and end the run
            f"The GPU failed while it decoded the PNG files that {listing.name} lists. A damaged "
            "one can cause that. Add `mode=check` to find it, or `loader=gpu_preprocess` to "
            "decode on the cores."
        )
        raise UserError(f"The GPU failed: {str(error).strip().splitlines()[0]}") from error


@dataclass
class Bulk:
    """Makes batches a group at a time."""

    decoding: Decoding
    size: int  # of a group, in files
    decode_pngs: Callable[[Encoded, torch.device], Decoded] | None

    def batches(self, jobs: Iterator[Job], fetch: Callable[..., Decoded]) -> Iterator[Batch]:
        """Yield a batch for each job.

        While the loop trains on a group, the GPU ends the next, and the cores begin a third.
        """
        dataset, device = self.decoding.dataset, self.decoding.device

        def make(group: list[Job], due: Event, turn: Any) -> tuple[deque[Batch], Any]:
            whole = replace(group[0], indices=np.concatenate([job.indices for job in group]))
            decoded = fetch(partial(self.decode, due), whole.distinct())
            if turn:  # keep pace with the GPU, as in background.py
                turn.synchronize()
            made = deque(uncropped.finish(dataset, job, decoded) for job in group)
            return made, record_event(device)

        def hand_over(batches: deque[Batch], ready: Any) -> Iterator[Batch]:
            while batches:
                use_on_current_stream(batches[0].tensors(), ready)
                yield batches.popleft()

        with stream_pool(device, range(2)) as pool:
            pending: deque[Future[Any]] = deque()
            due = Event()
            try:
                for group in groups(jobs, self.size):
                    due.set()  # that of the group before
                    pending.append(pool.submit(make, group, due := Event(), record_event(device)))
                    if len(pending) > 2:
                        yield from hand_over(*pending.popleft().result())
            finally:
                due.set()
            while pending:
                yield from hand_over(*pending.popleft().result())

    def decode(self, due: Event, job: Job) -> Decoded:
        """Decode a group's samples: on the cores until `due` is set, and the rest on the GPU."""
        if not len(job.indices):
            return Decoded.of({})
        decoding = self.decoding
        files = decoding.read_in_parts(job, READ_AT_ONCE, pngs=bool(self.decode_pngs))
        jpegs = (files.rows["kind"] == BASELINE) & bool(decoding.backends)
        for_gpu = jpegs & (nvjpeg.ENGINES in decoding.backends)
        # A shared JPEG's pixels depend a little on its decoder, and even on the size of the call.
        may_vary = job.split == "train" and not torch.are_deterministic_algorithms_enabled()
        shared = (files.rows["kind"] == PNG) | (jpegs & ~for_gpu & may_vary)

        started = decoding.start_on_cpu(job.without(files.rows["index"][for_gpu | shared]))
        offers, left_over = self.offer_to_cores(job, files[shared], due)
        decoded = self.on_gpu(files[for_gpu | np.isin(files.rows["index"], left_over)], job.split)
        decoded += decoding.upload(started + offers)
        refused = job.without(decoded.rows["index"]).parts(decoding.piece)
        # In this thread, since the cores are busy with the next group by now.
        return sum((decoding.on_cpu(each).to(decoding.device) for each in refused), decoded)

    def offer_to_cores(
        self, job: Job, files: Encoded, due: Event
    ) -> tuple[list[Future[Decoded]], list[int]]:
        """Let the cores decode these files until the group is due.

        Return the pieces that they keep, and the indices of the samples that the GPU gets.
        """
        decoding, kept, left_over = self.decoding, [], []
        pieces = largest_first(files.rows, decoding.piece * decoding.dataset.full_bytes)
        jobs = (job.only(piece["index"]) for piece in pieces)
        if offers := [decoding.cores.submit(decoding.on_cpu, each) for each in jobs]:
            offers[-1].add_done_callback(lambda _: due.set())
            due.wait()
        to_do = sum(piece["length"].sum() for piece, each in zip(pieces, offers) if not each.done())
        for piece, offer in zip(pieces, offers):
            gpu_is_quicker = SLOWER * piece["length"].max() < to_do / max(decoding.workers, 1)
            if gpu_is_quicker and offer.cancel():  # which fails once a core has begun it
                left_over += piece["index"].tolist()
            else:
                kept.append(offer)
        return kept, left_over

    def on_gpu(self, files: Encoded, split: str) -> Decoded:
        """Decode a group's JPEGs and PNGs on the GPU."""
        decoding, jpegs = self.decoding, files.of_kind(BASELINE)
        if nvjpeg.ENGINES in decoding.backends:
            parts = jpegs.parts(nvjpeg.USUAL_FILES)
            decoded = Decoded.joined(decoding.on_gpu(part, nvjpeg.ENGINES) for part in parts)
        else:
            decoded = decoding.on_gpu(jpegs, nvjpeg.GPU_HUFFMAN)
        if self.decode_pngs:
            pngs, source = files.of_kind(PNG), decoding.dataset.sources[split]
            with naming_files(map(source.name, pngs.rows["index"].tolist())):
                whole = self.decode_pngs(pngs, decoding.device)
            decoded += decoding.completed(whole, pngs)
        return decoded


def groups(jobs: Iterator[Job], size: int) -> Iterator[list[Job]]:
    """Gather consecutive jobs of one split and epoch into lists of at most about `size` samples."""
    for _, alike in groupby(jobs, lambda job: (job.split, job.epoch)):
        for first in alike:
            yield [first, *islice(alike, max(0, size // len(first.indices) - 1))]  # noqa: B031


def largest_first(rows: np.ndarray, piece_bytes: int) -> list[np.ndarray]:
    """Sort files by falling length, and cut them into pieces of about that many bytes of pixels."""
    rows = rows[np.argsort(-rows["length"])]
    pixels = 3 * rows["height"] * rows["width"]
    cuts = np.flatnonzero(np.diff(pixels.cumsum() // piece_bytes)) + 1
    return np.split(rows, cuts) if len(rows) else []
