"""data=masks: image files, each with a mask file. See docs/segmentation.md."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count, islice
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Literal

import numpy as np
from PIL.Image import Image
from pydantic import Field

from feedline import keys
from feedline.data.images.formats import TIFF, read_header
from feedline.data.mask_survey import Survey, survey
from feedline.data.masks import Coding, Geometry, drawn_on, geometry_of, orientation_of, turned
from feedline.data.sources import SplitKey
from feedline.data.sources.index import Files, Names, read_file, require_folder, subfolders
from feedline.data.sources.pairs import Pairs
from feedline.data.sources.parts import in_paths
from feedline.data.sources.splits import (
    WHOLE,
    Choice,
    Splits,
    decide,
    decide_rows,
    divide,
    holdout_by_name,
    is_usual,
    role_of,
)
from feedline.errors import UserError
from feedline.files import create_once
from feedline.keys import Colour
from feedline.logs import log

DEMO = Path("datasets/demo_masks")  # the default data.root, which is drawn on first use
DRAW_DEMO = "feedline.data.sources.demo_masks:generate"  # in the template, so it is loaded by name
HEADER_BYTES = 1 << 17  # of an image file, in which its size and its EXIF nearly always lie
UNDO = {6: 8, 8: 6}  # every other EXIF turn undoes itself

Value = Annotated[int, Field(lt=1 << 16)]
Palette = Annotated[list[Colour], Field(min_length=2, max_length=255)]


@dataclass
class WithMasks(Files):
    """A source of image files, each with a mask for segmentation."""

    mask_paths: np.ndarray  # [N], as bytes
    coding: Coding = field(default_factory=Coding)
    upright: bool | None = None
    class_pixels: list[int] = field(default_factory=list)  # how many each has, in all the masks
    black_and_white: bool | None = False  # since `read` gives class numbers

    def read(self, index: int) -> dict[str, bytes | np.ndarray]:  # type: ignore[override]
        image = read_file(self.name(index))
        try:
            picture = read_header(read_file(self.mask_path(index)))
            is_tagged = orientation_of(picture) > 1  # before decoding, which turns a TIFF
            mask = self.coding.numbers(self.coding.values(picture), len(self.classes))
        except (OSError, ValueError) as error:  # or the healthy image would be blamed
            raise ValueError(f"{self.mask_path(index)}: {error}") from error
        # A mask of its photo's stored size is turned with it later, so it must lie as that does.
        if is_tagged or (self.upright and drawn_on(mask.shape, geometry_of(image)) == "either"):
            turn = geometry_of(image)[2]
            mask = turned(turned(mask, orientation_of(picture)), UNDO.get(turn, turn))
        return {"image": image, "mask": mask}

    def mask_path(self, index: int) -> str:
        return os.fsdecode(self.mask_paths[index])

    def headers(self, index: int) -> tuple[Image, Geometry | None]:
        """Open a sample's mask. Return it, with its image's geometry if the turn is in doubt."""
        picture = read_header(read_file(self.mask_path(index)))
        if self.upright is not None or orientation_of(picture) > 1:
            return picture, None
        with suppress(Exception):  # A TIFF may have its tags at the end, so it is read whole.
            if not (start := read_file(self.name(index), 0, HEADER_BYTES)).startswith(TIFF):
                return picture, geometry_of(start)
        return picture, geometry_of(read_file(self.name(index)))


@keys.checked
def splits(
    root: Path,
    classes: list[str] | None,
    training: bool,
    images: keys.Text = "SPLIT/images/NAME.*",
    masks: keys.Text = "SPLIT/masks/NAME.*",
    lists: keys.Text | None = None,
    ignore_index: Value | list[Value] | None = None,
    threshold: Annotated[Value, Field(ge=1)] | None = None,
    palette: Palette | Literal[False] | None = None,
    ignore_colour: Colour | None = None,
    alpha: bool | None = None,
    black_and_white: bool | None = None,
    upright: bool | None = None,
    holdout: keys.Holdout = 0.1,
    train_split: SplitKey = None,
    val_split: SplitKey = None,
    test_split: SplitKey = None,
) -> Splits:
    """Return the sources of images with masks, by split. conf/data/masks.yaml explains the keys."""
    if root.absolute() == DEMO.absolute():
        create_once(root, resolve_name(DRAW_DEMO))
    given = ignore_index if isinstance(ignore_index, list) else [ignore_index]
    ignored = sorted({value for value in given if value is not None and value >= 0})
    if ignore_colour and not palette:
        raise UserError("data.ignore_colour is for masks in colours, and needs data.palette.")
    if palette and (ignored or threshold):
        raise UserError("data.palette takes data.ignore_colour, not ignore_index or threshold.")
    if palette:
        classes = classes or [str(number) for number in range(len(palette))]
        if len(classes) != len(palette):
            raise UserError(f"data.palette has {len(palette)} colours, for {len(classes)} classes.")
        if ignore_colour:
            palette, ignored = [*palette, ignore_colour], [len(palette)]
    if threshold and classes and len(classes) != 2:
        raise UserError(f"data.threshold makes two classes, and there are {len(classes)}.")
    coding = Coding(
        tuple(map(tuple, palette or [])), tuple(ignored), threshold, alpha, black_and_white
    )

    found = find(root, images, masks, lists, training, (train_split, val_split, test_split))
    if is_held_out := "val" not in found:
        found.update(divide(found["train"], holdout_by_name(found["train"], holdout)))
        val = found["val"]  # A checkpoint lists the held-out files by their names from the root.
        names = Names(val.name(index).removeprefix(f"{root}/") for index in range(len(val)))
        found["val"] = replace(val, folder=str(root), names=names)
    for source in found.values():
        source.coding, source.classes, source.upright = coding, classes or [], upright
    settle(found, is_held_out, by_index=palette is False)
    return found


def find(
    root: Path, images: str, masks: str, lists: str | None, training: bool, choice: Choice
) -> Splits:
    """Return the sources of the splits that the patterns find, with no holdout yet."""
    require_folder(root)
    pairs = Pairs(root, images, masks, lists)
    in_folders = images.startswith("SPLIT/") and masks.startswith("SPLIT/") and not lists
    if in_folders and (choice[0] == WHOLE or not any(map(role_of, pairs.parts))):
        inside = Pairs(root, images.removeprefix("SPLIT/"), masks.removeprefix("SPLIT/"), None)
        if inside.images and inside.masks:  # The root is itself such a folder.
            source = source_of(root, root, inside.of_part(""))
            parts = in_paths(source.names, choice)  # as in images/val/0.jpg
            found = decide_rows(parts, root, training, choice)
            found.fill(source, found.of_rows(parts, len(source)))
            return found
    if not pairs.images or not pairs.masks:
        pairs.of_part("")  # which shows what there is

    empty = filter(is_usual, subfolders(root)) if in_folders else ()  # refused, not overlooked
    found = decide([*pairs.parts, *empty], root, training, choice)
    for split, parts in found.wanted.items():
        parts = (pairs.parts or [""]) if parts == [WHOLE] else parts
        folder = root / parts[0] if in_folders and len(parts) == 1 else root
        paths = dict.fromkeys(pair for part in parts for pair in pairs.of_part(part))
        found[split] = source_of(root, folder, list(paths))
    if lists and len(found) == 2 and (both := {*found["train"].names} & {*found["val"].names}):
        raise UserError(f"data.lists puts {min(both)} in both training and validation.")
    return found


def source_of(root: Path, folder: Path, paths: list[tuple[str, str]]) -> WithMasks:
    """Return a source of images and masks under `root`, with the images named from `folder`."""
    prefix = "" if folder == root else f"{folder.name}/"
    names = Names(image.removeprefix(prefix) for image, _ in paths)
    mask_paths = np.array([os.fsencode(os.path.join(root, mask)) for _, mask in paths])
    return WithMasks(str(folder), names, None, [], mask_paths)


def settle(found: Splits, is_held_out: bool, by_index: bool) -> None:
    """Check all the masks as one set, and give each source what they tell: see mask_survey.py."""
    first = next(iter(found.values()))
    log.info(f"Checking the {sum(map(len, found.values())):,} masks.")
    surveys = {split: survey(s, s.headers, s.coding, range(len(s))) for split, s in found.items()}
    whole = sum(surveys.values(), Survey())
    coding = whole.settle(first.coding, len(first.classes), by_index)
    upright = whole.are_upright() if first.upright is None else first.upright
    if not whole.pixels:
        refuse_unreadable(first)

    in_use = (whole if is_held_out else next(iter(surveys.values()))).count_classes(coding)
    has_two = coding.threshold or coding.black_and_white
    kept = (value for value in count() if has_two or value not in coding.ignore_index)
    classes = first.classes or [str(value) for value in islice(kept, in_use)]
    left_out = [value for value in coding.ignore_index if value < len(classes)]
    if found.training and left_out and not has_two and len(classes) == in_use + len(left_out):
        raise UserError(
            f"data.classes has {len(classes)} names, and the masks have {in_use} classes beside "
            f"data.ignore_index. Take {classes[left_out[0]]} and any other ignored name out of it."
        )
    for split, source in found.items():
        source.coding, source.classes, source.upright = coding, classes, upright
        source.inferred = {"black_and_white": coding.black_and_white, "upright": upright}
        source.class_pixels = surveys[split].by_class(coding, len(classes))
        surveys[split].refuse_one_class(coding, len(classes))


def refuse_unreadable(source: WithMasks) -> None:
    """Raise the first mask's error as a UserError, where no mask gave any value."""
    try:
        source.read(0)
    except Exception as error:
        raise UserError(f"No mask can be read. {source.name(0)}: {error}.") from error
