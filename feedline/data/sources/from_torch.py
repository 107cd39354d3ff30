"""data=torch, and feedline.Loader: any map-style Dataset whose items are pairs or dicts."""

import copy
import inspect
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feedline import keys
from feedline.data.batch import Target
from feedline.data.sources import Source, SplitKey
from feedline.data.sources.classes import check_label, numbered_classes, refuse_unclear_numbers
from feedline.data.sources.index import few
from feedline.data.sources.items import Further, as_sample, is_picture
from feedline.data.sources.parts import as_text, find_in_arrow, in_column
from feedline.data.sources.splits import (
    WHOLE,
    NoLabels,
    Splits,
    as_list,
    decide_rows,
    divide,
    draw_holdout,
)
from feedline.errors import UserError
from feedline.logs import log

IMAGE_FIELDS, TARGET_FIELDS = ("image", "img", "images"), ("label", "labels", "target", "targets")


class FromTorch(Source):
    """A source that reads the items of a Dataset. `rows` has the indices of those it takes."""

    def __init__(
        self,
        dataset: Any,
        classes: list[str] | None = None,
        image_field: str | None = None,
        target_field: str | None = None,
        folder: str = "",
        floats: bool = False,
        further: list[str] | None = None,
        list_fields: list[str] | None = None,
    ) -> None:
        if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
            raise UserError(
                f"A {type(dataset).__name__} cannot be read by position. Give a folder's path, a "
                "Feedline source, or a Dataset that has __getitem__ and __len__."
            )
        if isinstance(dataset, Mapping) or not len(dataset):
            raise UserError(f"This {type(dataset).__name__} is empty, or is not one split.")
        self.dataset, self.folder, self.rows = dataset, folder, np.arange(len(dataset))
        # A DataLoader reads a Dataset in one thread, so most may rely on that.
        of_files = type(dataset).__module__ == "torchvision.datasets.folder"
        self.thread_safe = getattr(dataset, "thread_safe", of_files)
        self.black_and_white = getattr(dataset, "black_and_white", None)  # see docs/fields.md
        self.list_fields = list_fields or getattr(dataset, "list_fields", ())
        self.floats = floats  # whether even whole numbers are amounts or flags, and not classes
        self.fields: tuple[Any, Any] = 0, 1
        self.further, self.pairs_only = Further({}, (), []), further == []
        if isinstance(first := flattened(dataset[0]), Mapping):
            of_boxes = "boxes" in first and np.ndim(first.get("labels", 0))  # then it is no target
            usual = tuple(name for name in TARGET_FIELDS if not (of_boxes and name == "labels"))
            self.fields = (
                find_field(first, image_field, IMAGE_FIELDS, "image"),
                find_field(first, target_field, usual, "target"),
            )
            self.inferred = {"image_field": self.fields[0], "target_field": self.fields[1]}
            self.further = Further(first, self.fields, further)
            self.unasked = self.further.unasked
            self.field_names = {"image": self.fields[0], "target": self.fields[1]}
        features = getattr(dataset, "features", None)  # Hugging Face's
        feature = features.get(self.fields[1]) if isinstance(features, Mapping) else None
        names = getattr(feature, "names", None) or getattr(dataset, "classes", None)
        self.own = list(map(str, names)) if isinstance(names, list | tuple | np.ndarray) else []
        self.classes = classes or self.own
        self.numbers = None  # from its labels to ours, where they name the classes in another order
        if set(self.own) <= set(self.classes) and self.own and self.own != self.classes:
            self.numbers = np.array([self.classes.index(name) for name in self.own])
        elif self.own and self.own != self.classes:
            raise UserError(f"The Dataset's classes are {few(self.own)}, not {few(self.classes)}.")

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, index: int) -> str:
        return f"{type(self.dataset).__name__}[{self.rows[index]}]"

    def open(self, index: int) -> dict[str, Any]:
        """Return an item as a dict of fields, with its target as the Dataset numbers it."""
        item = flattened(self.dataset[int(self.rows[index])])
        is_pair = isinstance(item, tuple | list) and len(item) == 2
        if not (is_pair or hasattr(item, "keys")):
            raise ValueError(f"it is a {type(item).__name__}, not a pair or a dict")
        further = self.further.of(item, self.name(index))
        image, target = (None if key is None else item[key] for key in self.fields)
        if isinstance(image, Image.Image):
            image = image.copy()  # decoding it may change it
        elif isinstance(image, np.ndarray) and image.ndim > 1:  # [H, W] or [H, W, C]
            image = torch.tensor(np.atleast_3d(image).copy()).permute(2, 0, 1)
        elif isinstance(image, list) and not isinstance(image[0], Tensor):
            image = np.array(image)
        return as_sample(image, target, self.pairs_only, self.floats) | further

    def target(self, index: int) -> Target:
        return self.open(index).get("target")

    def read(self, index: int) -> tuple[Any, ...] | dict[str, Any]:
        """Return a dict for an item that is one, and otherwise a pair."""
        sample = self.open(index)
        if isinstance(target := sample.get("target"), int) and self.classes:
            check_label(target, self.own or self.classes)
            sample["target"] = target if self.numbers is None else int(self.numbers[target])
        is_pair = not self.field_names or (self.pairs_only and len(sample) == 2)
        if is_pair and len(sample) == 1:  # of two views
            return sample["image"], None
        return tuple(sample.values()) if is_pair else sample

    def subset(self, chosen: np.ndarray) -> "FromTorch":
        part = copy.copy(self)
        vars(part).pop("targets", None)  # cached for the whole
        part.rows = self.rows[chosen]
        if self.labels is not None:
            part.labels = self.labels[chosen]
        return part

    @cached_property
    def targets(self) -> list[Any] | None:
        """Each sample's class, as ImageFolder has them; or None, if its targets are not classes."""
        self.ensure_labels()
        return super().targets

    def ensure_labels(self) -> None:
        """Set `labels`, unless they are set already or the targets are not classes."""
        if self.labels is None and self.has_classes():
            self.find_labels()

    def has_classes(self) -> bool:
        """Return whether the targets are class numbers, going by the first."""
        try:
            return isinstance(self.target(0), int)
        except ValueError as error:
            raise UserError(
                f"Cannot use {self.name(0)}: {error}.\nA target is a class's number or, with "
                "task=multilabel or task=regression, one or more numbers."
            ) from error

    def find_labels(self) -> None:
        """Set `labels`, from the Dataset's own list if it can: reading an item decodes it."""
        if hasattr(self.dataset, "column_names"):
            listed: Any = self.dataset[self.fields[1]]
        else:
            changed = getattr(self.dataset, "target_transform", None)
            listed = None if changed else getattr(self.dataset, "targets", None)
        tried = np.linspace(0, len(self) - 1, 8).astype(int).tolist()
        try:
            agrees = len(listed := list(listed)) == len(self.dataset)
            listed = [listed[row] for row in self.rows.tolist()] if agrees else []
            agrees = agrees and all(
                np.asarray(listed[row]).item() == self.target(row) for row in tried
            )
        except (TypeError, ValueError, KeyError):
            agrees = False
        if not agrees:
            log.info(f"Reading all of the {type(self.dataset).__name__}, to count its classes.")
            listed = [self.target(row) for row in range(len(self))]
        labels = np.array([np.asarray(label).item() for label in listed], int)
        if labels[lowest := int(labels.argmin())] < 0:
            raise NoLabels(f"{self.name(lowest)} has no label: it is {labels[lowest]}.")
        self.labels = labels if self.numbers is None else self.numbers[labels]
        self.classes = self.classes or numbered_classes(int(labels.max()), Path(self.folder))


