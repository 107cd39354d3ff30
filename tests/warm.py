"""Spares a new process the seconds that importing PyTorch takes.

A server imports the libraries below, and nothing of Feedline. A Python that starts with the
server's address in its environment becomes a stand-in (see sitecustomize.py): it sends its command
line, environment and open files to the server, whose fork runs the command and exits as usual. The
stand-in passes signals on, and ends as the fork does. Spawned ranks and torchrun's go the same way.

What differs from a cold start: the fork is not its starter's child, nor in its process group, and
the libraries have read the server's environment. CUDA is never involved: with a GPU it is not used.
"""

import atexit
import gc
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from functools import cache
from importlib import import_module
from types import ModuleType

ADDRESS = "TESTS_WARM_SERVER"
LIBRARIES = (
    "hydra",
    "matplotlib.figure",
    "pydantic.main",
    "timm",
    "torch._dynamo",
    "torch.distributed.run",
    "torch.utils.tensorboard",
    "torchvision",
)


# In the tests' process


@cache
def server():
    """Its address. It starts on first use, and ends when this process does."""
    import shutil  # here, since each stand-in imports this file
    import subprocess
    import tempfile

    address = os.path.join(folder := tempfile.mkdtemp(), "socket")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()  # callers queue up while it imports
        process = subprocess.Popen(
            [sys.executable, __file__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            cwd=folder,
            start_new_session=True,
        )
    atexit.register(shutil.rmtree, folder)
    atexit.register(process.wait)
    atexit.register(process.kill)
    return address


def fork_of(pid):
    """The id of the process for which this one stands in, or None."""
    with suppress(FileNotFoundError):
        return int(os.readlink(f"{server()}.{pid}")) if server.cache_info().currsize else None


# In the stand-in


def stand_in():
    """Have the server run this process's command. It returns only if that is better run here."""
    words = sys.orig_argv[1:]
    while words and words[0] in ("-B", "-u"):
        words.pop(0)
    if not words or (words[0].startswith("-") and words[0] not in ("-c", "-m")):
        return
    if "multiprocessing.resource_tracker" in " ".join(words):  # which needs none of the libraries
        return

    files = [fd for fd in map(int, os.listdir("/dev/fd")) if os.path.exists(f"/dev/fd/{fd}")]
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ[ADDRESS])
    socket.send_fds(connection, [b"."], files)
    request = words, files, os.getcwd(), dict(os.environ), sys.path, sys.dont_write_bytecode
    connection.sendall(marshal.dumps(request))

    replies = connection.makefile()
    pid = int(replies.readline())

    def pass_on(number, _frame):
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:
        signal.signal(number, pass_on)
    os.symlink(str(pid), note := f"{os.environ[ADDRESS]}.{os.getpid()}")
    status = int(replies.readline())
    os.unlink(note)
    if status < 0:  # it was ended by that signal
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


# In the server and its forks


def serve(listener):
    """Fork twice for each stand-in: a watcher, and under it the one process that returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no watcher has to be waited for
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork():
            connection.close()
            continue
        listener.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _, received, *_ = socket.recv_fds(connection, 1, 250)
        with connection.makefile("rb") as file:
            request = marshal.load(file)
        if pid := os.fork():
            watch(pid, connection)
        connection.close()
        return received, request
    sys.exit()


def watch(pid, connection):
    """Tell the stand-in how the command ends. If the stand-in is killed, so is the command."""

    def kill_with_stand_in():
        with suppress(OSError):
            connection.recv(1)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    with suppress(OSError):
        connection.sendall(b"%d\n" % pid)
    threading.Thread(target=kill_with_stand_in).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        connection.sendall(b"%d\n" % status)
    os._exit(0)


def take_over(received, files, folder, environment, path, dont_write_bytecode):
    """Take the stand-in's files and settings, and drop what a new process would not share."""
    import fcntl
    import multiprocessing.process
    import tempfile

    import numpy as np
    import torch

    os.setsid()
    aside = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(files) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(aside, files, strict=True):
        os.dup2(fd, number)
        os.close(fd)

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:], sys.dont_write_bytecode = path, dont_write_bytecode
    multiprocessing.process.ORIGINAL_DIR, tempfile.tempdir = folder, None
    if threads := environment.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    torch.default_generator.seed()  # or all ranks would draw alike without being told to
    np.random.seed()


def execute(first, *rest):
    """What `python -c CODE`, `python -m MODULE` or `python SCRIPT` does."""
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    if first == "-c":
        sys.argv[:] = first, *rest[1:]
        sys.path.insert(0, "")
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.argv[:] = rest
        sys.path.insert(0, os.getcwd())
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = first, *rest
        sys.path.insert(0, os.path.dirname(os.path.realpath(first)))
        main.__file__ = os.path.abspath(first)
        with open(first, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    gc.disable()
    gc.set_threshold(200_000)  # as sitecustomize.py does
    atexit.register(gc.freeze)
    for library in LIBRARIES:
        import_module(library)
    gc.freeze()  # a collection in a fork would copy every page that holds one of their objects
    gc.enable()
    received, (words, *settings) = serve(socket.socket(fileno=int(sys.argv[1])))
    take_over(received, *settings)
    execute(*words)
