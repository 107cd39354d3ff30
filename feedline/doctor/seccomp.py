"""Has Linux ask us about each system call that could change a file: see seccomp_unotify(2).

Every writer has to make these calls, whatever its language, and child processes inherit the filter.
Reading is not stopped, so data loads at its usual speed.
"""

import ctypes
import errno
import fcntl
import os
import platform
import re
import select
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

ON_ARM, ON_X86 = platform.machine() == "aarch64", platform.machine() == "x86_64"
# Each call's number on x86-64 and on ARM64, its kind, and which of its arguments are paths. A pair
# is a folder's descriptor and a path inside that folder, or a file's descriptor alone. An open's
# flags follow its path.
TABLE: list[tuple[int, int | None, str, list[tuple[int | None, int | None]]]] = [
    (2, None, "open", [(None, 0)]),
    (257, 56, "open", [(0, 1)]),  # openat
    (85, None, "creat", [(None, 0)]),
    (83, None, "create", [(None, 0)]),  # mkdir
    (258, 34, "create", [(0, 1)]),  # mkdirat
    (86, None, "create", [(None, 1)]),  # link
    (265, 37, "create", [(2, 3)]),  # linkat
    (88, None, "create", [(None, 1)]),  # symlink
    (266, 36, "create", [(1, 2)]),  # symlinkat
    (84, None, "remove", [(None, 0)]),  # rmdir
    (87, None, "remove", [(None, 0)]),  # unlink
    (263, 35, "remove", [(0, 1)]),  # unlinkat
    (82, None, "rename", [(None, 0), (None, 1)]),
    (264, 38, "rename", [(0, 1), (2, 3)]),  # renameat
    (316, 276, "rename", [(0, 1), (2, 3)]),  # renameat2
    (76, 45, "alter", [(None, 0)]),  # truncate
    (90, None, "alter", [(None, 0)]),  # chmod
    (268, 53, "alter", [(0, 1)]),  # fchmodat
    (452, 452, "alter", [(0, 1)]),  # fchmodat2
    (91, 52, "alter", [(0, None)]),  # fchmod
    (92, None, "alter", [(None, 0)]),  # chown
    (94, None, "alter", [(None, 0)]),  # lchown
    (260, 54, "alter", [(0, 1)]),  # fchownat
    (93, 55, "alter", [(0, None)]),  # fchown
    (188, 5, "alter", [(None, 0)]),  # setxattr
    (189, 6, "alter", [(None, 0)]),  # lsetxattr
    (190, 7, "alter", [(0, None)]),  # fsetxattr
    (197, 14, "alter", [(None, 0)]),  # removexattr
    (198, 15, "alter", [(None, 0)]),  # lremovexattr
    (199, 16, "alter", [(0, None)]),  # fremovexattr
    (280, 88, "alter", [(0, 1)]),  # utimensat
]
CALLS = {n: (kind, paths) for x86, arm, kind, paths in TABLE if (n := arm if ON_ARM else x86)}
SECCOMP, ARCHITECTURE = (277, 0xC00000B7) if ON_ARM else (317, 0xC000003E)
# openat2, io_uring_setup, setxattrat and removexattrat seem absent, so that those above are used.
HIDDEN = 437, 425, 463, 466
TICK = 50  # milliseconds
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# From linux/filter.h, linux/seccomp.h, linux/prctl.h and fcntl.h.
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
ALLOW, NOTIFY, ABSENT = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
SET_NO_NEW_PRIVS, SET_MODE_FILTER, SPEC_ALLOW, NEW_LISTENER, CONTINUE = 38, 1, 4, 8, 1
WAIT_KILLABLE_RECV = 32  # no signal interrupts a call that is being answered. From Linux 5.19
RECEIVE, SEND, ADD_FD = 0xC0502100, 0xC0182101, 0x40182103
AT_FDCWD, PATH_MAX = -100, 4096


class Call(NamedTuple):
    kind: str  # open, create, remove, rename or alter
    paths: list[str]  # absolute
    flags: int = 0  # of an open


Answer = bool | str  # let the call go ahead; only pretend that it did; or open this file instead


