"""Lists the files under a folder, and keeps a million of their names in little memory.

A Python list of strings takes several times the memory of the text, and a forked worker copies each
page of it as it touches the reference counts. Packed into arrays, it is small and shared.
"""

import os
import stat
import sys
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any, Self
from unicodedata import normalize

import numpy as np
import torch

from feedline.data.batch import Target
from feedline.data.sources import Source, in_flight
from feedline.data.sources.tags import Tags
from feedline.errors import UserError
from feedline.logs import log

AS_FILES_ARE = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()  # as in os.fsencode
COUNTING = threading.Lock()  # guards `Listing.left_out`


class Names:
    """A list of strings, packed end to end in one buffer."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.text = bytearray()
        self.starts = array("q", [0])
        self.extend(names)

    def extend(self, names: Iterable[str]) -> None:
        names = iter(names)
        while some := list(islice(names, 10_000)):
            text = "".join(some)
            lengths = map(len, some) if text.isascii() else map(len, map(os.fsencode, some))
            self.starts.extend(accumulate(lengths, initial=self.starts.pop()))
            self.text += os.fsencode(text)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(bytes(self.text[self.starts[index] : self.starts[index + 1]]))

    def __iter__(self) -> Iterator[str]:
        text = bytes(self.text)
        return (text[start:end].decode(*AS_FILES_ARE) for start, end in pairwise(self.starts))

    def as_bytes(self, spell: Callable[[str], str]) -> Iterator[bytes]:
        """Yield each name encoded, after `spell`, which may only change those beyond ASCII."""
        if not (text := bytes(self.text)).isascii():
            return (spell(name).encode(*AS_FILES_ARE) for name in self)
        return map(text.__getitem__, map(slice, self.starts, islice(self.starts, 1, None)))

    def take(self, indices: np.ndarray) -> "Names":
        starts, text = np.frombuffer(self.starts, np.int64), np.frombuffer(self.text, np.uint8)
        lengths, taken = np.diff(starts), Names()
        for part in np.array_split(indices, len(indices) // 5000 + 1):  # so that little is held
            moves = starts[part + 1] - lengths[part].cumsum()
            taken.text += text[np.arange(lengths[part].sum()) + moves.repeat(lengths[part])].data
        taken.starts.frombytes(lengths[indices].cumsum().tobytes())
        return taken


@dataclass
class Listed(Source):
    """The base of sources that list a name for each sample.

    A subclass adds `read`. Any array that it adds must have a row for each sample, for `subset`.
    """

    folder: str = field()  # with no default, unlike that of `Source`
    names: Names = field()  # relative to the folder
    labels: Any = field()  # [N] class numbers, or [N, K]; None if the samples have no target
    classes: list[str] = field()
    inferred: dict[str, Any] = field(default_factory=dict, kw_only=True)  # keys that the data chose

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        name = self.names[index]
        return name if name.startswith("/") else f"{self.folder}/{name}"

    def target(self, index: int) -> Target:
        """Return a sample's class number, or its float32 [K]."""
        label = self.labels[index]
        return int(label) if self.labels.ndim == 1 else torch.tensor(label).float()

    def subset(self, chosen: np.ndarray) -> Self:
        arrays = {k: v[chosen] for k, v in vars(self).items() if isinstance(v, np.ndarray | Tags)}
        return replace(self, names=self.names.take(np.flatnonzero(chosen)), **arrays)


class Files(Listed):
    """A source of image files, each with a class or with a row of numbers."""

    def read(self, index: int) -> tuple[bytes, Target]:
        return read_file(self.name(index)), self.target(index)


def read_file(path: str, start: int = 0, length: int | None = None) -> bytes:
    """Return a file's bytes, or `length` of them from `start`.

    It makes half the system calls of open().read(), and each of those hands over the GIL.
    """
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a FIFO would wait for ever
    try:
        if length is None:
            if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                raise ValueError("it is a pipe, a device or a folder, not a file")
            length = status.st_size
        return os.pread(descriptor, length, start)
    finally:
        os.close(descriptor)


def is_clutter(name: str) -> bool:
    """Return whether it is a name that editors, archivers or file servers leave beside the data."""
    return name[:1] == "." or name in {"__MACOSX", "__pycache__", "@eaDir", "lost+found"}


