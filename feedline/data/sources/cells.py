"""Finds the image file that a table's cell means.

A cell is the end of a file's full path, with or without the extension. It never means a file that
has the same name in another folder.
"""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from feedline.data.images.formats import EXTENSIONS
from feedline.data.sources.index import Listing, Names, composed, few
from feedline.errors import needs

with needs("pyarrow clevercsv", "Reading a table"):
    import pyarrow as pa
    import pyarrow.compute as pc

MISSING, AMBIGUOUS = -1, -2  # in place of a file's number


def to_numpy(array: pa.Array) -> np.ndarray:
    return np.array(array.to_numpy(zero_copy_only=False))


class FileFinder:
    """The image files under a folder, which it looks up by what a table's cells call them."""

    def __init__(self, folder: Path, listing: Listing, outside: bool = False) -> None:
        """List the files. With `outside`, a cell may also be the path of a file elsewhere."""
        self.folder, self.listing, self.outside = os.path.abspath(folder), listing, outside
        self.names = Names(listing.walk(folder))
        self.outsiders: dict[str, int] = {}
        self.paths = as_arrow(self.names)
        if not self.names.text.isascii():
            spelt = (os.fsencode(name).decode(errors="replace") for name in self.names)
            self.paths = pa.array(map(composed, spelt), pa.large_binary())
        self.paths = self.paths.cast(pa.string())

    def find(self, cells: pa.Array, beside: Path, prefix: str | None = None) -> np.ndarray:
        """Return each cell's index in `names`, or MISSING or AMBIGUOUS.

        `beside` is the table's folder. `prefix` is a start of the cells that stands for `folder`.
        """
        cells = pc.replace_substring(cells, "\\", "/")
        starts = filter(None, (prefix, self.folder, "."))
        cells = without_start(cells, [start.replace("\\", "/").rstrip("/") for start in starts])
        if (below := os.path.abspath(beside)).startswith(f"{self.folder}/"):
            # A table among its images, as train/metadata.csv is, means those and no others.
            local = pc.binary_join_element_wise(below[len(self.folder) + 1 :], cells, "/")
            if any((match(local, each) >= 0).any() for each in both_spellings(self.paths)):
                cells = local
        found = np.full(len(cells), MISSING)

        def look_up(wanted: pa.Array, spellings: Iterable[pa.Array]) -> bool:
            """Try each spelling on the cells still missing, and return whether all are found."""
            for each in spellings:
                rows = np.flatnonzero(found == MISSING)
                found[rows] = match(wanted.take(rows), each)
                if MISSING not in found:
                    return True
            return False

        if look_up(cells, endings(self.paths)):
            return found
        if self.outside:
            rows = np.flatnonzero(found == MISSING)
            found[rows] = self.follow(cells.take(rows).to_pylist(), beside)
        cells, paths = pc.utf8_lower(cells), pc.utf8_lower(self.paths)
        if not look_up(cells, endings(paths)):  # The cells may be paths from a folder above.
            folders = self.folder.lower().split("/")
            above = ["/".join(folders[k:]) for k in range(len(folders))]
            look_up(without_start(cells, above), both_spellings(paths))
        return found

    def follow(self, cells: list[str], beside: Path) -> np.ndarray:
        """Return the index of each cell's file, taking it as a path from `folder` or `beside`.

        Files outside `folder` are added to `names`.
        """
        paths = []
        for cell in cells:
            starts = (self.folder, beside) if cell.lower().endswith(EXTENSIONS) else ()
            tries = (os.path.abspath(os.path.join(start, cell)) for start in starts)
            paths.append(next(filter(os.path.isfile, tries), "").removeprefix(f"{self.folder}/"))
        for path in filter(os.path.isabs, paths):
            if self.outsiders.setdefault(path, len(self.names)) == len(self.names):
                self.names.extend([path])
        inside = match(pa.chunked_array([paths], pa.string()), self.paths)
        return np.array([self.outsiders.get(path, k) for path, k in zip(paths, inside)], int)

    @cached_property
    def stems(self) -> pa.Array:
        """The files' names in lower case, without their folders and extensions."""
        names = self.paths
        if b"/" in self.names.text:
            names = pc.replace_substring_regex(names, "^.*/", "")
        return pc.utf8_lower(without_extension(names))

    def known(self, cells: Iterable[str]) -> set[str]:
        """Return those of a few cells that end in some file's name. It is quicker than `find`."""
        if not (stems := {cell: stem_of(cell) for cell in set(cells)}):
            return set()
        present = self.stems.filter(pc.is_in(self.stems, pa.array(stems.values())))
        present = set(present.unique().to_pylist())
        return {cell for cell, stem in stems.items() if stem in present}

    def namesakes(self, cell: str) -> list[str]:
        """Return the paths of the files that have the cell's name, in any folder."""
        return self.paths.filter(pc.equal(self.stems, stem_of(cell))).to_pylist()

    def contents(self, cell: str = "") -> str:
        """Describe the folder's files for a message, with one like `cell` if there is any."""
        if examples := self.namesakes(cell) or self.paths[:1].to_pylist():
            return f"{self.folder} has {len(self.paths):,} image file(s), such as {few(examples)}."
        others = self.listing.others() or "no files"
        return f"{self.folder} has no image of a kind that is read. It has {others}."


def match(cells: pa.Array, spellings: pa.Array) -> np.ndarray:
    """Return each cell's index in `spellings`, or MISSING or AMBIGUOUS.

    Hashing the cells keeps this quick, for a few of them among a million files.
    """
    coded = pc.dictionary_encode(cells.combine_chunks())
    matches = to_numpy(pc.index_in(spellings, coded.dictionary).fill_null(-1))
    (files,), answers = (matches >= 0).nonzero(), np.full(len(coded.dictionary), MISSING)
    answers[matches[files]] = files
    answers[np.bincount(matches[files], minlength=len(answers)) > 1] = AMBIGUOUS
    return answers[to_numpy(coded.indices)]


def endings(paths: pa.Array) -> Iterator[pa.Array]:
    """Yield the paths, and then what is left of them as their first folders are dropped."""
    yield from both_spellings(paths)
    if pc.any(pc.match_substring(paths, "/")).as_py():
        yield from endings(pc.replace_substring_regex(paths, "^[^/]*/", "", max_replacements=1))


def both_spellings(paths: pa.Array) -> Iterator[pa.Array]:
    """Yield the paths as they are, and then without their extensions."""
    yield paths
    yield without_extension(paths)


def without_start(cells: pa.Array, folders: list[str]) -> pa.Array:
    """Return the cells without a leading folder that is one of these."""
    pattern = f"^({'|'.join(map(re.escape, map(composed, folders)))})/"
    return pc.replace_substring_regex(cells, pattern, "", max_replacements=1)


def without_extension(paths: pa.Array) -> pa.Array:
    """Return names, or paths that have an extension, without it. A regex takes twice as long."""
    return pc.list_element(pc.split_pattern(paths, ".", max_splits=1, reverse=True), 0)


def stem_of(cell: str) -> str:
    """Return a cell's file name in lower case, without its folders and its image extension."""
    name = cell.replace("\\", "/").rpartition("/")[2].lower()
    return name.rpartition(".")[0] if name.endswith(EXTENSIONS) else name


def as_arrow(names: Names) -> pa.Array:
    buffers = [None, pa.py_buffer(bytes(names.starts)), pa.py_buffer(bytes(names.text))]
    return pa.Array.from_buffers(pa.large_binary(), len(names), buffers)
