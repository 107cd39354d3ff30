"""data=parquet: Parquet files in Hugging Face's layout.

Parquet is read a row group at a time, some 100 MB, which suits no shuffled order. So each file's
images are copied once, end to end, into a plain file that is read by position.
"""

import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, product, repeat, takewhile
from pathlib import Path
from typing import Any, Literal

import numpy as np
from tqdm import tqdm

from feedline import keys
from feedline.data.batch import Target
from feedline.data.sources import SplitKey, remote
from feedline.data.sources.classes import numbered_classes, refuse_unclear_numbers
from feedline.data.sources.index import Listed, Names, few, files_in, read_file
from feedline.data.sources.parts import (
    ENOUGH_VALUES,
    NAMED_BY,
    ColumnKey,
    as_text,
    find_in_arrow,
    in_column,
    in_file_names,
    refuse_conflict,
)
from feedline.data.sources.splits import (
    USUAL,
    WHOLE,
    Choice,
    NoLabels,
    Splits,
    decide,
    decide_rows,
    divide,
    holdout_by_name,
    role_of,
    suggested,
)
from feedline.errors import UserError, needs
from feedline.files import atomic, lock_for, writing
from feedline.logs import log

with needs("pyarrow", "Reading Parquet"):
    import pyarrow as pa
    import pyarrow.parquet as pq

THREADS = 4  # that convert files
ROWS_AT_ONCE = 32
LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType


@dataclass
class Converted(Listed):
    """A source that reads from the plain copies of the images. Its names are FILE:ROW."""

    copies: list[str]
    places: np.ndarray  # [N, 3]: which copy, and the image's start and length in it
    rows: np.ndarray  # of each sample, counted through all the files
    columns: pa.Table | None = None  # those of data.fields, with all the files' rows
    list_fields: Sequence[str] = ()

    def read(self, index: int) -> tuple[bytes, Target] | dict[str, Any]:
        copy, start, length = self.places[index].tolist()
        if not length:
            raise ValueError("its row holds no bytes. Write the file with its images embedded")
        image = read_file(self.copies[copy], start, length)
        target = None if self.labels is None else self.target(index)
        if self.columns is None:
            return {"image": image} if target is None else (image, target)
        (further,) = self.columns.slice(self.rows[index], 1).to_pylist()
        return {"image": image, "target": target} | further


@keys.checked
def splits(
    root: Path | str,
    classes: list[str] | None,
    training: bool,
    image_column: keys.Text | None = None,
    label_column: keys.Text | Literal[False] | None = None,
    targets: keys.Targets = "auto",
    holdout: keys.Holdout = 0.1,
    cache_dir: keys.Text = "~/.cache/feedline",
    split_column: keys.Text | Literal[False] | None = None,
    train_split: SplitKey = None,
    val_split: SplitKey = None,
    test_split: SplitKey = None,
    fields: list[keys.Text] | None = None,
    list_fields: list[keys.Text] | None = None,
) -> Splits:
    """Return the sources of the files' rows, by split. conf/data/parquet.yaml explains the keys."""
    cache, choice = Path(cache_dir).expanduser(), (train_split, val_split, test_split)
    folder = remote.local(root, (".parquet",), cache)
    split_column = False if train_split == WHOLE else split_column
    sources, rows, column = find_rows(folder, training, choice, split_column)
    fields, amounts = fields or [], targets == "regression"
    for split, files in rows.items():
        paths, taken = list(files), [column, *fields]
        image, label = image_and_label_columns(paths[0], image_column, label_column, taken)
        log.info(f"The {split} split has its images in {image}, and targets in {label or 'none'}.")
        used, labels = np.flatnonzero(np.concatenate(list(files.values()))), None
        if label:
            labels, known, classes = read_labels(paths, used, label, classes, amounts)
            if not known.any():
                raise NoLabels(f"No row to be read from {paths[0]} has a label in {label}.")
            if unknown := np.count_nonzero(~known):
                log.info(f"{unknown:,} {split} row(s) have no label, and are left out.")
            used, labels = used[known], labels[known]
        names = [path.relative_to(folder) for path in paths]
        copies = dict(zip(names, convert_all(paths, image, cache)))
        source = open_split(str(root), copies, used, labels, classes or [])
        if fields:
            source.columns, source.list_fields = read_columns(paths, fields), list_fields or ()
        source.inferred = {"image_column": image, "label_column": label}
        sources[split] = source
    if "val" not in sources:
        sources.update(divide(sources["train"], holdout_by_name(sources["train"], holdout, str)))
    return sources


