"""The wheel, built from a git URL, and its command, far from the checkout."""

import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from running import REPO, assert_same_weights, run, summary, torchrun

OWN_MODEL = "from feedline.models.small import SmallNet as Net"


def call(*words):
    result = subprocess.run(words, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_wheel(into):
    """From a repository of the working tree, so that uncommitted changes count."""
    source = into / "source"
    clutter = shutil.ignore_patterns(".*", "runs", "datasets", "__pycache__")
    shutil.copytree(REPO, source, symlinks=True, ignore=clutter)
    git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in "init", "add .", "commit --no-gpg-sign --message=test":
        call(*git, *words.split())
    options = "--no-deps", "--no-build-isolation", "--no-cache-dir", f"--wheel-dir={into}"
    call(sys.executable, "-m", "pip", "wheel", *options, f"git+{source.as_uri()}")
    shutil.rmtree(source)
    return next(into.glob("*.whl"))


def test_the_installed_command_runs_anywhere(tiny, tmp_path, monkeypatch):
    wheel = build_wheel(tmp_path / "dist")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"feedline"}

    # A new environment borrows this one's libraries, but not its link to the checkout.
    venv.create(home := tmp_path / "env", symlinks=True)
    python, feedline = home / "bin" / "python", home / "bin" / "feedline"
    call(sys.executable, "-m", "pip", f"--python={python}", "install", "--no-deps", wheel)
    libraries = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (libraries / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert call(python, "-c", "import feedline; print(feedline.HOME)").startswith(str(libraries))

    assert call(feedline, "--version").split() == ["Feedline", wheel.name.split("-")[1]]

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
