"""Shards behind a URL, read a sample at a time by range requests, with no copy beforehand.

That takes an index beside the shards, which pack.py writes. It has a checksum for each sample, so
no changed or short object is ever accepted. The same checksum shows whether the local copy of a
shard, a sparse file that fills as samples arrive, has a sample yet. So that copy needs no lock.
Its length is its part of the budget: nothing is written past its end, and any run may shorten it.
"""

import io
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Sequence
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
from feedline.data.sources import MOST, Storage, remote, tar_index
from feedline.data.sources.index import few, files_in, read_file
from feedline.data.sources.tar_index import INDEX, Shards
from feedline.errors import UserError
from feedline.files import create_once, lock_for, write_atomically, writing
from feedline.logs import log
from feedline.processes import WORKERS, exit_with_parent

MARGIN = 2560  # bytes on each side of an image that its checksum covers too: its label is there
TO_INDEX = f"Run `python pack.py data=shards data.root=FOLDER` on the shards, and upload {INDEX}."
TO_MEND = f"Upload the right shards again, unless the change is meant. If it is: {TO_INDEX}"


def span(start: int, length: int, shard_size: int) -> tuple[int, int]:
    """Return the start and the end of the bytes that an image's checksum covers."""
    return max(start - MARGIN, 0), min(start + length + MARGIN, shard_size)


def write_index(root: Path, fields: Sequence[str] = ()) -> None:
    """Write the index that lets the shards in `root` be read by range, with these fields."""
    names = files_in(root, tar_index.SHARDS)
    with ProcessPoolExecutor(min(machine.cores(), 16), WORKERS, exit_with_parent) as pool:
        tables = list(pool.map(partial(with_checksums, fields), [root / name for name in names]))
    sizes, counts = [(root / name).stat().st_size for name in names], list(map(len, tables))
    arrays: dict[str, Any] = {"names": names, "sizes": sizes, "counts": counts}
    np.savez_compressed(content := io.BytesIO(), samples=np.concatenate(tables), **arrays)
    write_atomically(root / INDEX, content.getvalue())


def with_checksums(fields: Sequence[str], shard: Path) -> np.ndarray:
    """Return a shard's index, with a checksum for each sample."""
    table, size = tar_index.scan(shard, fields), shard.stat().st_size
    for name in fields:
        starts = table[f".{name}"][:, 0]
        is_apart = (starts < table["start"]) | (starts > table["start"] + table["length"])
        if (is_apart & (starts >= 0) & (table["start"] >= 0)).any():
            raise UserError(
                f"{shard} has a .{name} far from its image. Make it with tar --sort=name."
            )
    spans = (span(start, length, size) for start, length in table[["start", "length"]].tolist())
    sums = [zlib.crc32(read_file(str(shard), first, end - first)) for first, end in spans]
    return append_fields(table, "checksum", np.array(sums, np.uint32), usemask=False)


def open_url(url: str, cache: Path, budget_gb: float | None) -> "ByRange | Path":
    """Return a `ByRange` for the URL; or, if its shards must be copied whole, their folder."""
    system, objects = remote.list_objects(url, (*tar_index.SHARDS, INDEX))
    if not objects.pop(INDEX, None):
        log.info(f"These shards have no index, so they are copied before training. {TO_INDEX}")
        return remote.local(url, (*tar_index.SHARDS, "classes.txt"), cache)
    largest = max(objects.values(), key=lambda info: info["size"], default=None)
    if not largest or remote.serves_ranges(system, largest):
        return ByRange(url, objects, cache, budget_gb)
    log.info("These shards cannot be read by range, so they are copied before the first step.")
    copy = remote.local(url, (*tar_index.SHARDS, "classes.txt", INDEX), cache)
    with writing(cache):  # Each state of the URL has its own `copy`, and is checked once.
        create_once(cache / "checked" / copy.name, partial(check_copy, copy, objects))
    return copy


