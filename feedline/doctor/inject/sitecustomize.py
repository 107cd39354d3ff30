"""Sets up each of the script's processes, spawned ranks included, for the probe and the guard.

Python imports this file as it starts. It imports nothing of PyTorch itself, so that the script's
own set-up still comes first.
"""

import os
import runpy
import signal
import sys
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any
from urllib.parse import quote, unquote, urlsplit

HERE = os.path.dirname(__file__)
WATCHED = "torch", "feedline.data.loader", "sqlite3.dbapi2"
SET_HANDLER = signal.signal


class AfterImport:
    """An import hook that adapts each module of WATCHED, once it has been imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in WATCHED or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def run_and_probe(module: Any) -> None:
            run(module)
            if name == "sqlite3.dbapi2":
                return connect_to_shadows(module)
            sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(HERE))))
            from feedline.doctor import probe

            sys.path.pop()
            probe.install() if name == "torch" else probe.watch(module.Loader)

        loader.exec_module = run_and_probe
        return spec


def connect_to_shadows(sqlite: Any) -> None:
    """Patch SQLite to open shadow copies by name. It writes to no file that is not its name's."""
    connect = sqlite.connect

    def connect_to_shadow(database: Any, *arguments: Any, **options: Any) -> Any:
        name = os.fsdecode(database)
        if not name.startswith("file:"):
            name = shadow_of(os.path.abspath(name)) or name
        elif "mode=ro" not in (uri := urlsplit(name)).query:
            shadow = shadow_of(os.path.abspath(unquote(uri.path)))
            name = f"file:{quote(shadow)}?{uri.query}" if shadow else name
        return connect(name, *arguments, **options)

    sqlite.connect = connect_to_shadow


@cache  # closing it again would drop SQLite's locks
def shadow_of(path: str) -> str | None:
    """Return the file that the guard opens for writing in place of `path`, if there is one."""
    try:
        with open(path, "r+b") as file:
            return os.readlink(f"/proc/self/fd/{file.fileno()}")
    except OSError:
        return None


def set_restarting_handler(signalnum: int, handler: Any) -> Any:
    """Set a handler after which calls restart, or it would fail those that wait for the guard."""
    previous = SET_HANDLER(signalnum, handler)
    signal.siginterrupt(signalnum, False)
    return previous


signal.signal = set_restarting_handler
sys.meta_path.insert(0, AfterImport())
theirs = PathFinder.find_spec("sitecustomize", [each for each in sys.path if each != HERE])
if theirs and theirs.origin:  # this file hides it
    runpy.run_path(theirs.origin)
