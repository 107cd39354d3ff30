"""Uncompressed tar files in the WebDataset layout: KEY.jpg and KEY.cls for each sample.

They are read by position, not as streams, so the plan shuffles and resumes as it does for files.
"""

import os
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import repack_fields

from feedline import keys, machine, world
from feedline.data.sources import Source, SplitKey, remote, tar_index
from feedline.data.sources.classes import (
    MAX_CLASSES,
    check_label,
    numbered_classes,
    read_classes,
    refuse_unclear_numbers,
)
from feedline.data.sources.holdout import by_name, divide
from feedline.data.sources.index import Names, few, read_file
from feedline.data.sources.split_paths import files_in, in_file_names
from feedline.data.sources.splits import NoLabels, Splits, decide
from feedline.data.sources.tar_index import SHARDS
from feedline.errors import UserError


@dataclass
class Shards(Source):
    paths: list[str]
    names: Names = field()  # the samples' keys. It has no default, unlike that of `Source`
    shard: np.ndarray  # of each sample
    places: np.ndarray  # of each sample: its label, start and length
    classes: list[str]
    folder: str = ""  # data.root, if a checkpoint may list those of the samples that it held out

    @property
    def labels(self) -> np.ndarray:
        return self.places["label"]

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return f"{self.paths[self.shard[index]]}:{self.names[index]}"

    def read(self, index: int) -> tuple[bytes, int]:
        label, start, length = self.places[index].tolist()
        if start < 0:
            raise ValueError(
                f"it has {'no image' if start == tar_index.NO_IMAGE else 'two images'}"
            )
        if label == tar_index.NO_LABEL:
            raise ValueError("it has no .cls member that holds a class number")
        check_label(label, self.classes)
        return self.fetch(self.paths[self.shard[index]], start, length), label

    def fetch(self, shard: str, start: int, length: int) -> bytes:
        return read_file(shard, start, length)

    def subset(self, chosen: np.ndarray) -> "Shards":
        names = self.names.take(np.flatnonzero(chosen))
        return replace(self, names=names, shard=self.shard[chosen], places=self.places[chosen])


@keys.checked
def splits(
    root: Path | str,
    classes: list[str] | None,
    training: bool,
    index_dir: keys.Text | None = None,
    cache_dir: keys.Text = "~/.cache/feedline",
    cache_gb: keys.Amount | None = None,
    holdout: keys.Holdout = 0.1,
    train_split: SplitKey = None,
    val_split: SplitKey = None,
    test_split: SplitKey = None,
) -> Splits:
    given, copies, ranged = str(root), Path(cache_dir).expanduser(), None
    if "://" in given:
        from feedline.data.sources.by_range import open_url

        opened = remote.censored(open_url, given, copies, cache_gb)
        root, ranged = (opened, None) if isinstance(opened, Path) else (opened.folder, opened)
    else:
        root = remote.local(root, SHARDS, copies)
    cache = Path(index_dir).expanduser() if index_dir else None
    names = ranged.names if ranged else files_in(root, SHARDS)
    choice = train_split, val_split, test_split
    parts = in_file_names(names, choice)
    sources = decide(parts, root, training, choice)
    for split in sources.wanted:
        own = list(compress(names, sources.of_rows(parts, len(names)) == split))
        if ranged:
            sources[split] = ranged.source(own)
        else:
            sources[split] = load([root / name for name in own], cache)
    if (root / "classes.txt").exists():
        packed = read_classes(root / "classes.txt")
        if classes and classes != packed:
            for source in sources.values():
                renumber(source, packed, classes, root)
        classes = classes or packed
    elif classes and not training:
        remedy = f"List the shards' classes, in the order of their numbers, in {root}/classes.txt."
        refuse_unclear_numbers(classes, "these shards", remedy)
    largest = int(next(iter(sources.values())).places["label"].max())
    for source in sources.values():
        source.classes = classes or numbered_classes(largest, root)
    if not training or "val" not in sources:
        next(iter(sources.values())).folder = given
    if "val" not in sources:
        sources.update(divide(sources["train"], by_name(sources["train"], holdout)))
    return sources


def renumber(source: Shards, packed: list[str], classes: list[str], root: Path) -> None:
    """Go by the classes' names, where the shards number them in another order."""
    numbers = {name: number for number, name in enumerate(classes)}
    if unknown := [name for name in packed if name not in numbers]:
        raise UserError(
            f"{root / 'classes.txt'} has classes that data.classes or the checkpoint lacks: "
            f"{few(unknown)}."
        )
    labels = source.places["label"]
    new = np.array([*map(numbers.get, packed), MAX_CLASSES])  # the last is for a bad label
    labels[labels >= 0] = new[labels[labels >= 0].clip(max=len(packed))]


def load(shards: list[Path], cache: Path | None) -> Shards:
    if cache:  # the ranks of a machine share the work
        mine = shards[world.local_rank() :: world.local_size()]
        tar_index.index_all(mine, cache, min(machine.cores_per_rank(), 16))
        world.gather(None)
    return joined(list(map(str, shards)), [tar_index.index_of(shard, cache) for shard in shards])


def joined(shards: list[str], indexes: list[np.ndarray]) -> Shards:
    shard_of = np.arange(len(shards), dtype=np.int32).repeat([len(index) for index in indexes])
    keys = np.concatenate([index["key"] for index in indexes])
    indexes[:] = [repack_fields(index[["label", "start", "length"]]) for index in indexes]
    places = np.concatenate(indexes)
    indexes.clear()
    if not (places["start"] >= 0).any() or places["label"].max() < 0:
        raise NoLabels(f"{shards[0]} has no samples made of an image and a .cls member.")
    # In the order of their keys, so that how they were dealt into shards changes no batch.
    order = np.argsort(keys, kind="stable")
    places, shard_of = places[order], shard_of[order]
    names = Names(os.fsdecode(keys[number]) for number in order)
    return Shards(shards, names, shard_of, places, [])
