"""data=masks: ROOT/train/images/NAME.jpg with ROOT/train/masks/NAME.png, and likewise val/."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated

import numpy as np
from pydantic import Field

from feedline import keys, machine
from feedline.data.images.formats import EXTENSIONS
from feedline.data.masks import IGNORE, UNCLEAR, is_black_and_white, read_mask, values_in
from feedline.data.sources import SplitKey
from feedline.data.sources.folder import open_root
from feedline.data.sources.index import Files, Listing, Names, few, read_file, subfolders
from feedline.data.sources.splits import NoLabels, Splits
from feedline.errors import UserError
from feedline.files import create_once
from feedline.keys import Colour
from feedline.logs import log

DEMO = Path("datasets/demo_masks")  # the default data.root, which is drawn on first use
DRAW_DEMO = "feedline.data.sources.demo_masks:generate"  # in the template, so it is loaded by name
MOST_FOUND = 200  # classes. Values beyond that are more likely the gray of soft edges


@dataclass
class WithMasks(Files):
    """A source of image files, each with a mask for segmentation."""

    palette: list[list[int]] | None = None  # the classes' colours, and then any to ignore
    black_and_white: bool | None = None

    def read(self, index: int) -> dict[str, bytes | np.ndarray]:  # type: ignore[override]
        return {"image": read_file(self.name(index)), "mask": self.mask(index)}

    def mask(self, index: int) -> np.ndarray:
        """Return a sample's mask as [H, W] class numbers."""
        name = mask_name(self.names[index])
        try:
            content = read_file(f"{self.folder}/{name}")
        except FileNotFoundError:
            name = mask_name(self.names[index], ".PNG")
            content = read_file(f"{self.folder}/{name}")
        try:
            mask = read_mask(content, self.palette)
        except (OSError, ValueError) as error:  # or the healthy image would be blamed
            raise ValueError(f"{name}: {error}") from error
        return np.where(mask < len(self.classes), mask, IGNORE) if self.palette else mask

    def values(self, index: int) -> frozenset[int]:
        """Return the different values in a sample's mask, or none if it cannot be read."""
        with suppress(Exception):  # a bad file is reported when its batch comes
            return values_in(self.mask(index))
        return frozenset()


def mask_name(image_name: str, extension: str = ".png") -> str:
    """Return the name of an image's mask: masks/a.png for images/a.jpg."""
    return os.path.splitext(image_name.replace("images/", "masks/", 1))[0] + extension


@keys.checked
def splits(
    root: Path,
    classes: list[str] | None,
    training: bool,
    palette: Annotated[list[Colour], Field(min_length=2, max_length=255)] | None = None,
    ignore_colour: Colour | None = None,
    black_and_white: bool | None = None,
    holdout: keys.Holdout = 0.1,
    train_split: SplitKey = None,
    val_split: SplitKey = None,
    test_split: SplitKey = None,
) -> Splits:
    """Return the sources of images with masks, by split. conf/data/masks.yaml explains the keys."""
    if root.absolute() == DEMO.absolute():
        create_once(root, resolve_name(DRAW_DEMO))
    if palette and not classes:
        classes = [str(number) for number in range(len(palette))]
    if palette and classes and len(classes) != len(palette):
        raise UserError(f"data.palette has {len(palette)} colours, for {len(classes)} classes.")
    if ignore_colour and not palette:
        raise UserError("data.ignore_colour is for masks in colours, and needs data.palette.")
    colours = [*palette, ignore_colour] if palette and ignore_colour else palette
    if palette and black_and_white is None:
        black_and_white = False

    def index(folder: Path, _split: str, classes: list[str] | None) -> WithMasks:
        nonlocal black_and_white
        source = WithMasks(str(folder), images_with_masks(folder), None, classes or [], colours)
        if not source.classes:
            count, black_and_white = count_classes(source, black_and_white)
            source.classes = [str(number) for number in range(count)]
        return replace(
            source, black_and_white=black_and_white, inferred={"black_and_white": black_and_white}
        )

    choice = train_split, val_split, test_split
    return open_root(root, classes, training, choice, holdout, index)


def images_with_masks(folder: Path) -> Names:
    """Return the images' names, from `folder`, and refuse any that has no mask of its own."""
    for part in "images", "masks":
        if not (folder / part).is_dir():
            found = few(subfolders(folder)) or "no folder"
            raise NoLabels(f"{folder} needs the folders images/ and masks/, and has {found}.")
    images = [f"images/{name}" for name in Listing(EXTENSIONS).walk(folder / "images")]
    masks = {f"masks/{name}" for name in Listing(EXTENSIONS).walk(folder / "masks")}
    if not images:
        raise UserError(f"{folder}/images has no image files.")
    masks |= {name.removesuffix(".PNG") + ".png" for name in masks if name.endswith(".PNG")}
    if lonely := [name for name in images if mask_name(name) not in masks]:
        raise UserError(
            f"{len(lonely):,} image(s) have no mask. {folder / lonely[0]} needs "
            f"{mask_name(lonely[0])}, and masks/ has {few(sorted(masks)) or 'none'}."
        )
    if len({mask_name(name) for name in images}) < len(images):
        raise UserError(f"In {folder}/images, two files differ only in their extension. Keep one.")
    return Names(images)


def count_classes(source: WithMasks, black_and_white: bool | None) -> tuple[int, bool | None]:
    """Read every mask, and return the number of classes and the value of `black_and_white`."""
    log.info(f"Reading the masks in {source.folder} for their classes. data.classes spares this.")
    with ThreadPoolExecutor(machine.cores_per_rank()) as threads:
        examples = dict(zip(threads.map(source.values, range(len(source))), range(len(source))))
    if not (values := set[int]().union(*examples)):
        refuse_unreadable(source)
    if black_and_white or (black_and_white is None and is_black_and_white(values)):
        return 2, True
    if black_and_white is None and (unclear := next(filter(is_black_and_white, examples), None)):
        other = next(index for own, index in examples.items() if own - {0, IGNORE})
        raise UserError(
            f"Of the masks in {source.folder}, {mask_name(source.names[examples[unclear]])} has "
            f"only 0 and 255, and {mask_name(source.names[other])} has other values. {UNCLEAR}."
        )
    used = sorted(values - {IGNORE}) or [0]
    if used[-1] >= min(2 * len(used), MOST_FOUND):
        raise UserError(
            f"The masks in {source.folder} have the values {few(list(map(str, used)))}, up to "
            f"{used[-1]}, which look like gray levels. List each class's level in data.palette, as "
            "in [[0,0,0],[128,128,128]]. If they are class numbers, name them all in data.classes."
        )
    return used[-1] + 1, black_and_white


def refuse_unreadable(source: WithMasks) -> None:
    """Raise the first mask's error as a UserError, where no mask gave any value."""
    try:
        source.mask(0)
    except Exception as error:
        raise UserError(f"No mask can be read. {source.name(0)}: {error}.") from error
