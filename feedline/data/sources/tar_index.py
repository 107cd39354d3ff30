"""Finds where each sample lies inside a tar file, and reads it from there.

The index is made once, by reading the file's headers, and then cached.
"""

import hashlib
import io
import json
import os
import tarfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import repack_fields

from feedline import machine
from feedline.data.images.formats import COMMON, EXTENSIONS
from feedline.data.sources.classes import check_label
from feedline.data.sources.index import Listed, Names, is_clutter, read_file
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
NEAR = 1 << 16  # bytes between a sample's members, up to which one read takes them all
IMAGE = ".image"  # in an index with fields, a column that begins with a dot places a member
# The member boxes.npy is the field boxes, and likewise for the others that follow an image.
SPECIAL = "boxes", "labels", "keypoints", "area", "iscrowd", "mask"
PARSERS: dict[str, Callable[[bytes], Any]] = {  # by extension. Any other member stays bytes
    **dict.fromkeys(["txt", "text"], lambda data: data.decode().removeprefix("\ufeff")),
    "json": json.loads,
    "npy": lambda data: np.load(io.BytesIO(data), allow_pickle=False),
    "cls": int,
}
Sample = dict[str, tuple[int, int]]  # by extension: the label or the start, and the size


@dataclass
class Shards(Listed):
    """A source of the samples in some tar files. Its names are the samples' keys.

    Its folder is data.root if a checkpoint may list the samples that it held out, and else empty.
    """

    paths: list[str]
    shard: np.ndarray  # of each sample
    places: np.ndarray  # of each sample: the start and length of what one read takes
    fields: Sequence[str] = ()  # the extensions of the further members to read
    members: np.ndarray | None = None  # [N, 1 + fields, 2]: the image's place, and theirs
    list_fields: Sequence[str] = ()

    def name(self, index: int) -> str:
        return f"{self.paths[self.shard[index]]}:{self.names[index]}"

    def read(self, index: int) -> tuple[bytes, int] | dict[str, Any]:
        if (start := self.places["start"][index]) < 0:
            raise ValueError(f"it has {'no image' if start == NO_IMAGE else 'two images'}")
        image, *further = self.contents(index)
        sample: dict[str, Any] = {"image": image}
        if self.labels is not None:
            if (label := int(self.labels[index])) == NO_LABEL:
                raise ValueError("it has no .cls member that holds a class number")
            check_label(label, self.classes)
            if not further:
                return image, label
            sample["target"] = label
        for name, data in zip(self.fields, further):
            stem, _, extension = name.rpartition(".")
            sample[stem if stem in SPECIAL else name] = PARSERS.get(extension, bytes)(data)
        return sample

    def contents(self, index: int) -> list[bytes]:
        """Return the bytes of a sample's image, and of each of its fields."""
        data = self.fetch(index)
        if self.members is None:
            return [data]
        first, found = int(self.places["start"][index]), []
        for name, (start, length) in zip(["image", *self.fields], self.members[index].tolist()):
            if start < 0:
                raise ValueError(f"it has no .{name} member")
            if first <= start <= first + len(data) - length:
                found.append(data[start - first : start - first + length])
            else:  # it lies far from its image
                found.append(read_file(self.paths[self.shard[index]], start, length))
        return found

    def fetch(self, index: int) -> bytes:
        """Return the bytes that `places` gives for a sample."""
        return read_file(self.paths[self.shard[index]], *self.places[index].tolist())


def fields_in(index: np.ndarray) -> list[str]:
    """Return the fields that an index was made for."""
    return [name[1:] for name in index.dtype.names or () if name[0] == "." and name != IMAGE]


def from_indexes(shards: list[str], indexes: list[np.ndarray]) -> Shards:
    """Return the source of the shards that have these indexes. It empties that list, for memory."""
    shard_of = np.arange(len(shards), dtype=np.int32).repeat([len(index) for index in indexes])
    keys = np.concatenate([index["key"] for index in indexes])
    # In the order of their keys, so that how they were dealt into shards changes no batch.
    order = np.argsort(keys, kind="stable")

    def column(name: str | list[str]) -> np.ndarray:
        return np.concatenate([repack_fields(index[name]) for index in indexes])[order]

    kind: Any = indexes[0].dtype
    of_places = [name for name in ("start", "length", "checksum") if name in kind.names]
    labels, places, members = column("label"), column(of_places), None
    if fields := fields_in(indexes[0]):
        members = np.stack([column(IMAGE), *(column(f".{name}") for name in fields)], axis=1)
    indexes.clear()
    if not (places["start"] >= 0).any():
        raise UserError(f"{shards[0]} has no samples that are made of one image and its fields.")
    names = Names(os.fsdecode(keys[number]) for number in order)
    known = labels if labels.max() >= 0 else None
    return Shards("", names, known, [], shards, shard_of[order], places, fields, members)


