"""Reads class names from a file that lists them, or makes them up for bare class numbers."""

import codecs
import csv
import re
from collections import Counter
from pathlib import Path
from unicodedata import normalize

import webencodings

from feedline.data.sources.index import few
from feedline.errors import UserError

ENCODINGS = "cp1252 (Western), cp1251 (Cyrillic), cp932 (Japanese) or gbk (Chinese)"
SAVE_AS = "Save it as CSV or plain text in UTF-8, or set data.encoding, for example to"
MAX_CLASSES = 1_000_000
DELIMITERS = {".csv": ",;", ".tsv": "\t"}  # in any other file, these may be part of a name
HEADING = re.compile(r"((class|label|category)(e?s)?[ _]?)?(names?)?", re.IGNORECASE)


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return a text file's content, in Unicode's NFC form.

    A byte order mark settles the encoding. No other is guessed, since a guess garbles names.
    """
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    encoding = encoding or "utf-8"
    try:
        codec = webencodings.Encoding(encoding, codecs.lookup(encoding))
        text, _ = webencodings.decode(path.read_bytes(), codec, errors="strict")
    except LookupError:
        raise UserError(f"data.encoding={encoding} is not known. Try {ENCODINGS}.") from None
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise UserError(
            f"{path} is not {error.encoding} text: line {line} holds "
            f"{error.object.splitlines()[line - 1]!r:.80}.\n{SAVE_AS} {ENCODINGS}."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path} is not text: line {line} has a zero byte.\n{SAVE_AS} utf-16-le.")
    if not text.strip():
        raise UserError(f"{path} is empty.")
    return normalize("NFC", text)


def read_classes(path: Path, encoding: str | None = None) -> list[str]:
    """Return the class names that a file lists, one on each line."""
    classes = [line.strip() for line in read_text(path, encoding).splitlines() if line.strip()]
    if classes[0].replace(" ", "") == "PixelValue,Class":  # Roboflow's list, for masks
        values, _, names = zip(*(line.partition(",") for line in classes[1:] or [""]))
        if values in (tuple(map(str, range(k, k + len(values)))) for k in (0, 1)):
            return [name.strip() for name in names]
    if is_table(classes, DELIMITERS.get(path.suffix.lower(), "")):
        raise UserError(
            f"{path} is a table that begins with {classes[0]!r:.60}, not a list of classes. "
            "data.classes takes one name on each line, with no header.\n"
            "If it has the images' labels, as Roboflow's _classes.csv does, leave data.classes out "
            "and use data=table task=classification, or task=multilabel."
        )
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise UserError(f"{path} lists a class more than once: {few(repeated)}.")
    return classes


def is_table(lines: list[str], delimiters: str) -> bool:
    """Return whether the lines have a header, or all have several cells."""
    return any(
        HEADING.fullmatch(lines[0].strip('"'))
        or all(len(cells) > 1 for cells in csv.reader(lines, delimiter=delimiter))
        for delimiter in delimiters
    )


def numbered_classes(largest: int, where: Path) -> list[str]:
    """Return the names "0" to `largest`, for classes that have only numbers."""
    if largest >= MAX_CLASSES:
        raise UserError(f"{where} has class number {largest:,}; the limit is {MAX_CLASSES - 1:,}.")
    return [str(number) for number in range(max(largest, 0) + 1)]


def numbers_disagree(classes: list[str]) -> bool:
    """Return whether the names are numbers, but not their own labels, as when 10 sorts before 2."""
    return all(map(str.isdecimal, classes)) and list(map(int, classes)) != list(range(len(classes)))


def refuse_unclear_numbers(classes: list[str], where: str, remedy: str) -> None:
    """Refuse if a bare number in the data could be a class's name, or its place in `classes`."""
    if numbers_disagree(classes):
        raise UserError(
            f"The classes are named {few(classes)}, so a number in {where} could be a name, or a "
            f"place in that list. {remedy}"
        )


def check_label(label: int, classes: list[str]) -> None:
    """Raise ValueError, which marks the sample as bad, if its label is not a class's."""
    if not 0 <= label < len(classes):
        raise ValueError(f"its class is {label}, but the classes are 0 to {len(classes) - 1}")
