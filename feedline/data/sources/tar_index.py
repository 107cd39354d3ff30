"""Finds where each sample lies inside a tar file, and reads it from there.

The index is made once, by reading the file's headers, and then cached.
"""

import hashlib
import io
import os
import tarfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import drop_fields

from feedline import machine
from feedline.data.images.formats import COMMON, EXTENSIONS
from feedline.data.sources.classes import check_label
from feedline.data.sources.index import Listed, Names, is_clutter, read_file
from feedline.data.sources.splits import NoLabels
from feedline.errors import UserError
from feedline.files import lock_for, write_atomically
from feedline.logs import log
from feedline.processes import WORKERS, exit_with_parent

VERSION = 3  # of the cached indexes
INDEX = "feedline-index.npz"  # of all the shards in its folder. pack.py writes it
SHARDS = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst")  # most, to refuse them
LONGEST_KEY, LONGEST_HEADER = 512, 1 << 16  # bytes
MOST_PADDING = tarfile.RECORDSIZE + tarfile.BLOCKSIZE  # the zeros that tar puts at the end
NO_LABEL, NO_IMAGE, SEVERAL_IMAGES = -1, -1, -2  # in place of a label, and of a start
Sample = dict[str, tuple[int, int]]  # by extension: the label or the start, and the size


@dataclass
class Shards(Listed):
    """A source of the samples in some tar files. Its names are the samples' keys.

    Its folder is data.root if a checkpoint may list the samples that it held out, and else empty.
    """

    paths: list[str]
    shard: np.ndarray  # of each sample
    places: np.ndarray  # of each sample: its image's start and length

    def name(self, index: int) -> str:
        return f"{self.paths[self.shard[index]]}:{self.names[index]}"

    def read(self, index: int) -> tuple[bytes, int]:
        if (start := self.places["start"][index]) < 0:
            raise ValueError(f"it has {'no image' if start == NO_IMAGE else 'two images'}")
        if (label := int(self.labels[index])) == NO_LABEL:
            raise ValueError("it has no .cls member that holds a class number")
        check_label(label, self.classes)
        return self.fetch(index), label

    def fetch(self, index: int) -> bytes:
        """Return a sample's image from its shard."""
        return read_file(self.paths[self.shard[index]], *self.places[index].tolist())


def from_indexes(shards: list[str], indexes: list[np.ndarray]) -> Shards:
    """Return the source of the shards that have these indexes. It empties that list, for memory."""
    shard_of = np.arange(len(shards), dtype=np.int32).repeat([len(index) for index in indexes])
    keys = np.concatenate([index["key"] for index in indexes])
    labels = np.concatenate([index["label"] for index in indexes])
    indexes[:] = [drop_fields(index, ["key", "label"]) for index in indexes]
    places = np.concatenate(indexes)
    indexes.clear()
    if not (places["start"] >= 0).any() or labels.max() < 0:
        raise NoLabels(f"{shards[0]} has no samples made of an image and a .cls member.")
    # In the order of their keys, so that how they were dealt into shards changes no batch.
    order = np.argsort(keys, kind="stable")
    names = Names(os.fsdecode(keys[number]) for number in order)
    return Shards("", names, labels[order], [], shards, shard_of[order], places[order])


@contextmanager
def open_index(folder: Path, remedy: str) -> Iterator[Any]:
    """Yield the arrays in the folder's INDEX, by name. A damaged one is refused."""
    try:
        with np.load(folder / INDEX) as index:
            yield index
    except Exception as error:  # NumPy, zipfile and zlib each have their own kinds
        raise UserError(f"{INDEX} is damaged ({error}). {remedy}") from error


def index_all(shards: list[Path], cache: Path) -> list[Path]:
    """Cache the shards' indexes, and return their files. Several processes parse the headers."""
    paths = [index_file_in_cache(shard, cache) for shard in shards]
    if missing := {shard: path for shard, path in zip(shards, paths) if not path.exists()}:
        log.info(f"Indexing the shards in {shards[0].parent}. This happens only once.")
        processes = min(machine.cores_per_rank(), 16, len(missing))
        with ProcessPoolExecutor(processes, WORKERS, exit_with_parent) as pool:
            list(pool.map(write_index, missing.keys(), missing.values()))
    return paths


def index_file_in_cache(shard: Path, cache: Path) -> Path:
    status = shard.stat()  # a shard that has changed gets a new index
    identity = repr((VERSION, str(shard.resolve()), status.st_size, status.st_mtime_ns))
    return cache / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.npy"


def write_index(shard: Path, path: Path) -> None:
    np.save(content := io.BytesIO(), scan(shard))
    with lock_for(path):  # other runs may be here too
        write_atomically(path, content.getvalue())


