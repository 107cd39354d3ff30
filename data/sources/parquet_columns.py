"""The image column and the labels of Parquet files in Hugging Face's layout."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.data.sources.layout import few, numbered_classes, numbers_disagree
from feedline.errors import UserError


def opened(path: Path) -> Any:
    try:
        return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged, or is not a Parquet file: {error}") from error


def find_columns(
    path: Path, image: str | None, label: str | None
) -> tuple[str, str, list[str] | None]:
    """The image's column, the label's, and the class names that the schema has for that."""
    schema = opened(path).schema_arrow
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    names = {
        k: f.get("feature", f).get("names")
        for k, f in features.items()
        if isinstance(f, dict) and isinstance(f.get("feature", f), dict)
    }

    def pick(given: str | None, likely: list[str], key: str) -> str:
        if len(likely := [given] if given else likely) != 1 or likely[0] not in schema.names:
            raise UserError(
                f"Choose data.{key} from the columns of {path}: {', '.join(schema.names)}."
            )
        return likely[0]

    holds_bytes = [f.name for f in schema if "binary" in str(f.type)]
    image = pick(image, holds_bytes, "image_column")
    others = [name for name in schema.names if name not in holds_bytes]
    likely = [n for n in others if names.get(n)] or [n for n in others if n in ("label", "labels")]
    label = pick(label, likely or others, "label_column")
    return image, label, names.get(label)


def read_labels(
    paths: list[Path], column: str, names: list[str] | None, classes: list[str] | None
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The targets, a mask of the rows that have one, and the classes."""
    if any(
        find_columns(path, opened(path).schema_arrow.names[0], column)[2] != names for path in paths
    ):
        raise UserError(f"The files beside {paths[0]} disagree about the class names.")
    cells = pa.concat_tables(opened(path).read([column]) for path in paths)[column].combine_chunks()
    known = cells.is_valid().to_numpy(zero_copy_only=False)
    if pa.types.is_floating(cells.type):
        values = cells.to_numpy(zero_copy_only=False).astype(np.float32)
        return values[:, None], np.isfinite(values), []
    several = pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type)
    if several and not names and (flags := as_flags(cells)) is not None:
        return flags, known, classes or list(map(str, range(flags.shape[1])))
    coded = (cells.flatten() if several else cells).dictionary_encode()
    values = coded.dictionary.to_pylist()
    if not all(isinstance(value, int | str) for value in values):
        raise UserError(f"{column} in {paths[0]} holds {cells.type}, not classes or one number.")
    if values and isinstance(values[0], int):
        if not names and classes and numbers_disagree(classes):
            raise UserError(
                f"The classes are named {few(classes)}, so a number in {column} could be a name, "
                f"or a place in that list. Give {paths[0].name} class names, as a ClassLabel."
            )
        names = names or classes or numbered_classes(max(values), paths[0])
        values = [None if v < 0 else names[v] if v < len(names) else f"number {v}" for v in values]
    classes = classes or names or sorted(values)
    # Where a name occurs twice, as ImageNet's "crane" does, only the number tells them apart.
    numbers = {name: number for number, name in enumerate(classes)}
    if unknown := [value for value in values if value is not None and value not in numbers]:
        raise UserError(f"{paths[0]} has labels that are not among the classes: {few(unknown)}.")
    as_saved = (
        coded.dictionary.to_pylist()
        if classes == names and pa.types.is_integer(coded.dictionary.type)
        else None
    )
    lookup = np.array([*(as_saved or (numbers.get(value, -1) for value in values)), -1])
    labels = lookup[coded.indices.fill_null(-1).to_numpy()]
    if not several:
        return labels, labels >= 0, classes
    flags = np.zeros((len(cells), len(classes)), np.uint8)
    flags[cells.value_parent_indices().to_numpy()[labels >= 0], labels[labels >= 0]] = 1
    return flags, known, classes


def as_flags(lists: Any) -> np.ndarray | None:
    """If each list has a 0 or a 1 for every label, and does not name labels."""
    lengths, values = lists.value_lengths().unique().to_pylist(), lists.flatten()
    if len(lengths) == 1 and (lengths[0] or 0) > 1 and set(values.unique().to_pylist()) <= {0, 1}:
        return values.to_numpy(zero_copy_only=False).astype(np.uint8).reshape(len(lists), -1)
    return None
