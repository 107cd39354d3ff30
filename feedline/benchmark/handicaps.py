"""Imitates slow storage, and a GPU without JPEG engines, for every loader in a race alike."""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

from omegaconf import DictConfig

from feedline.data.images import nvjpeg
from feedline.errors import UserError


def has_slow_open() -> bool:
    """Return whether slow_open.c is loaded into this process."""
    return hasattr(ctypes.CDLL(None), "feedline_slow_open")


def restart_with_slow_open() -> None:
    """Start this program again with slow_open.c preloaded, if its command has latency_ms.

    DALI opens files from C++, so the delay must lie in front of the C library itself, and only a
    program's start can put it there.
    """
    if any(each.startswith("latency_ms=") for each in sys.argv) and not has_slow_open():
        if "/proc/" in (preloaded := os.environ.get("LD_PRELOAD", "")):
            sys.exit("Error: latency_ms needs LD_PRELOAD, which has no effect here.")
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_name("slow_open.c"), Path(folder, "slow_open.so")
            try:
                subprocess.check_call(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"])
            except (OSError, subprocess.CalledProcessError) as error:
                sys.exit(f"Error: latency_ms needs Linux and a C compiler. {error}")
            os.set_inheritable(kept := os.open(library, os.O_RDONLY), True)  # it outlives its name
        variables = os.environ | {"LD_PRELOAD": f"/proc/{os.getpid()}/fd/{kept} {preloaded}"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)


@contextmanager
def handicaps(cfg: DictConfig) -> Iterator[None]:
    """Apply `engines`, and `latency_ms` if slow_open.c is preloaded, inside the block."""
    if cfg.latency_ms and not has_slow_open():
        raise UserError("Give latency_ms on the command line.")
    delay = {
        "SLOW_OPEN_US": str(round(1000 * cfg.latency_ms)),
        "SLOW_OPEN_IN": str(Path(cfg.data.root)),
    }
    backends = nvjpeg.backends
    without = patch.object(nvjpeg, "backends", lambda on: [*{*backends(on)} - {nvjpeg.ENGINES}])
    with patch.dict(os.environ, delay), nullcontext() if cfg.engines else without:
        yield
