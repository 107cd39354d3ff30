"""Checks masks as a set, before training. Each may look right alone, and yet mislead a run."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline import machine, world
from feedline.data import masks
from feedline.data.masks import IGNORE, IN_COLOURS, SOFT, Coding, Geometry, NeedsKey
from feedline.data.samples import ignoring_bad_files
from feedline.data.sources import Source
from feedline.data.sources.index import few
from feedline.data.sources.splits import NoLabels
from feedline.errors import UserError

MOST_FOUND = 200  # classes. Values beyond that are more likely the gray of soft edges
MOST_THIN = 16  # classes that may all lie only along the edges of two others
MOST_LISTED = 64  # colours or gray levels, in the advice for data.palette


@dataclass
class Survey:
    """What some masks hold. Its size does not grow with their number."""

    pixels: Counter[int] = field(default_factory=Counter)  # by stored value
    files: Counter[int | str] = field(default_factory=Counter)  # that have a value, or a trait
    examples: dict[int | str, str] = field(default_factory=dict)  # a sample, for each of those
    colours: dict[tuple[int, Any], str] = field(default_factory=dict)  # one, by index and colour
    threshold: int = 0  # halfway between the levels on either side of the strongest soft edge

    def __add__(self, other: "Survey") -> "Survey":
        pixels, files = self.pixels + other.pixels, self.files + other.files
        colours = self.colours if len(self.colours) > 1000 else other.colours | self.colours
        threshold = max(self.threshold, other.threshold)
        return Survey(pixels, files, other.examples | self.examples, colours, threshold)

    def note(self, trait: int | str, example: str) -> None:
        self.files[trait], self.examples[trait] = 1, example

    def look_at(self, name: str, mask: Any, image: Geometry | None, coding: Coding) -> None:
        """Record one mask: a Pillow image or an array. `image` is None if its turn is known."""
        try:
            levels = values = coding.values(mask)
        except NeedsKey as error:
            if str(error) != IN_COLOURS:
                return self.note("unread", f"{name}: {error}")
            colours = mask.convert("RGB").getcolors(MOST_LISTED) or []
            self.colours = {(-1, colour): name for _, colour in colours}
            self.note("in colours" if colours else "many colours", name)
            return self.look_at_edges(name, np.asarray(mask.convert("L")))
        counts = np.bincount(values.ravel())
        self.pixels.update({int(value): int(counts[value]) for value in counts.nonzero()[0]})
        self.note("read", name)
        for value in self.pixels:
            self.note(value, name)
        if masks.is_black_and_white(self.pixels.keys() - coding.ignore_index):
            self.note("black and white", name)
        if image and (form := masks.drawn_on(values.shape, image)):
            self.note(form, name)
        if masks.is_indexed(mask) and not (coding.palette or coding.threshold or coding.alpha):
            shown = np.resize(mask.getpalette(), (256, 3))
            self.colours = {(value, tuple(shown[value].tolist())): name for value in self.pixels}
            levels = np.asarray(mask.convert("RGBA").convert("L"))
        return self.look_at_edges(name, levels) if len(self.pixels) > 2 else None

    def look_at_edges(self, name: str, levels: np.ndarray) -> None:
        """Note whether the levels between the two extremes fill areas, or only line their edges."""
        inner, low, high = levels[:-1, :-1], int(levels.min()), int(levels.max())
        flat = (inner == levels[1:, :-1]) & (inner == levels[:-1, 1:])
        if (between := (inner > low) & (inner < high)).any() and not between.all():
            is_soft = flat[between].mean() < 0.3 < flat[~between].mean()
            self.note("soft" if is_soft else "sharp", name)
            self.threshold = (low + high + 1) // 2 if is_soft else 0

    def settle(self, coding: Coding, classes: int, by_index: bool = False) -> Coding:
        """Return `coding` with what the masks tell of it, or refuse them if they need a key.

        `classes` is 0 if their number is unknown. `by_index` lets their palettes differ.
        """
        if "unread" in self.files:
            raise UserError(f"{self.examples['unread']}.")
        if name := self.examples.get("many colours") or self.examples.get("in colours"):
            self.refuse_colours(f"The mask of {name} is in colours.")
        shown: dict[int, str] = {}
        for (index, _), name in self.colours.items():
            if shown.setdefault(index, name) != name and not by_index:
                self.refuse_colours(
                    f"The masks of {shown[index]} and {name} give index {index} different colours.",
                    "If the indices are the classes all the same, add data.palette=false.",
                )
        if coding.palette or coding.threshold:
            return replace(coding, black_and_white=None)
        values = self.pixels.keys() - coding.ignore_index
        is_open = coding.black_and_white is None and classes <= 2
        if is_open and masks.is_black_and_white(values):
            return replace(coding, black_and_white=True)
        self.check_values(coding, classes)
        if is_open and "black and white" in self.files:
            raise UserError(
                f"The mask of {self.examples['black and white']} has only 0 and 255, and that of "
                f"{self.examples[min(values - {0})]} has other values. {masks.UNCLEAR}."
            )
        return coding

    def check_values(self, coding: Coding, classes: int) -> None:
        """Refuse values that cannot be class numbers. A few odd masks are only bad files."""
        used = sorted(self.pixels.keys() - {*coding.ignore_index, IGNORE})
        are_levels = self.count_classes(coding) > min(2 * len(used), MOST_FOUND) and bool(used)
        classes = 2 if coding.black_and_white else classes
        strange = [value for value in used if masks.table_of(coding, classes)[value] < 0]
        if classes and all(self.files[each] <= max(1, self.files["read"] / 10) for each in strange):
            return
        if are_levels or len(used) > MOST_THIN:
            self.refuse_soft_edges()
        if are_levels and (not classes or len(self.pixels) <= classes):
            self.refuse_colours(
                f"The masks have the values {few(list(map(str, used)))}, up to {used[-1]}, which "
                "look like gray levels.",
                "If they are class numbers, name them all in data.classes, and list any that mean "
                "no label in data.ignore_index.",
            )
        if classes:
            raise UserError(f"{self.examples[strange[0]]}: {coding.not_a_class(strange, classes)}.")

    def refuse_soft_edges(self) -> None:
        if self.files["soft"] > self.files["sharp"]:
            advice = SOFT.format(self.threshold)
            raise UserError(f"The mask of {self.examples['soft']} has soft edges. {advice}.")

    def refuse_colours(self, fault: str, otherwise: str = "") -> None:
        """Raise the `fault`, with the palette that would read the masks, if there is one."""
        self.refuse_soft_edges()
        grays = self.pixels.keys() - {index for index, _ in self.colours}
        colours = {colour for _, colour in self.colours} | {(level,) * 3 for level in grays}
        palette = str([list(colour) for colour in sorted(colours)]).replace(" ", "")
        advice = f"If each is a class, list them in the classes' order: 'data.palette={palette}'"
        if len(colours) > MOST_LISTED or "many colours" in self.files or max(colours)[0] > 255:
            advice = f"{SOFT.format(128)}. For cut-outs, add data.alpha=true."
        raise UserError(f"{fault}\n{advice}\n{otherwise}".strip())

    def are_upright(self) -> bool | None:
        """Return whether the masks were drawn on upright photos, if the sizes of some tell."""
        told = {form == "upright" for form in ("upright", "stored") if form in self.files}
        if len(told) != 1 and "either" in self.files:
            raise UserError(
                f"{self.examples['either']} has an EXIF orientation, and the sizes of the masks do "
                "not tell whether they were drawn before or after that turn. Add data.upright=true "
                "if they fit the photos as a viewer shows them, or else data.upright=false."
            )
        return told.pop() if len(told) == 1 else None

    def count_classes(self, coding: Coding) -> int:
        """Return how many classes the masks have, if none comes after the last that they use."""
        if coding.threshold or coding.black_and_white:
            return 2
        last = max(self.pixels.keys() - {*coding.ignore_index, IGNORE}, default=0)
        return last + 1 - sum(value < last for value in coding.ignore_index)

    def by_class(self, coding: Coding, classes: int) -> list[int]:
        """Return the number of each class's pixels."""
        table, counts = masks.table_of(coding, classes), Counter[int]()
        for value, pixels in self.pixels.items():
            counts[table[value]] += pixels
        return [counts[number] for number in range(classes)]

    def refuse_one_class(self, coding: Coding, classes: int) -> None:
        """Refuse masks on which any model that always says the same would score 100."""
        if self.pixels and np.count_nonzero(self.by_class(coding, classes)) < 2:
            raise NoLabels(
                f"The masks of {self.examples['read']} and the rest of its split have no more than "
                f"one class. Their values are {few(list(map(str, sorted(self.pixels))))}. Check "
                "data.masks, and any data.threshold, data.ignore_index, data.alpha or data.holdout."
            )


def survey(
    source: Source,
    read: Callable[[int], tuple[Any, Geometry | None]],
    coding: Coding,
    indices: Sequence[int],
) -> Survey:
    """Look at some samples' masks. `read` gives one, and its image's geometry.

    All ranks must call it. They share the work, and each gets the whole result.
    """

    def look_at(index: int) -> Survey:
        found = Survey()
        with ignoring_bad_files():
            found.look_at(source.name(index), *read(index), coding)
        return found

    total, mine = Survey(), indices[world.rank() :: world.size()]
    with ThreadPoolExecutor(machine.cores_per_rank()) as threads:
        each = threads.map if source.thread_safe and not source.needs_seeding else map
        for start in range(0, len(mine), 256):  # so that few results wait in memory
            total = sum(each(look_at, mine[start : start + 256]), total)
    return sum(world.gather(total), Survey())
