"""The part that each sample or file is in, as its path states it."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache
from os.path import commonpath
from pathlib import Path

from feedline.data.sources.folder_faults import no_files, require_folder
from feedline.data.sources.index import Listing
from feedline.data.sources.splits import ROLES, Choice, as_list, is_usual, role_of

NUMBERING = re.compile(r"-\d+-of-\d+.*|(^|[\W_])\d+(?![a-zA-Z\d])|\d+$")
ANY_ROLE = re.compile("|".join(ROLES))


def in_paths(paths: Iterable[str], choice: Choice, classes: Collection[str] = ()) -> list[str]:
    """Each image's part, as in train/0.jpg or test_0.jpg; or [], if the paths state no split.

    A class may be named train, and a file test.jpg, so one such word is not enough.
    """
    paths, is_named = list(paths), any(map(as_list, choice))
    if not is_named and not ANY_ROLE.search("/".join(paths).lower()):
        return []  # the quick way
    counts = Counter(parts := parts_of(paths, {name.casefold() for name in classes}))
    roles = {name: role for name in counts if (role := role_of(name))}
    apart = {name for name, role in roles.items() if role != "train"}
    plain = set(filter(is_usual, apart))
    telling = set(filter(is_usual, counts)) if len(counts) > 1 else plain  # as a folder's name
    if any(f"{part}/" in path for part, path in zip(parts, paths) if part in telling):
        return parts
    mostly = 2 * sum(counts[name] for name in roles) > len(parts)
    stated = mostly and (plain or (apart and "train" in roles.values()))
    return parts if stated or (is_named and len(counts) > 1) else []


def in_file_names(paths: Iterable[str], choice: Choice) -> list[str]:
    """The same for files of many samples, such as train/0.tar or data/id_val-00-of-04.parquet."""
    parts = parts_of(list(paths), set())
    return parts if any(map(role_of, set(parts))) or any(map(as_list, choice)) else []


def files_in(root: Path, extensions: tuple[str, ...]) -> list[str]:
    require_folder(root)
    if not (names := list(Listing(extensions, spell=str).walk(root))):
        raise no_files(root, extensions)
    return names


def parts_of(paths: list[str], classes: set[str]) -> list[str]:
    """In each path, the outermost name that suggests a role; or else just the outermost name."""
    pieces = [path.rpartition("/") for path in paths]
    shared = commonpath({folder.lstrip("/") for folder, _, _ in pieces} or [""])

    def telling(names: Iterable[str]) -> str | None:
        return next((n for n in names if n.casefold() not in classes and role_of(n)), None)

    @cache
    def part(folder: str, stem: str) -> str:
        own = [*filter(None, folder.lstrip("/").removeprefix(shared).split("/")), stem]
        return telling(own) or ("" if own[0].casefold() in classes else own[0]) or "others"

    stems = (NUMBERING.sub("", name.rpartition(".")[0] or name) for _, _, name in pieces)
    parts = [part(piece[0], stem.strip("-_. ")) for piece, stem in zip(pieces, stems)]
    # The folders that all paths share count last, and not at all if they lie above data.root.
    above = telling(reversed(shared.split("/"))) if paths and paths[0][:1] != "/" else None
    divided = len({role_of(name) for name in set(parts)} - {None}) > 1
    return [above] * len(parts) if above and not divided else parts
