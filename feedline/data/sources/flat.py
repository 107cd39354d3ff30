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
    """Each line gives a file's name, with or without its extension, and then its class."""
    given: dict[str, set[str]] = {}
    for line in read_lines(labels_file):
        delimiter = next((mark for mark in "\t;," if mark in line), " ")
        name, *rest = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if rest:  # titles and headers name no file, and so are never looked up
            given.setdefault(name.strip(), set()).add(BOXES.sub(r"\1", rest[0].strip()))

    names, labels = list(walk(folder, EXTENSIONS)), list[str]()
    for name in names:
        path = PurePosixPath(normalize("NFC", name))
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
