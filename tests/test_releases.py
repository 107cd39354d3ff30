"""What earlier releases wrote, and the code that was written for them, still work.

tools/write_fixtures.py made each fixtures/formatN with the first release to write that format,
which gave the results there.
"""

import importlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from running import REPO, assert_same_weights, command, curve, rows, run, summary, weights

from feedline import checkpoint, compat

RELEASES = sorted(REPO.glob("tests/fixtures/format*"))
FORMAT_1 = RELEASES[0]
RUNS = [saved for release in RELEASES for saved in sorted(release.glob("runs/*"))]


def short(path):
    return "-".join(part for part in path.parts if part not in (*REPO.parts, "tests", "fixtures"))


def unlike_todays(*names):
    """The releases in which any of these files differs from today's, which has its own tests."""
    return [
        release
        for release in RELEASES
        if any((release / Path(n).name).read_text() != (REPO / n).read_text() for n in names)
    ]


def assert_the_releases_results(saved, train):
    """Score, export and continue one of its stopped runs."""
    keys = (saved / "keys.txt").read_text().split()
    shutil.copytree(saved / "stopped", "run")
    logged = curve("run", "train/loss")

    train(*keys, "mode=eval", "weights=run/last.pt", "run_dir=scored")
    for row, expected in zip(rows("scored"), rows(saved), strict=True):
        for column, cell in expected.items():
            number = re.fullmatch(r"-?\d+\.\d+(e-\d+)?", cell)
            assert row[column] == cell or float(row[column]) == pytest.approx(
                float(number[0]), abs=1e-4
            )

    train("mode=export", "weights=run/last.pt", "run_dir=exported")
    about, expected = (json.loads(Path(p, "model.json").read_text()) for p in ("exported", saved))
    assert about.items() >= expected.items() and about["max_side"] == expected.get("max_side")
    exported = torch.export.load("exported/model.pt2").state_dict
    if saved.name == "amounts":  # a second module gives the outputs their units
        exported = {key[2:]: value for key, value in exported.items() if key.startswith("0.")}
    torch.testing.assert_close(dict(exported), dict(weights("run", key="ema") or weights("run")))

    if train is run:  # the second command meets a checkpoint of today's format
        train(*keys, "run_dir=run", "max_steps=4")
    train(*keys, "run_dir=run")
    assert curve("run", "train/loss")[:3] == logged
    for key in "model", "ema":
        expected = weights(saved, "finished.pt", key)
        torch.testing.assert_close(weights("run", key=key), expected, atol=1e-4, rtol=0)
    expected = weights(saved, "finished.pt", "record")["val"]
    assert {k: summary("run")["val"][k] for k in expected} == pytest.approx(expected, abs=1e-3)


def test_every_format_has_files_that_a_release_wrote():
    assert [each.name for each in RELEASES] == [f"format{n + 1}" for n in range(checkpoint.FORMAT)]


@pytest.mark.parametrize("saved", [each for each in RUNS if each.name != "own"], ids=short)
def test_a_stopped_run_is_scored_exported_and_continued(saved):
    for data in saved.parents[1].glob("*/"):
        if data.name != "runs":
            shutil.copytree(data, data.name)
    assert_the_releases_results(saved, run)


def fork(page):
    """A copy of the project, with the files of a docs/extending.md. Returns the page's commands."""
    shutil.copy(REPO / "train.py", ".")
    for folder in "feedline", "data", "models", "conf":
        shutil.copytree(REPO / folder, folder, symlinks=True)
    for name, content in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", page.read_text(), re.DOTALL):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    return re.findall(r"^python (.*)", page.read_text(), re.MULTILINE)


def python(*commands):
    """Each script with its arguments, in one process, so that PyTorch is imported once."""
    lines = (
        "import runpy, sys",
        "for sys.argv in map(str.split, sys.argv[1:]):",
        "    runpy.run_path(sys.argv[0], run_name='__main__')",
    )
    subprocess.run([sys.executable, "-c", "\n".join(lines), *commands], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES, ids=short)
def test_a_run_of_the_users_own_model_and_task_opens(release):
    python(fork(release / "extending.md")[0])
    assert_the_releases_results(
        release / "runs/own", lambda *keys: python(f"train.py {' '.join(keys)} report=false")
    )


@pytest.mark.slow
@pytest.mark.parametrize("docs", [REPO / "docs", *unlike_todays("docs/extending.md")], ids=short)
def test_the_worked_examples_work(docs):
    python(*(f"{line} device=cpu report=false" for line in fork(docs / "extending.md")))
    assert summary("runs/arrays")["val"].keys() == {"mae", "loss", "count"}
    assert curve("runs/grid", "val/top1")[-1][1] > 35  # of six classes
    assert summary("runs/threads")["loader"] == "threads"
    assert_same_weights("runs/threads", "runs/grid")
    assert summary("runs/labels")["val"]["exact"] > 95
    assert summary("runs/scored")["val"]["exact"] > 95
    first = rows("runs/scored")[0]
    assert first["file"] == "val_images.npy:0"
    assert round(float(first["predicted_3"])) == float(first["target_3"])


@pytest.mark.parametrize("release", unlike_todays("train.py", "bench.py", "pack.py"), ids=short)
def test_a_releases_scripts_run_on_this_package(release, tiny, photos):
    arguments = *tiny, "accumulate=2", "ema_decay=0.9"
    command(*arguments, "nproc=2", "loader=auto", "loader.seconds=0", script=release / "train.py")
    (folder,) = Path("runs").iterdir()
    assert_same_weights(folder, run(*arguments), 1e-5)
    assert summary(folder)["loader"] == "resident"

    brief = "steps=1", "repeats=1", "warmup_steps=1", "loaders=[naive]", "run_dir=raced"
    command(*tiny, *brief, script=release / "bench.py")
    assert json.loads(Path("raced/bench.json").read_text())["rows"]["naive"]["images_per_s"] > 0
    command(f"data.root={photos}", "out=packed", script=release / "pack.py")
    assert Path("packed/train/000000.tar").exists()


@pytest.mark.parametrize("old", compat.MOVED)
def test_an_old_name_gives_what_took_its_place(old):
    module, _, name = old.partition(":")
    found, new = importlib.import_module(f"feedline.{module}"), compat.current(compat.MOVED[old])
    if name:
        assert getattr(found, name) is new
    else:
        kept = [n for n in dir(new) if n[0] != "_" and f"{old}:{n}" not in compat.MOVED]
        assert kept and all(getattr(found, name) is getattr(new, name) for name in kept)