def open_split(
    root: str, copies: dict[Path, Path], rows: np.ndarray, labels: Any, classes: list[str]
) -> Converted:
    """Return the source of these `rows`, which count through all the files, with their `labels`."""
    places, names, keys = [], Names(), []
    for number, (file, copy) in enumerate(copies.items()):
        index = np.load(copy / "index.npz")
        lengths = index["lengths"]
        starts = lengths.cumsum() - lengths
        places.append(np.column_stack([np.full_like(lengths, number), starts, lengths]))
        names.extend(f"{file}:{row}" for row in range(len(lengths)))
        keys.append(index["paths"])
    # Class by class, and by the images' own file names, as in folders.
    order = np.lexsort([np.concatenate(keys)[rows], *([labels] if np.ndim(labels) == 1 else [])])
    rows, images = rows[order], [str(copy / "images") for copy in copies.values()]
    labels = None if labels is None else labels[order]
    return Converted(root, names.take(rows), labels, classes, images, np.vstack(places)[rows], rows)


def convert_all(paths: list[Path], column: str, cache: Path) -> list[Path]:
    """Convert the files that have no copy in the cache yet, and return each copy's folder."""
    copies = [folder_in_cache(path, column, cache) for path in paths]
    with lock_for(copies[0]):  # one process converts, and the others wait
        if missing := [(path, copy) for path, copy in zip(paths, copies) if not copy.exists()]:
            log.warning(f"Converting {len(missing)} file(s) into {cache}. This happens once.")
            rows = sum(row_count(path) for path, _ in missing)
            bar = tqdm(total=rows, unit=" images", disable=None)
            with bar, ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(lambda pair: convert(pair[0], pair[1], column, bar), missing))
    return copies


def folder_in_cache(path: Path, column: str, cache: Path) -> Path:
    status = path.stat()  # a file that has changed gets a new copy
    identity = str(path.resolve()), status.st_size, status.st_mtime_ns, column
    return cache / "parquet" / remote.digest(*identity)


def convert(path: Path, copy: Path, column: str, bar: tqdm) -> None:
    """Write a file's images end to end into `copy`, with an index of their lengths and names."""
    lengths, names = [], []
    with writing(copy), atomic(copy) as partial:
        partial.mkdir()
        with open(partial / "images", "wb") as out:
            for cells in batches_of(path, column):
                for cell in cells:
                    cell = cell if isinstance(cell, dict) else {"bytes": cell}
                    lengths.append(out.write(cell.get("bytes") or b""))
                    names.append(os.path.basename(cell.get("path") or "").encode()[:100])
                bar.update(len(cells))
            out.flush()
            os.fsync(out.fileno())
        index = partial / "index.npz"
        np.savez(index, lengths=np.array(lengths, np.int64), paths=np.array(names, "S"))


def find_rows(
    folder: Path, training: bool, choice: Choice, column: ColumnKey
) -> tuple[Splits, dict[str, dict[Path, np.ndarray]], str | None]:
    """Return the `Splits`; each split's files, with a mask of their rows; and any split column."""
    names = files_in(folder, (".parquet",))
    refuse_several_data_sets(folder, names)
    parts = in_file_names(names, choice)
    files = dict(zip((folder / name for name in names), parts or repeat("train")))
    # A test file is a test split whatever it holds, and need not even be readable.
    looked_at = [path for path, part in files.items() if role_of(part) != "test"]
    header = None
    if looked_at:
        types = {each.name: each.type for each in open_file(looked_at[0]).schema_arrow}
        header = find_in_arrow(types, partial(some_values, looked_at), column)

    # A column divides train/, but does not bring in mini_train/, which may repeat its rows.
    by_row, is_divided = {path: [part] for path, part in files.items()}, False
    usual = {name for role in USUAL for name in suggested(role, set(files.values()))}
    for path in looked_at:
        part = files[path]
        is_used = part in usual or not role_of(part)
        if header and is_used and header in open_file(path).schema_arrow.names:
            cells = in_column(header, column_as_text(path, header))
            if column is None:
                refuse_conflict(header, cells, repeat(part))
            if [role_of(cell) for cell in set(cells)] != [role_of(part)]:
                by_row[path], is_divided = cells, True
    if is_divided:
        where = str(folder) + NAMED_BY.format(header)
        splits = decide_rows([*chain(*by_row.values())], where, training, choice, str(header))
    else:
        splits = decide(parts, folder, training, choice)
    rows: dict[str, dict[Path, np.ndarray]] = {split: {} for split in splits.wanted}
    for path, own in by_row.items():
        split_of_row = splits.of_rows(own, len(own))
        for split in rows.keys() & set(split_of_row):
            rows[split][path] = np.resize(split_of_row == split, row_count(path))
    return splits, rows, header