def read_index(folder: Path, objects: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return each shard's table of samples, and refuse `objects` other than those indexed."""
    with tar_index.open_index(folder, TO_INDEX) as index:
        names, sizes = index["names"].tolist(), index["sizes"].tolist()
        tables = np.split(index["samples"], index["counts"].cumsum()[:-1])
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
        if not np.array_equal(
            with_checksums(tar_index.fields_in(table), folder / name)["checksum"], table["checksum"]
        ):
            raise UserError(f"{name} has changed since {INDEX} was written. {TO_MEND}")
    (record / "passed").touch()


@cache
def file_system(url: str, _process: int) -> Any:
    """Return this process's own fsspec file system for the URL: no connection survives a fork."""
    return remote.file_system(url)[0]


def truncate_to_budget(sizes: dict[Path, int], budget: float) -> float:
    """Create or cut each file to one share of its size, so that all fit. Return that share."""
    share = min(1, budget / max(sum(sizes.values()), 1))
    for path, size in sizes.items():
        path.touch()
        os.truncate(path, int(share * size))
    return share


class ByRange:
    """The shards behind one URL: their index, and their sparse local copies."""

    def __init__(
        self, url: str, objects: dict[str, Any], cache: Path, budget_gb: float | None
    ) -> None:
        self.url, self.objects = url, objects
        self.folder = remote.local(url, (INDEX, "classes.txt"), cache)
        self.tables = read_index(self.folder, objects)  # until `source` takes each
        self.copies = cache / "ranges" / remote.digest(url)
        with writing(self.copies), lock_for(self.copies.parent):
            self.make_room(budget_gb)

    def make_room(self, budget_gb: float | None) -> None:
        """Give this URL's copies their lengths, and cut other URLs' to the rest of the budget.

        An epoch reads all parts of a shard alike, so its start is as good to keep as any.
        """
        self.copies.mkdir(parents=True, exist_ok=True)
        found = {path: path.stat() for path in self.copies.parent.glob("*/*")}
        held = sum(512 * status.st_blocks for status in found.values())
        usual = (shutil.disk_usage(self.copies).free + held) / 2
        budget = usual if budget_gb is None else 1e9 * budget_gb
        ours = {self.copies / remote.digest(name): at["size"] for name, at in self.objects.items()}
        others = {path: status.st_size for path, status in found.items() if path not in ours}
        total = sum(ours.values())
        truncate_to_budget(others, max(budget - total, 0))
        share = truncate_to_budget(ours, budget)
        log.info(
            f"Reading {total / 1e9:.2f} GB of shards by range. {share:.0%} of what arrives is kept "
            f"in {self.copies}, and data.cache_gb sets that."
        )

    def source(self, names: list[str]) -> "RemoteShards":
        shards = tar_index.from_indexes(names, list(map(self.tables.pop, names)))
        return RemoteShards(**vars(shards), store=self)

    def range_of(self, name: str, start: int, length: int, checksum: int) -> "Range":
        """Return the range to request for the image at `start` in a shard."""
        about = self.objects[name]
        first, end = span(start, length, about["size"])
        return Range(about["name"], first, end, checksum, f"{self.copies}/{remote.digest(name)}")


class Range(NamedTuple):
    """The bytes around one image."""

    path: str
    first: int
    end: int
    checksum: int
    copy: str  # the local file, which may end before these bytes

    def crc_matches(self, data: Any) -> bool:
        return isinstance(data, bytes) and zlib.crc32(data) == self.checksum

    def from_disk(self) -> bytes | None:
        """Return the bytes from the local copy, or None if it does not have them yet."""
        with suppress(OSError):
            data = read_file(self.copy, self.first, self.end - self.first)
            return data if self.crc_matches(data) else None
        return None

    def keep(self, data: bytes) -> bytes:
        """Write the bytes to the local copy if they fit, and return them. A failure costs speed."""
        with suppress(OSError):
            if self.end <= os.path.getsize(self.copy):
                with open(self.copy, "r+b", buffering=0) as file:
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
            data = remote.request_or_stop(wanted.path, partial(self.request, *wanted[:3]))
            if not wanted.crc_matches(data):
                raise UserError(f"{shard} has changed since {INDEX} was written. {TO_MEND}")
            wanted.keep(data)
        return data[start - wanted.first : start - wanted.first + length]

    def request(self, path: str, start: int, end: int) -> bytes:
        """Return those bytes of an object, from one request."""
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
                found |= {each: each.keep(data) for each, data in replies if each.crc_matches(data)}
            Storage.slow = bool(missing)
            self.arrived.update(found)  # `fetch` tries again for any that failed
            results = list(map(work, some))
            for each in found:
                self.arrived.pop(each, None)
            yield from results
