"""Shards behind a URL, read a sample at a time by range requests, with no copy beforehand.

That takes an index beside the shards, which pack.py writes. It has a checksum for each sample, so
no changed or short object is ever accepted. The same checksum shows whether the local copy of a
shard, a sparse file that fills as samples arrive, has a sample yet. So that copy needs no lock.
"""

import io
import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.recfunctions import append_fields

from feedline import machine
from feedline.censor import without_credentials
from feedline.data.sources import MOST, Storage, remote, tar_index
from feedline.data.sources.index import few, files_in, read_file
from feedline.data.sources.tar_index import Shards
from feedline.errors import UserError
from feedline.files import create_once, write_atomically, writing
from feedline.logs import log
from feedline.processes import WORKERS, exit_with_parent

INDEX = "feedline-index.npz"
MARGIN = 2560  # bytes on each side of an image that its checksum covers too: its label is there
WRITING = os.O_WRONLY | os.O_CREAT
TO_INDEX = f"Run `python pack.py data=shards data.root=FOLDER` on the shards, and upload {INDEX}."
TO_MEND = f"Upload the right shards again, unless the change is meant. If it is: {TO_INDEX}"


def span(start: int, length: int, shard_size: int) -> tuple[int, int]:
    """Return the start and the end of the bytes that an image's checksum covers."""
    return max(start - MARGIN, 0), min(start + length + MARGIN, shard_size)


def write_index(root: Path) -> None:
    """Write the index that lets the shards in `root` be read by range."""
    names = files_in(root, tar_index.SHARDS)
    with ProcessPoolExecutor(min(machine.cores(), 16), WORKERS, exit_with_parent) as pool:
        tables = list(pool.map(with_checksums, [root / name for name in names]))
    sizes, counts = [(root / name).stat().st_size for name in names], list(map(len, tables))
    arrays: dict[str, Any] = {"names": names, "sizes": sizes, "counts": counts}
    np.savez_compressed(content := io.BytesIO(), samples=np.concatenate(tables), **arrays)
    write_atomically(root / INDEX, content.getvalue())


def with_checksums(shard: Path) -> np.ndarray:
    """Return a shard's index, with a checksum for each sample."""
    table, size = tar_index.scan(shard), shard.stat().st_size
    spans = (span(start, length, size) for start, length in table[["start", "length"]].tolist())
    sums = [zlib.crc32(read_file(str(shard), first, end - first)) for first, end in spans]
    return append_fields(table, "checksum", np.array(sums, np.uint32), usemask=False)


def open_url(url: str, cache: Path, budget_gb: float | None) -> "ByRange | Path":
    """Return a `ByRange` for the URL; or, if its shards must be copied whole, their folder."""
    system, objects = remote.list_objects(url, (*tar_index.SHARDS, INDEX))
    if not (index := objects.pop(INDEX, None)):
        log.info(f"These shards have no index, so they are copied before training. {TO_INDEX}")
        return remote.local(url, (*tar_index.SHARDS, "classes.txt"), cache)
    if len(remote.request_or_stop(system.cat_file, index["name"], start=1, end=2)) == 1:
        return ByRange(url, objects, cache, budget_gb)
    log.info("This server ignores ranges, so the shards are copied before the first step.")
    copy = remote.local(url, (*tar_index.SHARDS, "classes.txt", INDEX), cache)
    with writing(cache):  # Each state of the URL has its own `copy`, and is checked once.
        create_once(cache / "checked" / copy.name, partial(check_copy, copy, objects))
    return copy


