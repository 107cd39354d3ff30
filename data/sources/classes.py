"""Class names: from a file that lists them, or made up for labels that are bare numbers."""

from collections import Counter
from pathlib import Path
from unicodedata import normalize

import charset_normalizer

from feedline.data.sources.layout import few
from feedline.errors import UserError

ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # the first that fits
MAX_CLASSES = 1_000_000


def read_text(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    # Every reading that is valid, however odd it looks: a table is not prose.
    readings = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=1e9)
    text = str(min(readings, key=lambda each: ENCODINGS.index(each.encoding), default=""))
    if not text.strip() or "\0" in text:
        raise UserError(f"{path} is empty, or is not text. Save it as CSV or plain text, in UTF-8.")
    return normalize("NFC", text)


def read_classes(path: Path) -> list[str]:
    classes = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise UserError(f"{path} lists a class more than once: {few(repeated)}.")
    return classes


def numbered_classes(largest: int, where: Path) -> list[str]:
    """Names for classes that have only numbers."""
    if largest >= MAX_CLASSES:
        raise UserError(f"{where} has class number {largest:,}; the limit is {MAX_CLASSES - 1:,}.")
    return [str(number) for number in range(max(largest, 0) + 1)]


def numbers_disagree(classes: list[str]) -> bool:
    """Whether the names are numbers, but not their own labels. As text, 10 sorts before 2."""
    return all(map(str.isdecimal, classes)) and list(map(int, classes)) != list(range(len(classes)))


def refuse_unclear_numbers(classes: list[str], where: str, remedy: str) -> None:
    """For labels that are bare numbers, and `classes` that come from elsewhere."""
    if numbers_disagree(classes):
        raise UserError(
            f"The classes are named {few(classes)}, so a number in {where} could be a name, or a "
            f"place in that list. {remedy}"
        )


def check_label(label: int, classes: list[str]) -> None:
    if not 0 <= label < len(classes):
        raise ValueError(f"its class is {label}, but the classes are 0 to {len(classes) - 1}")