def flattened(item: Any) -> Any:
    """Return a pair whose second part is a dict, as for torchvision's detectors, as one dict."""
    is_nested = isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], Mapping)
    return {"image": item[0], **item[1]} if is_nested else item


def find_field(
    item: Mapping[str, Any], given: str | None, usual: tuple[str, ...], role: str
) -> str | None:
    """Return the name of an item's image or target field, or None if it has none.

    An item may have no target, and no image unless some field looks like one.
    """
    found = [name for name in ([given] if given else usual) if name in item]
    if not found and not given and (role == "target" or not any(map(is_picture, item.values()))):
        return None
    if len(found) != 1:
        raise UserError(f"Choose data.{role}_field from: {', '.join(item)}.")
    return found[0]


@keys.checked
def splits(
    root: Path,
    classes: list[str] | None,
    training: bool,
    train: dict[str, Any],
    val: dict[str, Any] | None = None,
    image_field: keys.Text | None = None,
    target_field: keys.Text | None = None,
    targets: keys.Targets = "auto",
    holdout: keys.Holdout = 0.1,
    test: dict[str, Any] | None = None,
    split_column: keys.Text | Literal[False] | None = None,
    train_split: SplitKey = None,
    val_split: SplitKey = None,
    test_split: SplitKey = None,
    fields: list[keys.Text] | None = None,
    list_fields: list[keys.Text] | None = None,
) -> Splits:
    """Return the sources of Datasets, by split.

    `train`, `val` and `test` each have a `_target_` to call, and its arguments.
    """
    others = {name: node for name, node in {"val": val, "test": test}.items() if node}
    scored = as_list(val_split) or ["val"]
    needs_train = training or val_split is False or not others.keys() >= set(scored)
    whole = create(train) if needs_train else None
    header, parts = ("", []) if train_split == WHOLE else parts_in(whole, split_column)
    names = [*(parts or ["train"]), *others] if parts or others or as_list(val_split) else []
    choice = train_split, val_split, test_split
    sources = decide_rows(names, "The Dataset", training, choice, header)

    for split, own in sources.wanted.items():
        if (apart := others.keys() & own) and own[1:]:
            raise UserError(f"data.{min(apart)} cannot be joined to another part. Name it alone.")
        source = FromTorch(
            create(others[own[0]]) if apart else whole,
            classes,
            image_field,
            target_field,
            folder="" if apart else str(root),
            floats=targets in ("multilabel", "regression"),
            further=fields,
            list_fields=list_fields,
        )
        if parts and not apart:
            source = source.subset(np.isin(parts, own))
        if source.has_classes():
            if classes and not source.own:
                remedy = "Give it a list named `classes`, with each number's name."
                refuse_unclear_numbers(classes, f"the {type(source.dataset).__name__}", remedy)
            if not apart or split == "train" or not source.classes:
                source.find_labels()
        sources[split], classes = source, source.classes
    if "val" not in sources:
        sources.update(divide(sources["train"], holdout_by_row(sources["train"], holdout)))
    return sources