def read_index(folder: Path, objects: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return each shard's table of samples, and refuse `objects` other than those indexed."""
    try:
        with np.load(folder / INDEX) as index:
            names, sizes = index["names"].tolist(), index["sizes"].tolist()
            tables = np.split(index["samples"], index["counts"].cumsum()[:-1])
    except Exception as error:  # NumPy, zipfile and zlib each have their own kinds
        raise UserError(f"{INDEX} is damaged ({error}). {TO_INDEX}") from error
    listed = {(name, info["size"]) for name, info in objects.items()}
    if changed := sorted({name for name, _ in listed ^ set(zip(names, sizes))}):
        raise UserError(
            f"These shards have been added, removed or changed since {INDEX} was written: "
            f"{few(changed)}. {TO_MEND}"
        )
    return dict(zip(names, tables))


def check_copy(folder: Path, objects: dict[str, Any], record: Path) -> None:
    """Refuse copied shards whose checksums differ from the index, or else record that they pass."""
    for name, table in read_index(folder, objects).items():
        if not np.array_equal(with_checksums(folder / name)["checksum"], table["checksum"]):
            raise UserError(f"{name} has changed since {INDEX} was written. {TO_MEND}")
    (record / "passed").touch()


@cache
def file_system(url: str, _process: int) -> Any:
    """Return this process's own file system for the URL: connections do not survive a fork."""
    return remote.file_system(url)[0]


class ByRange:
    """The shards behind one URL: their index, and their sparse local copies."""

    def __init__(
        self, url: str, objects: dict[str, Any], cache: Path, budget_gb: float | None
    ) -> None:
        self.url, self.objects = url, objects
        self.folder = remote.local(url, (INDEX, "classes.txt"), cache)
        self.tables = read_index(self.folder, objects)  # until `source` takes each
        self.copies = cache / "ranges" / remote.digest(without_credentials(url))
        with writing(self.copies):
            self.kept = self.make_room(sum(info["size"] for info in objects.values()), budget_gb)

    def make_room(self, total: int, budget_gb: float | None) -> float:
        """Trim the local copies to the budget, and return the share of each shard to keep.

        An epoch reads all parts alike, so any will do.
        """
        self.copies.mkdir(parents=True, exist_ok=True)
        held = sum(512 * path.stat().st_blocks for path in self.copies.iterdir())
        usual = (shutil.disk_usage(self.copies).free + held) / 2
        share = min(1, (usual if budget_gb is None else 1e9 * budget_gb) / max(total, 1))
        sizes = {remote.digest(name): info["size"] for name, info in self.objects.items()}
        for path in self.copies.iterdir():
            os.truncate(path, min(path.stat().st_size, int(share * sizes.get(path.name, 0))))
        log.info(
            f"Reading {total / 1e9:.2f} GB of shards by range. {share:.0%} of what arrives is kept "
            f"in {self.copies}, and data.cache_gb sets that."
        )
        return share

    def source(self, names: list[str]) -> "RemoteShards":
        shards = tar_index.from_indexes(names, list(map(self.tables.pop, names)))
        return RemoteShards(**vars(shards), store=self)

    def range_of(self, name: str, start: int, length: int, checksum: int) -> "Range":
        """Return the range to request for the image at `start` in a shard."""
        about = self.objects[name]
        first, end = span(start, length, about["size"])
        copy = f"{self.copies}/{remote.digest(name)}" if end <= self.kept * about["size"] else None
        return Range(about["name"], first, end, checksum, copy)


class Range(NamedTuple):
    """The bytes around one image."""

    path: str
    first: int
    end: int
    checksum: int
    copy: str | None  # the local file, if this part of it is within the budget

    def is_right(self, data: Any) -> bool:
        return isinstance(data, bytes) and zlib.crc32(data) == self.checksum

    def from_disk(self) -> bytes | None:
        """Return the bytes from the local copy, or None if it does not have them yet."""
        with suppress(OSError):
            data = self.copy and read_file(self.copy, self.first, self.end - self.first)
            return data if data and self.is_right(data) else None
        return None

    def keep(self, data: bytes) -> bytes:
        """Write the bytes to the local copy, if any, and return them. A full disk costs speed."""
        if self.copy:
            with suppress(OSError), open(os.open(self.copy, WRITING, 0o666), "wb", 0) as file:
                os.pwrite(file.fileno(), data, self.first)
        return data


@dataclass(kw_only=True)
class RemoteShards(Shards):
    """A source that reads from the local copy, or else by range. Its places have checksums too."""

    store: ByRange
    arrived: dict[Range, bytes | None] = field(default_factory=dict)  # and not yet asked for

    def fetch(self, index: int) -> bytes:
        shard, (start, length, checksum) = self.paths[self.shard[index]], self.places[index].item()
        wanted = self.store.range_of(shard, start, length, checksum)
        if not (data := self.arrived.pop(wanted, None) or wanted.from_disk()):
            data = remote.request_or_stop(
                self.request, wanted.path, start=wanted.first, end=wanted.end
            )
            if not wanted.is_right(data):
                raise UserError(f"{shard} has changed since {INDEX} was written. {TO_MEND}")
            wanted.keep(data)
        return data[start - wanted.first : start - wanted.first + length]

    def request(self, path: str, start: int, end: int) -> bytes:
        data = file_system(self.store.url, os.getpid()).cat_file(path, start=start, end=end)
        if len(data) != end - start:
            raise OSError(f"{len(data):,} bytes came in place of {end - start:,}")
        return data

    def in_flight(self, work: Callable[[int], Any], indices: Iterable[int], most: int) -> Any:
        """Yield `work(index)` for each index, after requesting `most` samples at a time.

        One call makes many requests, for a third of the CPU time that threads would take.
        """
        indices, system = iter(indices), file_system(self.store.url, os.getpid())
        while some := list(islice(indices, max(1, min(most, MOST)))):
            places = zip(self.shard[some].tolist(), self.places[some].tolist())
            ranges = [self.store.range_of(self.paths[k], *at) for k, at in places if at[0] >= 0]
            found = {each: each.from_disk() for each in ranges}
            if missing := [each for each in found if not found[each]]:
                paths, firsts, ends, *_ = map(list, zip(*missing))
                replies = zip(missing, system.cat_ranges(paths, firsts, ends, batch_size=MOST))
                found |= {each: each.keep(data) for each, data in replies if each.is_right(data)}
            Storage.slow = bool(missing)
            self.arrived.update(found)  # `fetch` tries again for any that failed
            results = list(map(work, some))
            for each in found:
                self.arrived.pop(each, None)
            yield from results