def refuse_several_data_sets(folder: Path, names: list[str]) -> None:
    """Refuse a folder such as one with en/train/0000.parquet beside fr/train/0000.parquet."""
    above = (takewhile(lambda part: not role_of(part), name.split("/")[:-1]) for name in names)
    if len(subsets := sorted(set(map("/".join, above)))) > 1:
        raise UserError(f"{folder} holds several data sets. Add one to data.root: {few(subsets)}.")


def some_values(paths: list[Path], column: str) -> set[str]:
    """Return enough of a column's values, from all files if need be: each may hold one part."""
    values: set[str] = set()
    for path in paths:
        if len(values) < ENOUGH_VALUES and column in open_file(path).schema_arrow.names:
            values.update(column_as_text(path, column))
    return values


def column_as_text(path: Path, column: str) -> list[str]:
    return as_text(open_file(path).read([column])[column], class_names(path).get(column, []))


def open_file(path: Path) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged, or is not a Parquet file: {error}") from error


def row_count(path: Path) -> int:
    return open_file(path).metadata.num_rows


def batches_of(path: Path, column: str) -> Iterator[list[Any]]:
    """Yield a column's cells, a few rows at a time."""
    try:
        for batch in open_file(path).iter_batches(
            ROWS_AT_ONCE, columns=[column], use_threads=False
        ):
            yield batch[0].to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged: {error}") from error


def class_names(path: Path) -> dict[str, list[str]]:
    """Return the class names of each ClassLabel column, or list of them, from the metadata."""
    about = json.loads((open_file(path).schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    found = {}
    for column, feature in about.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict):
            feature = feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("names"):
            found[column] = feature["names"]
    return found


def image_and_label_columns(
    path: Path, image: str | None, label: str | Literal[False] | None, taken: list[str | None]
) -> tuple[str, str | Literal[False]]:
    """Return those two columns' names. `taken` has the split column, and then any fields."""
    schema, names = open_file(path).schema_arrow, class_names(path)

    def pick(given: str | None, likely: list[str], key: str) -> str:
        if len(likely := [given] if given else likely) != 1 or likely[0] not in schema.names:
            columns = ", ".join(schema.names)
            raise UserError(f"Choose data.{key} from the columns of {path}: {columns}.")
        return likely[0]

    holds_bytes = [f.name for f in schema if "binary" in str(f.type)]
    image = pick(image, holds_bytes, "image_column")
    others = [name for name in schema.names if name not in (*holds_bytes, *taken)]
    likely = [n for n in others if n in ("label", "labels")] or [n for n in others if n in names]
    if label is False or (taken[1:] and not label and not likely):
        return image, False
    return image, pick(label, likely or others, "label_column")


def read_columns(paths: list[Path], columns: list[str]) -> pa.Table:
    """Return these columns, with the rows of all the files."""
    for path, column in product(paths, columns):
        if column not in (names := open_file(path).schema_arrow.names):
            raise UserError(f"{path} has no column {column}. It has: {', '.join(names)}.")
    return pa.concat_tables(open_file(path).read(columns) for path in paths)


def read_labels(
    paths: list[Path], rows: np.ndarray, column: str, classes: list[str] | None, regression: bool
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return the targets of those `rows`, a mask of the ones that have one, and the classes."""
    names, table = class_names(paths[0]).get(column), read_columns(paths, [column])
    for path in paths:
        if class_names(path).get(column) != names:
            raise UserError(f"{paths[0]} and {path.name} disagree about the class names.")
    cells = table[column].combine_chunks().take(rows)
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


def as_amounts(cells: pa.Array, where: str) -> np.ndarray:
    """Return float32 [N, K], from numbers or lists of K numbers. A missing one becomes NaN."""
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
    cells: pa.Array, names: list[str] | None, classes: list[str] | None, path: Path, column: str
) -> tuple[np.ndarray, list[str]]:
    """Return each cell's class number, or -1; and the classes. `names` are the file's own."""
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


def as_flags(lists: pa.Array) -> np.ndarray | None:
    """Return uint8 [N, K] if each list has a 0 or a 1 for every label, and otherwise None."""
    lengths, values = lists.value_lengths().unique().to_pylist(), lists.flatten()
    if len(lengths) == 1 and (lengths[0] or 0) > 1 and set(values.unique().to_pylist()) <= {0, 1}:
        return values.to_numpy(zero_copy_only=False).astype(np.uint8).reshape(len(lists), -1)
    return None
