"""Creating a data set on first use, when several ranks or runs may want it at the same moment."""

import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


def create_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """One process fills the folder while the others wait. It appears whole, or not at all."""
    if is_filled(folder):
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if not is_filled(folder):
            partial = folder.with_name(f".{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)  # left by a run that was killed
            partial.mkdir()
            fill(partial)
            partial.replace(folder)


def is_filled(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())