def subfolders(folder: Path) -> list[str]:
    """Return the sorted names of the folders in a folder, without clutter."""
    with os.scandir(folder) as entries:
        return sorted(e.name for e in entries if e.is_dir() and not is_clutter(e.name))


def composed(name: str) -> str:
    """Return a name in Unicode's NFC form, since macOS stores an accented letter as two."""
    return name if name.isascii() else normalize("NFC", name)


def few(names: Sequence[str], most: int = 5) -> str:
    """Return the start of a list that may be long, as text for a message."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


@dataclass
class Listing:
    """Finds the files of some kinds, in an order that is the same on every file system."""

    extensions: tuple[str, ...]
    spell: Callable[[str], str] = composed  # the form of a name that decides its place
    left_out: Counter[str] = field(default_factory=Counter)  # the other files, by extension

    def scan(self, folder: Path) -> tuple[list[str], list[str]]:
        """Return the names of the wanted files directly in a folder, and of its subfolders."""
        files, folders, others = [], [], Counter[str]()
        with os.scandir(folder) as entries:
            for entry in entries:
                # Following a link costs a system call, so one with a sample's name is trusted.
                wanted = (name := entry.name).lower().endswith(self.extensions)
                if wanted and name[0] != "." and not entry.is_dir(follow_symlinks=False):
                    files.append(name)
                elif is_clutter(name):
                    continue
                elif entry.is_dir():
                    folders.append(name)
                else:
                    others[os.path.splitext(name)[1].lower() or "no extension"] += 1
        with COUNTING:
            self.left_out.update(others)
        return self.sort_names(files), self.sort_names(folders)

    def walk(self, folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
        """Yield the files' names, at any depth. `above` has the folders that the walk is inside."""
        if (real := folder.resolve()) in above:  # a link back to a folder that we are inside
            return
        if above and real in above[0].parents:
            raise UserError(f"{folder} is a link to {real}, which holds other data too. Remove it.")
        files, folders = self.scan(folder)
        yield from map(prefix.__add__, files)
        for names in self.walk_each(folder, folders, prefix, (*above, real)):
            yield from names

    def walk_each(
        self, folder: Path, names: Iterable[str], prefix: str = "", above: tuple[Path, ...] = ()
    ) -> Iterator[list[str]]:
        """Yield the files of each named subfolder. On slow storage, many are listed at once."""
        return in_flight(lambda n: list(self.walk(folder / n, f"{prefix}{n}/", above)), names, 64)

    def sort_names(self, names: list[str]) -> list[str]:
        plain = all(map(str.isascii, names))
        names.sort()
        return names if plain else sorted(names, key=self.spell)

    def others(self) -> str:
        """Return the counts of the files that were left out, as text for a message."""
        return few([f"{count:,} {kind}" for kind, count in self.left_out.most_common()], 8)

    def report(self, folder: Path) -> None:
        """Log the files that were left out, and start their count afresh."""
        if self.left_out:
            log.info(f"Left out of {folder}, as they are of another kind: {self.others()}.")
        self.left_out.clear()


def files_in(root: Path, extensions: tuple[str, ...]) -> list[str]:
    """Return the names of the files under `root` with these extensions. There must be some."""
    require_folder(root)
    if not (names := list(Listing(extensions, spell=str).walk(root))):
        raise no_files_error(root, extensions)
    return names


def require_folder(root: Path) -> None:
    if not root.is_dir():
        raise UserError(f"data.root={root} is not a folder.")


def no_files_error(folder: Path, extensions: tuple[str, ...]) -> UserError:
    """Return the error for a folder that lacks the wanted files. It names the kinds that it has."""
    list((finder := Listing(extensions)).walk(folder))
    kinds = "image" if ".jpg" in extensions else " or ".join(extensions[:2])
    if not finder.left_out:
        return UserError(f"{folder} has no {kinds} files. Add some, or remove it.")
    return UserError(
        f"{folder} has no {kinds} files, but it has: {finder.others()}. Unpack or convert them, or "
        "choose their source: data=folder, shards, parquet, tensors, or torch for any Dataset."
    )
