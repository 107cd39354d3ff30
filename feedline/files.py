"""Writing files and folders that are never half there, whenever the process is killed."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from feedline.errors import UserError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A hidden path to make a file or a folder at. It becomes `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.partial")
    remove(partial)  # a process that was killed may have left one
    try:
        yield partial
        partial.replace(path)
    finally:
        remove(partial)


def write_atomically(path: Path, content: bytes) -> None:
    with writing(path), atomic(path) as partial, open(partial, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def create_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """One process fills the folder, while any others that want it wait."""
    if not is_filled(folder):
        with lock_for(folder):
            if not is_filled(folder):
                with atomic(folder) as partial:
                    partial.mkdir()
                    fill(partial)


def lock_for(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))


def is_filled(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk, or a folder that is not ours, into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. What was saved before is whole. "
            "Make room, or choose another folder."
        ) from error