def holdout_by_row(source: Any, share: float) -> np.ndarray:
    """Return the mask of a `FromTorch`'s holdout, seeded by the samples' places in the Dataset."""
    source.ensure_labels()
    return draw_holdout((b"%d" % row for row in source.rows), source.labels, share)


def parts_in(dataset: Any, key: str | bool | None = None) -> tuple[str, list[str]]:
    """Return the header of a Hugging Face Dataset's split column and each row's part, if any."""
    features = getattr(dataset, "features", None) if hasattr(dataset, "column_names") else None
    features = features if isinstance(features, Mapping) else {}

    def cells(name: str) -> list[str]:
        column = dataset.with_format("arrow", columns=[name])[:][name]
        return as_text(column, getattr(features[name], "names", []))

    types = {name: getattr(feature, "pa_type", "") for name, feature in features.items()}
    header = find_in_arrow(types, cells, key)
    return (header, in_column(header, cells(header))) if header else ("", [])


def create(keys: dict[str, Any]) -> Any:
    """Call a `_target_` with its arguments, which may have a `_target_` too, as a transform has."""

    def value(each: Any) -> Any:
        if isinstance(each, list):
            return list(map(value, each))
        return create(each) if isinstance(each, dict) and "_target_" in each else each

    options = {name: value(each) for name, each in keys.items() if name != "_target_"}
    try:
        target = resolve_name(keys["_target_"])
        inspect.signature(target).bind(**options)
    except (ImportError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"Cannot call _target_={keys.get('_target_')}: {error}") from error
    return target(**options)
