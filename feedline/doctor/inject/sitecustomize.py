"""Installs the probe in each of the script's processes, spawned ranks included.

Python imports this file as it starts. It imports nothing of PyTorch itself, so that the script's
own set-up still comes first.
"""

import os
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

HERE = os.path.dirname(__file__)
WATCHED = "torch", "feedline.data.loader"


class AfterImport:
    """An import hook that calls the probe once a module of WATCHED has been imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in WATCHED or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def run_and_probe(module: Any) -> None:
            run(module)
            sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(HERE))))
            from feedline.doctor import probe

            sys.path.pop()
            probe.install() if name == "torch" else probe.watch(module.Loader)

        loader.exec_module = run_and_probe
        return spec


sys.meta_path.insert(0, AfterImport())
theirs = PathFinder.find_spec("sitecustomize", [each for each in sys.path if each != HERE])
if theirs and theirs.origin:  # this file hides it
    runpy.run_path(theirs.origin)
