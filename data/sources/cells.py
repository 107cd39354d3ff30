"""Finds the image file that a table's cell means."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from feedline.data.images.formats import EXTENSIONS
from feedline.data.sources.index import Names, composed
from feedline.extras import needs

with needs("pyarrow", "Reading a table"):
    import pyarrow as pa
    import pyarrow.compute as pc

MISSING, AMBIGUOUS = -1, -2  # in place of a file's number


def numbers(array: Any) -> np.ndarray:
    return np.array(array.to_numpy(zero_copy_only=False))


class FileFinder:
    def __init__(self, folder: Path, names: Iterable[str], elsewhere: Path | None = None) -> None:
        """With `elsewhere`, a cell may also be a path from there, to a file outside `folder`."""
        self.folder, self.names, self.elsewhere = folder, Names(names), elsewhere
        self.outsiders: dict[str, int] = {}
        self.paths = as_arrow(self.names)
        if not self.names.text.isascii():
            spelt = (os.fsencode(name).decode(errors="replace") for name in self.names)
            self.paths = pa.array(map(composed, spelt), pa.large_binary())
        self.paths = self.paths.cast(pa.string())

    def find(self, cells: Any) -> np.ndarray:
        """For a pyarrow ChunkedArray: each cell's number in `names`, MISSING or AMBIGUOUS."""
        cells = pc.replace_substring(cells, "\\", "/")
        for prefix in "./", f"{self.folder}/":
            if pc.any(has := pc.starts_with(cells, prefix)).as_py():
                cells = pc.if_else(has, pc.utf8_slice_codeunits(cells, len(prefix)), cells)
        found = np.full(len(cells), MISSING)

        def look_up(wanted: Any, spellings: Any) -> None:
            """Hashing the shorter side keeps this quick, for a few cells among a million files."""
            rows = np.flatnonzero(found == MISSING)
            coded = pc.dictionary_encode(wanted.take(rows).combine_chunks())
            matches = numbers(pc.index_in(spellings, coded.dictionary).fill_null(-1))
            (files,), answers = (matches >= 0).nonzero(), np.full(len(coded.dictionary), MISSING)
            answers[matches[files]] = files
            answers[np.bincount(matches[files], minlength=len(answers)) > 1] = AMBIGUOUS
            found[rows] = answers[numbers(coded.indices)]

        for spellings in self.spellings():
            look_up(cells, spellings)
            if MISSING not in found:
                return found
        for row in np.flatnonzero(found == MISSING).tolist() if self.elsewhere else ():
            found[row] = self.add_outsider(cells[row].as_py())
        lower, paths = pc.utf8_lower(cells), pc.utf8_lower(self.paths)
        for spellings in self.spellings(paths):
            look_up(lower, spellings)
        # A path that was written on another machine, or from a folder above this one.
        while MISSING in found and pc.any(pc.match_substring(lower, "/")).as_py():
            lower = pc.replace_substring_regex(lower, "^[^/]*/", "", max_replacements=1)
            for spellings in paths, without_extension(paths):
                look_up(lower, spellings)
        return found

    def knows(self, cells: Any) -> np.ndarray:
        """For a few cells: whether each ends in some file's name. It is quicker than `find`."""
        wanted = pc.utf8_lower(without_folder(cells)).combine_chunks()
        names = without_folder(self.paths) if b"/" in self.names.text else self.paths
        stems = pc.utf8_lower(without_extension(names))
        asked = pa.concat_arrays([wanted, without_extension(wanted)])
        present = stems.filter(pc.is_in(stems, asked))
        known = numbers(pc.is_in(asked, present)).reshape(2, -1)
        is_image = [cell.endswith(EXTENSIONS) for cell in wanted.to_pylist()]
        outside = [self.add_outsider(cell) != MISSING for cell in cells.to_pylist()]
        return known[0] | (known[1] & np.array(is_image, bool)) | np.array(outside, bool)

    def spellings(self, paths: Any = None) -> Iterator[Any]:
        """Each file's path; and then what is left without its extension, or its first folders."""
        paths = self.paths if paths is None else paths
        while True:
            yield paths
            yield without_extension(paths)
            if not pc.any(pc.match_substring(paths, "/")).as_py():
                return
            paths = pc.replace_substring_regex(paths, "^[^/]*/", "", max_replacements=1)

    def add_outsider(self, cell: str) -> int:
        if self.elsewhere and cell.lower().endswith(EXTENSIONS):
            for start in self.folder, self.elsewhere:
                if os.path.isfile(path := os.path.normpath(start / cell)):
                    name = path.removeprefix(f"{self.folder}/")
                    if name == path and path not in self.outsiders:
                        self.outsiders[path] = len(self.names)
                        self.names.extend([path])
                    return self.outsiders.get(path, MISSING)
        return MISSING


def without_folder(paths: Any) -> Any:
    return pc.replace_substring_regex(paths, r"^.*[/\\]", "")


def without_extension(paths: Any) -> Any:
    """For names, and for paths that have an extension. A pattern takes over twice as long."""
    return pc.list_element(pc.split_pattern(paths, ".", max_splits=1, reverse=True), 0)


def as_arrow(names: Names) -> Any:
    buffers = [None, pa.py_buffer(bytes(names.starts)), pa.py_buffer(bytes(names.text))]
    return pa.Array.from_buffers(pa.large_binary(), len(names), buffers)
