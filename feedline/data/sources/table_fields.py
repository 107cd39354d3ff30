"""data.fields for a table: further columns of numbers, which reach the task by their names."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from feedline.data.sources.index import Files
from feedline.data.sources.spreadsheet import Sheet
from feedline.data.sources.targets import as_numbers
from feedline.errors import UserError

EXACT = 2**24  # float32 has every whole number up to this


@dataclass
class FilesWithFields(Files):
    columns: dict[str, np.ndarray]

    def read(self, index: int) -> Any:
        image, target = super().read(index)
        return {"image": image, "target": target} | {k: v[index] for k, v in self.columns.items()}

    def subset(self, chosen: np.ndarray) -> Self:
        columns = {name: values[chosen] for name, values in self.columns.items()}
        return replace(super().subset(chosen), columns=columns)


def with_fields(
    files: Files, sheet: Sheet, names: list[str], file: np.ndarray, rows: np.ndarray
) -> Files:
    """`file` numbers each row's file, and `rows` has the one row that stands for each sample."""
    if taken := {"image", "target", "mask"} & set(names):
        raise UserError(f'data.fields cannot have "{min(taken)}", which has a meaning of its own.')
    _, first, same = np.unique(file, return_index=True, return_inverse=True)
    columns = {}
    for name in names:
        values = as_numbers(sheet, column := sheet.column_named(name, "data.fields"))
        sheet.refuse(np.abs(values) > EXACT, column, "hold a number that float32 would round")
        sheet.refuse(values != values[first][same], column, "conflict about one file")
        columns[name] = values[rows]
    return FilesWithFields(**vars(files), columns=columns)
