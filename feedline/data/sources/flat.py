"""A val/ with no class folders, as ImageNet's comes, labelled by a text file."""

import csv
import re
from pathlib import Path, PurePosixPath
from unicodedata import normalize

import numpy as np

from feedline.data.decode import EXTENSIONS
from feedline.data.sources.index import Files, Names, walk
from feedline.data.sources.layout import few, read_lines
from feedline.errors import UserError

BOXES = re.compile(r"^(n\d{8})( \d+){4}.*")  # LOC_val_solution.csv follows the class with boxes


def by_list(folder: Path, labels_file: Path, classes: list[str] | None) -> Files:
    """Each line gives a file's name, with or without its extension, and its class."""
    names, labels = list(walk(folder, EXTENSIONS)), list[str]()
    paths = [PurePosixPath(normalize("NFC", name)) for name in names]
    in_full = {spelling for path in paths for spelling in (str(path), path.name)}
    stems = {path.stem for path in paths}
    given: dict[str, set[str]] = {}
    for line in read_lines(labels_file):
        if pair := name_and_class(line, in_full) or name_and_class(line, stems):
            given.setdefault(pair[0], set()).add(BOXES.sub(r"\1", pair[1]))

    for name, path in zip(names, paths):
        found = given.get(str(path)) or given.get(path.name) or given.get(path.stem) or set()
        if len(found) != 1:
            raise UserError(
                f"{labels_file} gives {len(found)} classes for {folder / name}. "
                f"It needs one line such as: {path.name},CLASS"
            )
        labels.extend(found)
    if not names:
        raise UserError(f"{folder} has no {', '.join(EXTENSIONS)} files.")
    classes = classes or sorted(set(labels))
    numbers = {name: number for number, name in enumerate(classes)}
    if unknown := sorted(set(labels) - set(classes)):
        raise UserError(
            f"{labels_file} has labels that are not classes: {few(unknown)}. "
            f"Use the classes' names, such as {classes[0]}."
        )
    return Files(str(folder), Names(names), np.array([numbers[name] for name in labels]), classes)


def name_and_class(line: str, files: set[str]) -> tuple[str, str] | None:
    """The cell that names a file, and the one beside it. Titles and headers have no such cell."""
    for delimiter in filter(line.__contains__, "\t;, "):
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        cells = [cell.strip() for cell in row if cell.strip()]
        for column, cell in enumerate(cells):
            if cell in files and len(cells) > 1:
                return cell, cells[column + 1 if column + 1 < len(cells) else column - 1]
    return None