@contextmanager
def open_index(folder: Path, remedy: str) -> Iterator[Any]:
    """Yield the arrays in the folder's INDEX, by name. A damaged one is refused."""
    try:
        with np.load(folder / INDEX) as index:
            yield index
    except Exception as error:  # NumPy, zipfile and zlib each have their own kinds
        raise UserError(f"{INDEX} is damaged ({error}). {remedy}") from error


def index_all(shards: list[Path], cache: Path, fields: Sequence[str]) -> list[Path]:
    """Cache the shards' indexes, and return their files. Several processes parse the headers."""
    paths = [index_file_in_cache(shard, cache, fields) for shard in shards]
    if missing := {shard: path for shard, path in zip(shards, paths) if not path.exists()}:
        log.info(f"Indexing the shards in {shards[0].parent}. This happens only once.")
        processes = min(machine.cores_per_rank(), 16, len(missing))
        with ProcessPoolExecutor(processes, WORKERS, exit_with_parent) as pool:
            list(pool.map(partial(write_index, fields), missing.keys(), missing.values()))
    return paths


def index_file_in_cache(shard: Path, cache: Path, fields: Sequence[str]) -> Path:
    status = shard.stat()  # a shard that has changed gets a new index
    identity = repr((VERSION, str(shard.resolve()), status.st_size, status.st_mtime_ns, *fields))
    return cache / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.npy"


def write_index(fields: Sequence[str], shard: Path, path: Path) -> None:
    np.save(content := io.BytesIO(), scan(shard, fields))
    with lock_for(path):  # other runs may be here too
        write_atomically(path, content.getvalue())


def scan(shard: Path, fields: Sequence[str] = ()) -> np.ndarray:
    """Return a shard's index: each sample's `key`, `label`, and the `start` and `length` to read.

    Those are its image's. With `fields` they take in those members too, if they lie near it.
    """
    wanted = [f".{name}" for name in fields]
    keys, samples, further = group(shard, wanted)
    # Beside a.jpg, a.seg.png is not the image. But a shard may hold only input.jpg and output.cls.
    suffixes = {suffix for sample in samples for suffix in sample}
    images = suffixes & {*EXTENSIONS} or {
        suffix for suffix in suffixes if not suffix.endswith(".cls")
    }
    labels = {".cls"} & suffixes or {suffix for suffix in suffixes if suffix.endswith(".cls")}

    def record(key: bytes, sample: Sample, own: Sample) -> tuple[Any, ...]:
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
        spans = places + [own.get(suffix, (NO_IMAGE, 0)) for suffix in wanted] if wanted else []
        return key, label[0] if len(label) == 1 else NO_LABEL, *one_read(spans or places), *spans

    longest = max(map(len, keys), default=1)
    kind = [("key", f"S{longest}"), ("label", "i8"), ("start", "i8"), ("length", "i8")]
    columns = [(name, "i8", 2) for name in [IMAGE, *wanted] if wanted]
    return np.array(list(map(record, keys, samples, further)), kind + columns)


def one_read(members: list[tuple[int, int]]) -> tuple[int, int]:
    """Return the start and length that cover these members; or the first's, if they lie apart."""
    present = [member for member in members if member[0] >= 0] or members
    first, end = min(present)[0], sum(max(present))
    are_near = members[0][0] >= 0 and end - first <= NEAR + sum(length for _, length in members)
    return (first, end - first) if are_near else members[0]


def group(shard: Path, wanted: list[str]) -> tuple[list[bytes], list[Sample], list[Sample]]:
    """Return the shard's keys, their images and labels, and their `wanted` members.

    A key ends at the name's first dot.
    """
    keys, samples, latest = list[bytes](), list[Sample](), dict[bytes, Sample]()
    further: dict[tuple[bytes, str], list[tuple[int, int]]] = {}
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
        if suffix in wanted:
            further.setdefault((key, suffix), []).append((member.offset_data, member.size))
    # If a key is used again and one of its samples lacks a member, it is not plain which.
    uses = Counter(keys)
    whole = {each: iter(places) for each, places in further.items() if len(places) == uses[each[0]]}
    own = [{s: next(whole[key, s]) for s in wanted if (key, s) in whole} for key in keys]
    return keys, samples, own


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
