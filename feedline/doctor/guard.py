"""Keeps the script from changing any file that was there, and removes those that it made.

The script may do as it likes with files that it made itself. If it writes to any other, it gets a
shadow copy in the doctor's folder. If it removes or replaces one, it is only told that this worked.
A file stops being the script's once another program replaces it, or writes to it.
"""

import errno
import fcntl
import hashlib
import os
import shutil
import signal
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from feedline.doctor import seccomp
from feedline.errors import UserError

T = TypeVar("T")
LARGEST_COPY = 2**30  # bytes
SQLITE_COMPANIONS = "-wal", "-journal"  # the endings of files that belong to a database
DEVICES = "/dev/", "/proc/", "/sys/"
SHARED_MEMORY = "/dev/shm/torch_", "/dev/shm/cuda."  # other files in /dev/shm may be the user's


class Guard:
    """Answers the script's calls that could change a file."""

    def __init__(self, folder: Path) -> None:
        """Keep the shadow copies in `folder`."""
        self.folder, self.has_ended = folder.resolve(), False
        self.made: set[Path] = set()
        self.stamps: dict[tuple[int, int], str] = {}  # by inode: how the script left each, if known
        self.being_written: deque[Path] = deque(maxlen=16)
        self.removed: set[Path] = set()  # as far as the script knows

    def start(self, popen: Callable[[], T]) -> T:
        """Call `popen` under the filter. That cannot be taken off, so it gets its own thread."""
        with ThreadPoolExecutor(1) as thread:
            try:
                listener = thread.submit(seccomp.install).result()
            except OSError as error:
                raise UserError(
                    "The doctor cannot keep the script from overwriting your files here. That "
                    f"needs seccomp, in Linux 5.9 or later, and {error.strerror}.\nPoint the "
                    "script's output at a scratch folder, and pass --unprotected."
                ) from None
            arguments = listener, self.decide, self.stamp_closed
            threading.Thread(target=seccomp.serve, args=arguments, daemon=True).start()
            return thread.submit(popen).result()

    def decide(self, call: seccomp.Call) -> seccomp.Answer:
        """Let a call go ahead, only pretend that it did, or name the file to open instead."""
        if self.has_ended:  # a process that has escaped would leave its files behind
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        if all(map(is_system_path, call.paths)):
            return True
        path = resolved(call.paths[0], follow=call.kind in ("open", "alter"))
        if path.is_relative_to(self.folder):
            return True
        if call.flags & os.O_TMPFILE == os.O_TMPFILE:  # programs then make one with a name
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        if call.kind == "rename":
            return self.rename(path, resolved(call.paths[1], follow=False))
        if not os.path.lexists(path):
            if call.flags & os.O_CREAT:
                path.touch(0o700, exist_ok=not call.flags & os.O_EXCL)  # here, to learn its inode
                self.made.add(path)
                return self.open_own(path)
            if call.kind == "create":
                self.made.add(path)
            return True
        if call.kind == "create":
            return path not in self.removed  # if it goes ahead, it fails, as the path exists
        if call.kind == "remove":
            return self.remove(path)
        # A hard link that the script made may lead to a file of the user's.
        if self.belongs_to_user(path) or (not path.is_dir() and path.stat().st_nlink > 1):
            return self.open(path, call.flags) if call.kind == "open" else False
        if not path.is_file() or call.flags & os.O_EXCL:
            return True
        if call.kind == "open":
            return self.open_own(path)
        self.stamps[inode(path)] = ""  # the call may change its time, and we see no end
        return True

    def open_own(self, path: Path) -> str:
        """Note that the script is writing to a file of its own, and return it to be opened."""
        self.stamps[inode(path)] = ""
        if path not in self.being_written:
            self.being_written.append(path)
        return str(path)

    def stamp_closed(self) -> None:
        """Note the state of each file that the script has finished writing."""
        for path in list(self.being_written):
            if not os.path.exists(path):
                self.being_written.remove(path)
                continue
            with suppress(OSError), open(path, "rb", buffering=0) as file:
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a lease's SIGIO would end us
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)  # fails while it has a writer
                self.being_written.remove(path)
                if inode(path) in self.stamps:
                    self.stamps[inode(path)] = size_and_mtime(path)

    def open(self, path: Path, flags: int) -> seccomp.Answer:
        """Return the shadow copy to open in place of a user's file, or True if none is needed."""
        if path.is_dir() or (flags & os.O_CREAT and flags & os.O_EXCL and path not in self.removed):
            return True  # neither can change it
        shadow = self.folder / hashlib.sha256(os.fsencode(path)).hexdigest()
        if flags & os.O_TRUNC or not flags & os.O_RDWR or path in self.removed:
            shadow.write_bytes(b"")  # the script will not read the old content
        elif not shadow.exists():
            if path.stat().st_size > LARGEST_COPY:
                print(f"feedline doctor: {path} is too large to copy. Open it only to read.")
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            shutil.copyfile(path, shadow)
            for ending in SQLITE_COMPANIONS:
                with suppress(FileNotFoundError):
                    shutil.copyfile(f"{path}{ending}", f"{shadow}{ending}")
        self.removed.discard(path)
        return str(shadow)

    def remove(self, path: Path) -> bool:
        """Return whether `path` may really be removed. If not, it only counts as gone."""
        if users := self.belongs_to_user(path):
            self.removed.add(path)
        return not users

    def rename(self, source: Path, target: Path) -> bool:
        """Return whether the renaming may go ahead. If not, make it seem to have happened."""
        source.lstat()  # raises the error that the call would give, if there is no such file
        is_folder = source.is_dir() and not source.is_symlink()
        if not is_folder and target.is_dir() and not target.is_symlink():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))  # mv relies on this
        if not self.remove(source):
            if not os.path.lexists(target):  # the script expects to find it there
                self.made.add(target)
                target.symlink_to(source)
            return False
        if self.belongs_to_user(target):
            (shutil.rmtree if is_folder else os.unlink)(source)
            return False
        for each in [source, *source.rglob("*")] if is_folder else [source]:
            self.made.add(target / each.relative_to(source))
        return True

    def belongs_to_user(self, path: Path) -> bool:
        """Return whether `path` holds data that the script did not make."""
        holds_data = path.is_symlink() or path.is_file() or path.is_dir()  # unlike a socket
        return holds_data and (path not in self.made or self.is_taken_over(path))

    def is_taken_over(self, path: Path) -> bool:
        """Return whether another program has put or changed a file where the script made one."""
        if path.is_symlink() or not path.is_file() or path.stat().st_nlink > 1:
            return False
        return self.stamps.get(inode(path)) not in ("", size_and_mtime(path))

    def clean_up(self) -> None:
        """Remove what the script made, but for what another program has written meanwhile."""
        self.has_ended = True
        for path in sorted(self.made, reverse=True):
            with suppress(OSError):
                is_same_place = path == resolved(str(path), follow=False)  # links may have changed
                if is_same_place and not self.is_taken_over(path):
                    (os.rmdir if path.is_dir() and not path.is_symlink() else os.unlink)(path)


def inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def size_and_mtime(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def is_system_path(path: str) -> bool:
    return path.startswith(SHARED_MEMORY if path.startswith("/dev/shm/") else DEVICES)


def resolved(name: str, follow: bool) -> Path:
    """Return the path with symbolic links resolved, but its last part only with `follow`."""
    path = Path(name)
    if follow:
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)
