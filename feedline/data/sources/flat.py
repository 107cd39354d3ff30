"""data.val_labels: a val/ with no class folders, as ImageNet's comes, labelled by a table."""

from pathlib import Path

import numpy as np

from feedline.data.sources.cells import FileFinder, pc
from feedline.data.sources.index import Files, Listing, few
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
    sheet, found = sheet.subset(found >= 0), found[found >= 0]
    sheet.columns = [pc.replace_substring_regex(c, BOXES, r"\1") for c in sheet.columns]
    given, classes = from_names(sheet, class_column(sheet, classes or []), classes)
    labels = np.full(len(files.names), -1)
    labels[found] = given
    sheet.refuse(labels[found] != given, sheet.file_column, "conflict with a later row")
    if labels.min() < 0:
        name = files.names[int(labels.argmin())]
        raise UserError(f"{labels_file} has no class for {folder / name}. Add a line: {name},CLASS")
    return Files(str(folder), files.names, labels, classes)


def class_column(sheet: Sheet, classes: list[str]) -> int:
    """Return the column that holds known classes or, if none does, the only one with values."""
    # A column with no header, such as one of row numbers, may hold class numbers by chance.
    others = [k for k, name in enumerate(sheet.header) if name and k != sheet.file_column]
    values = {k: set(sheet.columns[k].unique().to_pylist()) - {""} for k in others}
    likely = [k for k in others if values[k] & set(classes)] or [k for k in others if values[k]]
    if len(likely) != 1:
        has = few([sheet.header[k] for k in likely]) or "none"
        raise UserError(f"{sheet.name} must have one column of classes. Found: {has}.")
    return likely[0]