def install() -> int:
    """Filter this thread and the processes that it starts. Returns the listener, for `serve`."""
    release = [int(number) for number in re.findall(r"\d+", platform.release())]
    if platform.system() != "Linux" or release < [5, 9] or not (ON_ARM or ON_X86):
        raise OSError(errno.ENOSYS, f"this is {platform.platform()}")

    # An instruction is its operation, how many to skip if true and if false, and its operand.
    code = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, ARCHITECTURE), (RETURN, 0, 0, ABSENT)]
    code.append((LOAD, 0, 0, 0))  # the call's number
    for number in HIDDEN:
        code += [(IF_EQUAL, 0, 1, number), (RETURN, 0, 0, ABSENT)]
    for number, (kind, paths) in CALLS.items():
        body = [(RETURN, 0, 0, NOTIFY)]
        if kind == "open":
            flags = 16 + 8 * ((paths[0][1] or 0) + 1)  # their offset in struct seccomp_data
            body = [(LOAD, 0, 0, flags), (IF_ANY_BIT, 0, 1, WRITING), *body, (RETURN, 0, 0, ALLOW)]
        code += [(IF_EQUAL, 0, len(body), number), *body]
    code.append((RETURN, 0, 0, ALLOW))

    packed = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in code))
    program = struct.pack("HP", len(code), ctypes.addressof(packed))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(SET_NO_NEW_PRIVS, 1, 0, 0, 0)  # which lets a user without privileges set a filter
    # Without SPEC_ALLOW, older kernels turn on a Spectre mitigation that would slow the script.
    options = NEW_LISTENER | SPEC_ALLOW | (WAIT_KILLABLE_RECV if release >= [5, 19] else 0)
    listener: int = libc.syscall(SECCOMP, SET_MODE_FILTER, options, program)
    if listener < 0:
        raise OSError(ctypes.get_errno(), f"seccomp gave: {os.strerror(ctypes.get_errno())}")
    return listener


def serve(listener: int, decide: Callable[[Call], Answer], tick: Callable[[], None]) -> None:
    """Answer calls until no process is left. An OSError from `decide` becomes the call's error.

    `tick` is called before each answer, and at every TICK that has none.
    """
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    while (events := poller.poll(TICK)) != [(listener, select.POLLHUP)]:
        tick()
        if not events:
            continue
        with suppress(FileNotFoundError):  # the caller was killed or interrupted meanwhile
            fcntl.ioctl(listener, RECEIVE, request := bytearray(80))
            ticket, thread, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", request)
            try:
                answer = decide(call := decode(thread, number, arguments))
                result = hand_over(listener, ticket, answer, call) if isinstance(answer, str) else 0
                reply = result, 0, CONTINUE if answer is True else 0
            except OSError as error:
                reply = 0, -(error.errno or errno.EIO), 0
            fcntl.ioctl(listener, SEND, bytearray(struct.pack("QqiI", ticket, *reply)))
    os.close(listener)


def decode(thread: int, number: int, arguments: list[int]) -> Call:
    """Read a system call's paths and flags from the memory of the thread that made it."""
    kind, places = CALLS[number]
    paths = []
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        for folder, place in places:
            address = 0 if place is None else arguments[place]  # utimensat may have none too
            name = os.pread(memory.fileno(), PATH_MAX, address) if address else b""
            path = os.fsdecode(name.partition(b"\0")[0])
            if not os.path.isabs(path):
                descriptor = AT_FDCWD if folder is None else ctypes.c_int(arguments[folder]).value
                link = "cwd" if descriptor == AT_FDCWD else f"fd/{descriptor}"
                path = os.path.join(os.readlink(f"/proc/{thread}/{link}"), path)
            paths.append(path)
    if kind == "creat":
        return Call("open", paths, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    flags = ctypes.c_int(arguments[(place or 0) + 1]).value
    return Call(kind, paths, flags if kind == "open" else 0)


def hand_over(listener: int, ticket: int, path: str, call: Call) -> int:
    """Open `path` for the caller. Returns the descriptor that it has in the caller's process."""
    ours = os.open(path, call.flags & ~os.O_EXCL, 0o600)
    try:
        request = struct.pack("QIIII", ticket, 0, ours, 0, call.flags & os.O_CLOEXEC)
        return fcntl.ioctl(listener, ADD_FD, bytearray(request))
    finally:
        os.close(ours)
