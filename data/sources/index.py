"""Lists of a million files that cost little memory.

A Python list of strings takes several times the memory of the text, and a forked worker copies
each page of it as it touches the reference counts. Packed into arrays, it is small and shared.
"""

import os
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np


class Names:
    """Strings, packed end to end."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.text = bytearray()
        self.starts = array("q", [0])
        self.extend(names)

    def extend(self, names: Iterable[str]) -> None:
        for name in names:
            self.text += os.fsencode(name)
            self.starts.append(len(self.text))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(bytes(self.text[self.starts[index] : self.starts[index + 1]]))


@dataclass
class Files:
    """A source of image files, each with a class."""

    folder: str
    names: Names  # relative to the folder
    labels: np.ndarray
    classes: list[str]

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return f"{self.folder}/{self.names[index]}"

    def read(self, index: int) -> tuple[bytes, int]:
        return read_file(self.name(index)), int(self.labels[index])

    def subset(self, chosen: np.ndarray) -> "Files":
        names = Names(self.names[index] for index in np.flatnonzero(chosen).tolist())
        return Files(self.folder, names, self.labels[chosen], self.classes)


def read_file(path: str, start: int = 0, length: int | None = None) -> bytes:
    """Like open().read(), with half the system calls. Each of them hands over the GIL."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(
            descriptor, os.fstat(descriptor).st_size if length is None else length, start
        )
    finally:
        os.close(descriptor)


def is_clutter(name: str) -> bool:
    """What editors, archivers and file servers leave beside the data."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "lost+found")


def subfolders(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(e.name for e in entries if e.is_dir() and not is_clutter(e.name))


def walk(
    folder: Path, extensions: tuple[str, ...], prefix: str = "", above: tuple[Path, ...] = ()
) -> Iterator[str]:
    """The files at any depth in `folder`, in an order that is the same on every file system."""
    if (real := folder.resolve()) in above:  # a link back to a folder that we are inside
        return
    files, folders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_clutter(entry.name):
                continue
            # Following a link costs a system call, so one with a sample's name is taken on trust.
            wanted = entry.name.lower().endswith(extensions)
            if entry.is_dir(follow_symlinks=not wanted):
                folders.append(entry.name)
            elif wanted:
                files.append(entry.name)
    yield from (prefix + name for name in sorted(files))
    for name in sorted(folders):
        yield from walk(folder / name, extensions, f"{prefix}{name}/", (*above, real))
