"""The image column and the labels of Parquet files in Hugging Face's layout."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from feedline.data.sources.classes import numbered_classes, refuse_unclear_numbers
from feedline.data.sources.index import few
from feedline.errors import UserError, needs

with needs("pyarrow", "Reading Parquet"):
    import pyarrow as pa
    import pyarrow.parquet as pq

ROWS_AT_ONCE = 32
LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType


def opened(path: Path) -> Any:
    try:
        return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged, or is not a Parquet file: {error}") from error


def row_count(path: Path) -> int:
    return opened(path).metadata.num_rows


def batches_of(path: Path, column: str) -> Any:
    try:
        for batch in opened(path).iter_batches(ROWS_AT_ONCE, columns=[column], use_threads=False):
            yield batch[0].to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged: {error}") from error


def class_names(path: Path) -> dict[str, list[str]]:
    """By column, for each ClassLabel, or list of them, in the schema's metadata."""
    about = json.loads((opened(path).schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    found = {}
    for column, feature in about.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict):
            feature = feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("names"):
            found[column] = feature["names"]
    return found


def find_columns(
    path: Path, image: str | None, label: str | None, split: str | None
) -> tuple[str, str]:
    """The image's column, and the label's."""
    schema, names = opened(path).schema_arrow, class_names(path)

    def pick(given: str | None, likely: list[str], key: str) -> str:
        if len(likely := [given] if given else likely) != 1 or likely[0] not in schema.names:
            columns = ", ".join(schema.names)
            raise UserError(f"Choose data.{key} from the columns of {path}: {columns}.")
        return likely[0]

    holds_bytes = [f.name for f in schema if "binary" in str(f.type)]
    image = pick(image, holds_bytes, "image_column")
    others = [name for name in schema.names if name not in (*holds_bytes, split)]
    likely = [n for n in others if n in ("label", "labels")] or [n for n in others if n in names]
    return image, pick(label, likely or others, "label_column")


def read_labels(
    paths: list[Path], rows: np.ndarray, column: str, classes: list[str] | None, regression: bool
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The targets of those `rows`, a mask of the ones that have one, and the classes."""
    names = class_names(paths[0]).get(column)
    for path in paths:
        if column not in opened(path).schema_arrow.names:
            raise UserError(f"{path} has no column {column}, as the files beside it have.")
        if class_names(path).get(column) != names:
            raise UserError(f"{paths[0]} and {path.name} disagree about the class names.")
    cells = pa.concat_tables(opened(path).read([column]) for path in paths)[column].combine_chunks()
    cells = cells.take(rows)
    if isinstance(cells.type, LISTS):
        cells = cells.cast(pa.large_list(cells.type.value_type))
    if regression or pa.types.is_floating(cells.type):
        values = as_amounts(cells, f"{column} in {paths[0]}")
        known = values >= 0 if names else np.isfinite(values)  # a ClassLabel has -1 for none
        return values, np.asarray(known.all(axis=1)), []
    if not isinstance(cells.type, LISTS):
        labels, classes = as_classes(cells, names, classes, paths[0], column)
        return labels, labels >= 0, classes

    known = cells.is_valid().to_numpy(zero_copy_only=False)
    if not names and (flags := as_flags(cells)) is not None:
        return flags, known, classes or list(map(str, range(flags.shape[1])))
    labels, classes = as_classes(cells.flatten(), names, classes, paths[0], column)
    flags = np.zeros((len(cells), len(classes)), np.uint8)
    flags[cells.value_parent_indices().to_numpy()[labels >= 0], labels[labels >= 0]] = 1
    return flags, known, classes


def as_amounts(cells: Any, where: str) -> np.ndarray:
    """[N, K], from numbers or lists of K numbers. A missing one becomes NaN."""
    flat, widths = cells.drop_null(), [1]
    if isinstance(cells.type, LISTS):
        flat, widths = flat.flatten(), flat.value_lengths().unique().to_pylist() or [1]
    if widths[1:] or not (pa.types.is_integer(flat.type) or pa.types.is_floating(flat.type)):
        raise UserError(f"{where} must hold numbers for regression, equally many in each row.")
    present = cells.is_valid().to_numpy(zero_copy_only=False)
    values = np.full((len(cells), widths[0]), np.nan, np.float32)
    values[present] = flat.to_numpy(zero_copy_only=False).reshape(present.sum(), widths[0])
    return values


def as_classes(
    cells: Any, names: list[str] | None, classes: list[str] | None, path: Path, column: str
) -> tuple[np.ndarray, list[str]]:
    """Each cell's class number, or -1; and the classes. `names` are the file's own."""
    coded, where = cells.dictionary_encode(), f"{column} in {path}"
    saved = values = coded.dictionary.to_pylist()
    if not all(isinstance(value, int | str) for value in values):
        raise UserError(
            f"{where} holds {cells.type}, not classes. For amounts, add task=regression."
        )
    if numbered := bool(values) and isinstance(values[0], int):
        if not names and classes:
            refuse_unclear_numbers(classes, where, "Give the column class names, as a ClassLabel.")
        names = names or classes or numbered_classes(max(values), path)
        values = [None if v < 0 else names[v] if v < len(names) else f"number {v}" for v in values]
    elif "" not in (classes or []):
        values = [value or None for value in values]
    classes = classes or names or sorted(filter(None, values))
    numbers = {name: number for number, name in enumerate(classes)}
    if unknown := [value for value in values if value is not None and value not in numbers]:
        raise UserError(f"{where} has labels that are not among the classes: {few(unknown)}.")
    # Where a name occurs twice, as ImageNet's "crane" does, only the number tells them apart.
    lookup = saved if numbered and classes == names else [numbers.get(v, -1) for v in values]
    return np.array([*lookup, -1])[coded.indices.fill_null(-1).to_numpy()], classes


def as_flags(lists: Any) -> np.ndarray | None:
    """If each list has a 0 or a 1 for every label, and does not name labels."""
    lengths, values = lists.value_lengths().unique().to_pylist(), lists.flatten()
    if len(lengths) == 1 and (lengths[0] or 0) > 1 and set(values.unique().to_pylist()) <= {0, 1}:
        return values.to_numpy(zero_copy_only=False).astype(np.uint8).reshape(len(lists), -1)
    return None
