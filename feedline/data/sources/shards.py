"""data=shards: uncompressed tar files in the WebDataset layout, such as KEY.jpg with KEY.cls.

They are read by position, not as streams, so the plan shuffles and resumes as it does for files.
"""

import shlex
from itertools import compress
from pathlib import Path

import numpy as np

from feedline import keys, world
from feedline.data.sources import SplitKey, tar_index
from feedline.data.sources.classes import (
    MAX_CLASSES,
    numbered_classes,
    read_classes,
    refuse_unclear_numbers,
)
from feedline.data.sources.index import few, files_in
from feedline.data.sources.parts import in_file_names
from feedline.data.sources.splits import NoLabels, Splits, decide, divide, holdout_by_name
from feedline.data.sources.tar_index import INDEX, SHARDS, Shards
from feedline.errors import UserError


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
    fields: list[keys.Text] | None = None,
    list_fields: list[keys.Text] | None = None,
) -> Splits:
    """Return a folder's or a URL's shards, by split. With `index_dir`, all ranks must call it."""
    given, copies, ranged = str(root), Path(cache_dir).expanduser(), None
    if "://" in given:
        from feedline.data.sources.by_range import open_url  # a fork may delete it

        opened = open_url(given, copies, cache_gb)
        root, ranged = (opened, None) if isinstance(opened, Path) else (opened.folder, opened)
    root, fields = Path(root), [name.lower().removeprefix(".") for name in fields or ()]
    cache = Path(index_dir).expanduser() if index_dir else None
    names = list(ranged.tables) if ranged else files_in(root, SHARDS)
    lost = [] if ranged else lost_shards(root, names)
    names += lost  # so that a split that has lost all its shards is still seen
    choice = train_split, val_split, test_split
    parts = in_file_names(names, choice)
    sources = decide(parts, root, training, choice)
    for split in sources.wanted:
        own = list(compress(names, sources.of_rows(parts, len(names)) == split))
        if needed := [name for name in lost if training or name in own]:
            raise UserError(
                f"{root} lacks shards that its {INDEX} lists: {few(needed)}. Copy them again. If "
                f"they are left out on purpose: {advice_to_index_again(root)}"
            )
        if ranged:
            sources[split] = ranged.source(own)
        else:
            sources[split] = load([root / name for name in own], cache, fields)
        choose_fields(sources[split], fields, given)
        sources[split].list_fields = list_fields or ()
    unlabelled = [source for source in sources.values() if source.labels is None]
    if not unlabelled:
        name_classes(sources, classes, root, training)
    elif len(unlabelled) == len(sources) and fields and (root / "classes.txt").exists():
        for source in unlabelled:  # the classes of its masks, or of its boxes
            source.classes = read_classes(root / "classes.txt")
    elif classes or len(unlabelled) < len(sources):
        raise NoLabels(f"{unlabelled[0].paths[0]} has no samples with a .cls member.")
    if not training or "val" not in sources:
        next(iter(sources.values())).folder = given
    if "val" not in sources:
        sources.update(divide(sources["train"], holdout_by_name(sources["train"], holdout)))
    return sources


def choose_fields(source: Shards, fields: list[str], root: str) -> None:
    """Leave the source with just these fields. A URL's index may have been made for others."""
    if not set(fields) <= set(source.fields):
        raise UserError(
            f"The {INDEX} of {root} was made without some of data.fields. Run `python pack.py "
            f"data=shards data.root=FOLDER 'data.fields=[{','.join(fields)}]'`, and upload it."
        )
    if source.members is not None:
        columns = [0, *(1 + source.fields.index(name) for name in fields)]
        source.fields, source.members = fields, source.members[:, columns]
        for name in compress(fields, source.members[:, 1:, 0].max(axis=0) < 0):
            raise UserError(f"data.fields has {name}, and {source.paths[0]} has no KEY.{name}.")


def name_classes(sources: Splits, classes: list[str] | None, root: Path, training: bool) -> None:
    """Give the sources their `classes`: those given, those of classes.txt, or else numbers."""
    if (root / "classes.txt").exists():
        packed = read_classes(root / "classes.txt")
        if classes and classes != packed:
            for source in sources.values():
                renumber(source, packed, classes, root)
        classes = classes or packed
    elif classes and not training:
        remedy = f"List the shards' classes, in the order of their numbers, in {root}/classes.txt."
        refuse_unclear_numbers(classes, "these shards", remedy)
    largest = int(next(iter(sources.values())).labels.max())
    for source in sources.values():
        source.classes = classes or numbered_classes(largest, root)


def lost_shards(root: Path, names: list[str]) -> list[str]:
    """Return the shards that the folder's index lists, if it has one, and that `names` lacks."""
    if not (root / INDEX).exists():
        return []
    with tar_index.open_index(root, advice_to_index_again(root)) as index:
        return sorted(set(index["names"].tolist()) - set(names))


def advice_to_index_again(root: Path) -> str:
    return f"Run `python pack.py data=shards {shlex.quote(f'data.root={root}')}`."


def renumber(source: Shards, packed: list[str], classes: list[str], root: Path) -> None:
    """Change the source's labels from the order of `packed` to that of `classes`, by name."""
    numbers = {name: number for number, name in enumerate(classes)}
    if unknown := [name for name in packed if name not in numbers]:
        raise UserError(
            f"{root / 'classes.txt'} has classes that data.classes or the checkpoint lacks: "
            f"{few(unknown)}."
        )
    labels = source.labels
    new = np.array([*map(numbers.get, packed), MAX_CLASSES])  # the last is for a bad label
    labels[labels >= 0] = new[labels[labels >= 0].clip(max=len(packed))]


def load(shards: list[Path], cache: Path | None, fields: list[str]) -> Shards:
    """Return the source of these local shards. With an index `cache`, all ranks must call it."""
    if cache:
        tar_index.index_all(shards[world.local_rank() :: world.local_size()], cache, fields)
        world.gather(None)  # The ranks of a machine have shared the work.
        indexes = list(map(np.load, tar_index.index_all(shards, cache, fields)))
    else:
        indexes = [tar_index.scan(shard, fields) for shard in shards]
    return tar_index.from_indexes(list(map(str, shards)), indexes)
