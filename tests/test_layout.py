"""Imports run one way, and the core names no room that a fork may delete."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from omegaconf import ReadonlyConfigError
from running import REPO, configure, environment

# Each part may import only those before it.
LAYERS = [
    "errors",
    "censor",
    "keys",
    "world",
    "machine",
    "logs",
    "files",
    "processes",
    "stall",
    "data",
    "checkpoints",
    "layers",
    "graphs",
    "logger",
    "speed",
    "distributed",
    "models",
    "config",
    "tasks",
    "training",
    "run",
    "report",
    "exports",
    "predictor",
    "modes",
    "jobs",
    "commands",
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
    "data.sources.by_range",
    *(f"data.sources.{name}" for name in ("imagenette", "table", "parquet", "remote")),
)


def imports():
    """By module of the package: every dotted name that it imports, inside a function too."""
    found = {}
    for path in (p for top in ("feedline", "data", "models") for p in (REPO / top).rglob("*.py")):
        name = ".".join(path.relative_to(REPO).with_suffix("").parts).removeprefix("feedline.")
        found[name := name.removesuffix(".__init__")] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                for whole in (f"{node.module}.{alias.name}" for alias in node.names):
                    found[name].add(whole if is_file(whole) else node.module)
    return {name: each for name, each in found.items() if name != "__init__"}


def is_file(module):
    path = REPO.joinpath(*module.split("."))
    return path.with_suffix(".py").exists() or (path / "__init__.py").exists()


def ours(names):
    return {name.removeprefix("feedline.") for name in names if name.startswith("feedline.")}


def layer(name):
    top = name.split(".")[0]
    return LAYERS.index(top) if top in LAYERS else -1


def test_imports_run_one_way():
    graph = {module: ours(names) for module, names in imports().items()}
    assert [m for m in graph if layer(m) < 0] == ["__main__"]
    assert not [(m, name) for m in graph for name in graph[m] if layer(name) > layer(m)]
    assert list(TopologicalSorter(graph).static_order())  # raises at a cycle


def test_an_editor_can_follow_every_import():
    """Each name is a path. Only a `_target_` names a plug-in by the library's name for it."""
    names = set().union(*imports().values())
    assert not [name for name in names if name.startswith("feedline") and not is_file(name)]
    assert not [*REPO.glob("data/**/__init__.py"), *REPO.glob("models/__init__.py")]


def test_the_manual_describes_all_that_the_template_uses_of_the_library():
    tree, page = ast.parse((REPO / "train.py").read_text()), (REPO / "docs/api.md").read_text()
    ours = [n for n in tree.body if isinstance(n, ast.ImportFrom) and "feedline" in n.module]
    names = {alias.name for node in ours for alias in node.names}
    used = {
        f"{node.value.id}.{node.attr}"
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in names
    }
    code = " ".join(re.findall("`([^`\n]+)`", page))
    assert not [name for name in names | used if not re.search(rf"\b{name}\b", code)]


def test_data_knows_nothing_of_hydra_models_or_runs():
    for module, names in imports().items():
        if layer(module) == layer("data"):
            tops = {name.removeprefix("feedline.").split(".")[0] for name in names}
            assert not tops & {"hydra", "omegaconf", "timm", "checkpoints"}, module


def test_the_core_names_no_room():
    for module, names in imports().items():
        if not module.startswith(ROOMS):
            assert not [name for name in ours(names) if name.startswith(ROOMS)], module


def test_a_pinned_run_imports_only_what_it_uses(tiny):
    script = f"""
import runpy, sys
runpy.run_path("{REPO}/train.py", run_name="__main__")
files = (module.__file__ for name, module in sys.modules.items() if name.startswith("feedline"))
open("imported.txt", "w").write("\\n".join(files))
"""
    keys = "loader=pinned", "max_steps=1", "report=false"
    subprocess.run(
        [sys.executable, "-c", script, *tiny, *keys], check=True, env=environment(warm=True)
    )
    files = [Path(line) for line in Path("imported.txt").read_text().splitlines()]

    def used_in(folder):
        return {file.stem for file in files if file.parent.name == folder} - {"__init__"}

    assert used_in("loaders") == {"pinned"}
    assert used_in("tasks") == {"classification", "metrics"}
    assert not used_in("augment")
    assert not used_in("sources") & {"table", "parquet", "shards", "tensors", "from_torch", "demo"}
    assert not any(map(used_in, ["modes", "report", "benchmark", "doctor", "exports", "fields"]))
    assert "migrations" not in used_in("feedline")
    assert not used_in("images") & {"kernel", "nvjpeg"}


def test_the_import_is_light_and_the_loader_needs_no_hydra():
    script = """
import os, sys
os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS")
import feedline
assert os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] == "32"
assert not {"torch", "numpy"} & sys.modules.keys()
feedline.Loader
assert not {"hydra", "omegaconf", "timm"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_configuration_is_read_only():
    with pytest.raises(ReadonlyConfigError):
        configure().augment.pad = 1
