"""A zip archive of the repository: run in place, installed as a wheel, and installed editable."""

import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from running import REPO, assert_same_weights, run, summary, torchrun

OWN_MODEL = "from feedline.models.small import SmallNet as Net"
WHERE = """
import feedline, feedline.data.loaders.cached, feedline.data.sources.demo, feedline.models.small
data = feedline.data
print(feedline.HOME, data.loaders.cached.__file__, data.sources.demo.__file__)
print(feedline.models.small.__file__)
"""
LISTING_IMPORTS = """
import runpy, sys
try:
    runpy.run_path("train.py", run_name="__main__")
finally:
    print(*sys.modules)
"""
OPTIONAL = {"pyarrow", "imagecodecs", "tifffile", "onnx", "s3fs"}


def call(*words, cwd=None):
    result = subprocess.run(words, capture_output=True, text=True, timeout=240, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(autouse=True)
def far_from_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def unzipped(tmp_path_factory):
    """The working tree, uncommitted changes included. zipfile restores no links and no modes."""
    folder = tmp_path_factory.mktemp("archive")
    clutter = shutil.ignore_patterns(".*", "runs", "datasets", "__pycache__", "docs", "tests")
    shutil.copytree(REPO, source := folder / "source", symlinks=True, ignore=clutter)
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    tree = call("git", "write-tree", cwd=source).strip()
    call("git", "archive", "--format=zip", "--output=../feedline.zip", tree, cwd=source)
    shutil.unpack_archive(folder / "feedline.zip", folder / "unzipped")
    return folder / "unzipped"


def new_environment(home):
    """It borrows this one's libraries, but not its link to the checkout."""
    venv.create(home, symlinks=True)
    libraries = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (libraries / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return home / "bin" / "python", libraries


def install(python, *words):
    options = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
    call(python, "-m", "pip", "install", *options, *words)


def assert_at_home(python, home, cwd=None):
    found = call(python, "-c", WHERE, cwd=cwd).split()
    plug_ins = "data/loaders/cached.py", "data/sources/demo.py", "models/small.py"
    assert list(map(Path, found)) == [home, *(home / name for name in plug_ins)]


def test_it_runs_in_place_and_imports_nothing_optional(unzipped, tiny):
    assert_at_home(sys.executable, unzipped, cwd=unzipped)  # although the checkout is installed
    keys = *tiny, "nproc=1", "max_steps=1", f"run_dir={Path('run').absolute()}"
    imported = set(call(sys.executable, "-c", LISTING_IMPORTS, *keys, cwd=unzipped).split())
    assert Path("run/report.html").exists()
    assert "feedline.data.images.formats" in imported and not imported & OPTIONAL


def test_an_editable_install_reads_the_source_tree(unzipped, tmp_path):
    python, libraries = new_environment(tmp_path / "env")
    install(python, "--editable", unzipped)
    assert [p.name for p in libraries.iterdir() if "feedline" not in p.name] == ["borrowed.pth"]
    assert_at_home(python, unzipped)


def test_the_installed_command_runs_anywhere(unzipped, tiny, tmp_path):
    call(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path, cwd=unzipped)
    python, libraries = new_environment(tmp_path / "env")
    install(python, sdist := next(tmp_path.glob("*.tar.gz")))  # pip makes a wheel of it
    version = sdist.name.removeprefix("feedline-").removesuffix(".tar.gz")
    names = {path.name for path in libraries.iterdir()}
    assert names == {"borrowed.pth", "feedline", f"feedline-{version}.dist-info"}
    assert_at_home(python, libraries / "feedline")

    feedline = python.with_name("feedline")
    assert call(feedline, "--version").split() == ["Feedline", version]

    Path("my_net.py").write_text(OWN_MODEL)
    arguments = *tiny, "model._target_=my_net.Net", "loader.workers=1"
    call(feedline, *arguments, "nproc=2", "run_dir=spawned")
    launcher = torchrun("--standalone", "--nproc-per-node=2", "-m", "feedline")
    call(python, *launcher[1:], *arguments, "run_dir=launched")
    here = run(*tiny)
    for folder in "spawned", "launched":
        assert summary(folder)["world_size"] == 2
        assert Path(folder, "command.txt").read_text().startswith("feedline data=folder ")
        assert_same_weights(folder, here, 1e-5)
