"""Imports run one way, and the core names no room that a fork may delete."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest
from omegaconf import ReadonlyConfigError
from running import REPO, configure

# Each part may import only those before it.
LAYERS = [
    "compat",
    "errors",
    "world",
    "machine",
    "logs",
    "heartbeat",
    "files",
    "processes",
    "checkpoint",
    "data",
    "models",
    "config",
    "training",
    "speed",
    "launch",
    "run",
    "report",
    "exports",
    "predictor",
    "modes",
    "benchmark",
    "doctor",
]
ROOMS = (
    "modes",
    "report",
    "benchmark",
    "doctor",
    "exports",
    "predictor",
    "data.sources.shards",
    *(f"data.sources.{name}" for name in ("imagenette", "table", "parquet", "remote")),
)


def imports():
    """By module of the package: every dotted name that it imports, in a function too."""
    found = {}
    for path in (p for top in ("feedline", "data", "models") for p in (REPO / top).rglob("*.py")):
        name = ".".join(path.relative_to(REPO).with_suffix("").parts).removeprefix("feedline.")
        found[name] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                found[name] |= {node.module, *(f"{node.module}.{a.name}" for a in node.names)}
    return {name: each for name, each in found.items() if name not in ("compat", "__init__")}


def ours(names):
    return {name.removeprefix("feedline.") for name in names if name.startswith("feedline.")}


def layer(name):
    top = name.split(".")[0].replace("augment", "data")  # feedline.Loader augments too
    return LAYERS.index(top) if top in LAYERS else -1


def test_imports_run_one_way():
    graph = {module: ours(names) for module, names in imports().items()}
    assert [m for m in graph if layer(m) < 0] == ["__main__"]
    assert not [(m, name) for m in graph for name in graph[m] if layer(name) > layer(m)]
    assert list(TopologicalSorter(graph).static_order())  # raises at a cycle


def test_data_knows_nothing_of_hydra_models_or_runs():
    for module, names in imports().items():
        if layer(module) == layer("data"):
            tops = {name.removeprefix("feedline.").split(".")[0] for name in names}
            assert not tops & {"hydra", "omegaconf", "timm", "checkpoint"}, module


def test_the_core_names_no_room():
    for module, names in imports().items():
        if not module.startswith(ROOMS):
            assert not [name for name in ours(names) if name.startswith(ROOMS)], module


def test_the_import_is_light_and_the_loader_needs_no_hydra():
    script = """
import sys, feedline
assert not {"torch", "numpy"} & sys.modules.keys()
feedline.Loader
assert not {"hydra", "omegaconf", "timm"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_configuration_is_read_only():
    with pytest.raises(ReadonlyConfigError):
        configure().augment.pad = 1