def scan(shard: Path) -> np.ndarray:
    """Return a shard's index: each sample's `key`, `label`, and image's `start` and `length`."""
    keys, samples = group(shard)
    # Beside a.jpg, a.seg.png is not the image. But a shard may hold only input.jpg and output.cls.
    suffixes = {suffix for sample in samples for suffix in sample}
    images = suffixes & {*EXTENSIONS} or {
        suffix for suffix in suffixes if not suffix.endswith(".cls")
    }
    labels = {".cls"} & suffixes or {suffix for suffix in suffixes if suffix.endswith(".cls")}

    def record(key: bytes, sample: Sample) -> tuple[bytes, int, int, int]:
        label = [sample[suffix][0] for suffix in sample if suffix in labels]
        places = [sample[suffix] for suffix in sample if suffix in COMMON]
        places = places or [sample[suffix] for suffix in sample if suffix in images]
        if len(places) != 1:
            places = [(SEVERAL_IMAGES if places else NO_IMAGE, 0)]
        for suffix in sample:  # cat.0.jpg and cat.0.cls were meant as a sample of their own
            inner = suffix.rpartition(".")[0]
            is_paired = inner and f"{inner}.cls" in sample and not suffix.endswith(".cls")
            if is_paired and sample[suffix] not in places:
                raise UserError(
                    f"{shard} has a dot in the key of {os.fsdecode(key)}{suffix}. WebDataset ends "
                    "a key at its first dot, so samples would be mixed up. Write the shards with "
                    "underscores in place of those dots."
                )
        return key, label[0] if len(label) == 1 else NO_LABEL, *places[0]

    longest = max(map(len, keys), default=1)
    kind = [("key", f"S{longest}"), ("label", "i8"), ("start", "i8"), ("length", "i8")]
    return np.array(list(map(record, keys, samples)), kind)


def group(shard: Path) -> tuple[list[bytes], list[Sample]]:
    """Return the shard's keys, and their members. A key ends at the name's first dot."""
    keys, samples, latest = list[bytes](), list[Sample](), dict[bytes, Sample]()
    for member, label in members(shard):
        folder, slash, name = member.name.rpartition("/")
        stem, _, extension = name.partition(".")
        key, suffix = os.fsencode(folder + slash + stem), f".{extension.lower()}"
        if len(key) > LONGEST_KEY:
            raise UserError(f"{shard} has a key of over {LONGEST_KEY} bytes: {name:.60}")
        if suffix.endswith((".cls", *EXTENSIONS)):
            if key not in latest or suffix in latest[key]:  # a key may be used again
                latest[key] = {}
                keys.append(key)
                samples.append(latest[key])
            value = label if suffix.endswith(".cls") else member.offset_data
            latest[key][suffix] = value, member.size
    return keys, samples


class Headers(io.BufferedReader):
    """A file of which only headers are read. A damaged one may claim to be gigabytes long."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= LONGEST_HEADER:
            raise tarfile.ReadError(f"it has a header of {size} bytes")
        return super().read(size)


def members(shard: Path) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Yield each file in the shard, with the class number that it holds, if it is a .cls file."""
    if not shard.is_file():
        raise UserError(f"{shard} is not a file.")
    try:
        with Headers(io.FileIO(shard)) as file, tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                if member.size < 0 or member.issparse() or tar.offset <= member.offset:
                    raise tarfile.ReadError(f"{member.name:.60} is sparse, or has no size")
                if member.islnk() or member.issym():
                    raise UserError(
                        f"{shard} holds a link, {member.name}, in place of a file. "
                        "Make it with tar --dereference --hard-dereference."
                    )
                parts = member.name.removeprefix("./").split("/")
                if member.isfile() and not any(map(is_clutter, parts)):
                    yield member, label_in(file, member)
            # tarfile stops without a word at a damaged header, and at any block of zeros.
            rest = os.pread(file.fileno(), MOST_PADDING + 1, tar.offset)
            if any(rest) or not tarfile.BLOCKSIZE <= len(rest) <= MOST_PADDING:
                raise tarfile.ReadError(
                    f"it does not end properly at byte {tar.offset:,}. Its end may have been "
                    "zeroed, or two tar files joined"
                )
    except (tarfile.TarError, ValueError, OverflowError, RecursionError, IndexError) as error:
        raise UserError(
            f"{shard} is cut short, damaged, or not an uncompressed tar file ({error}). "
            "Copy it again, or decompress it."
        ) from error


def label_in(file: Headers, member: tarfile.TarInfo) -> int:
    """Return the class number in a .cls member, or else NO_LABEL."""
    if not member.name.lower().endswith(".cls"):
        return NO_LABEL
    text = os.pread(file.fileno(), min(member.size, 18), member.offset_data).strip()  # fits int64
    return int(text) if text.isdigit() else NO_LABEL
