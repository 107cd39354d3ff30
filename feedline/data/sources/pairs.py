"""Finds images and their masks by the patterns in data.images, data.masks and data.lists."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path

from feedline.data.images.formats import EXTENSIONS
from feedline.data.sources.classes import read_text
from feedline.data.sources.index import Listing, composed, few, is_clutter
from feedline.data.sources.splits import NoLabels
from feedline.errors import UserError

WILDCARDS = {"SPLIT": "(?P<SPLIT>[^/]+?)", "NAME": "(?P<NAME>.+)", "*": "[^/]*?"}
WILDCARD = re.compile(r"(SPLIT|NAME|\*)")

Found = dict[str, dict[str, list[str]]]  # paths, by SPLIT and then by NAME. "" is no SPLIT


class Pairs:
    """The files under `root` that the patterns match."""

    def __init__(self, root: Path, images: str, masks: str, lists: str | None) -> None:
        self.root, self.patterns = root, (images, masks)
        for key, pattern in ("images", images), ("masks", masks):
            if "NAME" not in pattern:
                raise UserError(f"data.{key}={pattern} needs NAME, for what a pair's names share.")
        # A file that fits both, as a_mask.png fits NAME.* and NAME_mask.png, is the stricter one's.
        are_stricter = len(WILDCARD.sub("", masks)) > len(WILDCARD.sub("", images))
        self.images = matching(root, images, EXTENSIONS, unless=masks if are_stricter else "")
        self.masks = matching(root, masks, EXTENSIONS, unless="" if are_stricter else images)
        self.lists = matching(root, lists, ("",)) if lists else {}
        if lists and not self.lists:
            raise UserError(f"data.lists={lists} matches no file. {self.examples()}")
        self.parts = sorted((self.lists or self.images).keys() - {""})

    def of_part(self, part: str) -> list[tuple[str, str]]:
        """Return the paths of a part's images and masks. Every image must have its mask."""
        images, masks = (each.get(part) or each.get("", {}) for each in (self.images, self.masks))
        names = list(self.listed(part, images) if self.lists else images)
        if not any(name in images and name in masks for name in names):
            raise NoLabels(
                f"No image{f' of {part}' * bool(part)} has a mask: data.images={self.patterns[0]} "
                f"matches {len(images):,} files, and data.masks={self.patterns[1]} {len(masks):,}. "
                f"{self.examples()}\nSet those two keys to such paths, with SPLIT for the split, "
                "NAME for what an image and its mask share, and * for anything else. "
                "docs/segmentation.md has them for well-known sets."
            )
        if absent := [name for name in names if name not in images]:
            raise UserError(f"data.lists has {few(absent)}, which data.images does not find.")
        if lonely := [name for name in names if name not in masks]:
            needed = self.patterns[1].replace("SPLIT", part).replace("NAME", lonely[0])
            raise UserError(
                f"{len(lonely):,} image(s) have no mask. {self.root / images[lonely[0]][0]} needs "
                f"{needed}. To use only some images, list their names in a file, for data.lists."
            )
        return [(self.only(images[name]), self.only(masks[name], ".png")) for name in names]

    def listed(self, part: str, known: dict[str, list[str]]) -> dict[str, None]:
        """Return the names in a part's list. A line may also begin with one, or with a path."""
        names: dict[str, None] = {}
        for path in (path for paths in self.lists.get(part, {}).values() for path in paths):
            for line in filter(None, map(str.strip, read_text(self.root / path).splitlines())):
                forms = line, os.path.splitext(line)[0], line.split()[0], Path(line.split()[0]).stem
                names[next((form for form in forms if form in known), line)] = None
        return names

    def only(self, paths: list[str], preferred: str = "\0") -> str:
        """Return the one file that has a NAME, or the one with the `preferred` extension."""
        paths = [path for path in paths if path.lower().endswith(preferred)] or paths
        if paths[1:]:
            raise UserError(
                f"In {self.root}, {few(paths)} have the same NAME. Keep one, or make data.images "
                "and data.masks tell them apart."
            )
        return paths[0]

    def examples(self) -> str:
        """Name a few files under the root, from different folders."""

        def walk() -> Iterator[str]:
            for folder, inside, files in os.walk(self.root, followlinks=True):
                files = sorted(name for name in files if not is_clutter(name))
                inside[:] = sorted(name for name in inside if not is_clutter(name))[:6]
                yield " and ".join(
                    os.path.relpath(f"{folder}/{name}", self.root) for name in files[:2]
                )

        found = list(islice(filter(None, islice(walk(), 1000)), 12))
        return (
            "\n  ".join([f"{self.root} has, for example:", *found])
            if found
            else f"{self.root} is empty."
        )


def matching(root: Path, pattern: str, extensions: tuple[str, ...], unless: str = "") -> Found:
    """Return the files that match a pattern, but not `unless`, always in the same order."""
    folders = takewhile(lambda piece: "NAME" not in piece, pattern.split("/")[:-1])
    above = "".join(f"{'*'.join(map(glob.escape, WILDCARD.split(each)[::2]))}/" for each in folders)
    wanted, unwanted = as_regex(pattern), as_regex(unless)
    found: Found = defaultdict(lambda: defaultdict(list))
    for folder in sorted(glob.glob(above, root_dir=root)) if above else [""]:
        if is_clutter(Path(folder).name) and Path(folder).name != "..":
            continue
        for path in Listing(extensions).walk(root / folder, folder):
            if (match := wanted.fullmatch(composed(path))) and not unwanted.fullmatch(
                composed(path)
            ):
                words = match.groupdict()
                found[words.get("SPLIT", "")][words.get("NAME", "")].append(path)
    return found


def as_regex(pattern: str) -> re.Pattern[str]:
    """Translate a pattern. NAME may span folders, and the extension may be in either case."""
    stem, extension = os.path.splitext(composed(pattern))
    text = ""
    for piece in WILDCARD.split(stem):
        is_repeat = piece in ("SPLIT", "NAME") and WILDCARDS[piece] in text
        text += f"(?P={piece})" if is_repeat else WILDCARDS.get(piece, re.escape(piece))
    return re.compile(text + f"(?i:{re.escape(extension).replace(re.escape('*'), '[^/.]*')})")
