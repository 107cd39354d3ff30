"""Writing files and folders that are never half there, whenever the process is killed."""

import os
import re
import secrets
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock

from feedline.errors import UserError

HOST = socket.gethostname()


@contextmanager
def atomic(path: Path, resume: bool = False) -> Iterator[Path]:
    """Yield a hidden path to make a file or a folder at. It becomes `path` if all goes well.

    Each writer has its own, since a lock may hold on one machine only. A finished folder is never
    replaced. With `resume`, a file starts as an earlier attempt left it.
    """
    partial = path.with_name(f".{HOST}@{os.getpid()}@{secrets.token_hex(4)}.{path.name}.partial")
    others, before = partials_of(path), inode_of(path)
    for abandoned in filter(others.get, others):
        with suppress(OSError):  # another writer may have taken it
            abandoned.replace(partial) if resume else remove(abandoned)
    try:
        yield partial
        if not is_filled(path):
            partial.replace(path)
    except BaseException as error:
        if resume and partial.exists():
            partial.replace(path.with_name(f".{path.name}.partial"))
        # A writer that finishes first removes the others' work, and their job is done too.
        if inode_of(path) == before or not isinstance(error, Exception):
            raise
    finally:
        remove(partial)
    for other in others:
        remove(other)


def partials_of(path: Path) -> dict[Path, bool]:
    """Find other writers' unfinished copies of `path`, each with whether it is abandoned."""
    pattern = re.compile(rf"\.(?:(.+)@(\d+)@\w+\.)?{re.escape(path.name)}\.partial")
    partials = {}
    for other in path.parent.glob(".*.partial"):
        if found := pattern.fullmatch(other.name):
            host, pid = found.groups()
            partials[other] = not host or (host == HOST and not psutil.pid_exists(int(pid)))
    return partials


def inode_of(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None


def write_atomically(path: Path, content: bytes) -> None:
    write_together({path: content})


def write_together(files: dict[Path, bytes]) -> None:
    """Write all the files under hidden names, and only then put each in its place, in order."""
    with ExitStack() as pending:
        for path, content in reversed(files.items()):
            pending.enter_context(writing(path))
            with open(pending.enter_context(atomic(path)), "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())


def create_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """Have one process fill the folder, while any others that want it wait."""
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
        shutil.rmtree(path, ignore_errors=True)  # its writer may still be adding to it
    else:
        path.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk, or a folder that is not ours, into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. What was saved before is whole. "
            "Make room, or choose another folder."
        ) from error
