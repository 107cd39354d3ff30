"""data.val_labels: a val/ with no class folders, as ImageNet's comes, labelled by a table."""

from pathlib import Path

import numpy as np

from feedline.data.sources.cells import FileFinder, pc, to_numpy
from feedline.data.sources.index import Files, Listing
from feedline.data.sources.spreadsheet import Sheet, read_sheet
from feedline.data.sources.targets import from_names
from feedline.errors import UserError

BOXES = r"^(n\d{8})( \d+){4}.*"  # LOC_val_solution.csv follows the class with boxes


def by_list(
    folder: Path,
    labels_file: Path,
    classes: list[str] | None,
    finder: Listing,
    encoding: str | None = None,
) -> Files:
    """Index a folder's images, with the classes that a table gives them.

    Every file needs a row. Rows for files that are not here, such as training ones, may stay.
    """
    files = FileFinder(folder, finder)
    sheet = read_sheet(labels_file, files, encoding)
    finder.report(folder)
    found = sheet.files(files)
    if (found < 0).all():
        sheet.refuse(found < 0, sheet.file_column, "name no image file", files.contents())
    sheet.columns = [pc.replace_substring_regex(c, BOXES, r"\1") for c in sheet.columns]
    column = class_column(sheet, found >= 0, classes or [])
    rows = (found >= 0) & to_numpy(pc.not_equal(sheet.columns[column], ""))
    sheet, found = sheet.subset(rows), found[rows]
    for index in np.setdiff1d(range(len(files.names)), found)[:1].tolist():
        raise UserError(
            f"{labels_file} gives 0 classes for {folder / files.names[index]}. "
            f"It needs one line such as: {files.names[index]},CLASS"
        )
    given, classes = from_names(sheet, column, classes)
    labels = np.zeros(len(files.names), int)
    labels[found] = given
    torn = found[labels[found] != given]
    sheet.refuse(np.isin(found, torn), sheet.file_column, "give one file different classes")
    return Files(str(folder), files.names, labels, classes)


def class_column(sheet: Sheet, rows: np.ndarray, classes: list[str]) -> int:
    """Return the column that holds known classes or, if none does, the only one with values."""
    others = {k: c.filter(rows) for k, c in enumerate(sheet.columns) if k != sheet.file_column}
    values = {k: set(cells.unique().to_pylist()) - {""} for k, cells in others.items()}
    likely = [k for k in others if values[k] & set(classes)] or [k for k in others if values[k]]
    if not likely:
        raise UserError(f"{sheet.name} has no column of classes beside the files' names.")
    # A column of row numbers may hold class numbers by chance.
    likely = [k for k in likely if sheet.header[k]] or likely
    if any(not others[k].equals(others[likely[0]]) for k in likely):
        raise UserError(
            f"In {sheet.name}, the columns {' and '.join(sheet.header[k] for k in likely)} could "
            "each be the class. Keep one of them."
        )
    return likely[0]
