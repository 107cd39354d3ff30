"""What earlier releases wrote, and the code that was written for them, still work.

tools/write_fixtures.py made each fixtures/formatN with the first release to write that format,
which gave the results there.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from layouts import FIXTURES, MISREAD, SMALL
from running import REPO, assert_same_weights, curve, environment, rows, run, summary, weights

from feedline.checkpoints import storage

RELEASES = sorted(REPO.glob("tests/fixtures/format*"))
FORMAT_1 = RELEASES[0]
EDITS = "## Editing the loop"  # test_editing.py runs the rest of that page
RUNS = [saved for release in RELEASES for saved in sorted(release.glob("runs/*"))]


def short(path):
    return "-".join(part for part in path.parts if part not in (*REPO.parts, "tests", "fixtures"))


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
    assert {each.name for each in RELEASES} == {f"format{n + 1}" for n in range(storage.FORMAT)}


@pytest.mark.parametrize("saved", [each for each in RUNS if each.name != "own"], ids=short)
def test_a_stopped_run_is_scored_exported_and_continued(saved):
    for data in saved.parents[1].glob("*/"):
        if data.name != "runs":
            shutil.copytree(data, data.name)
    assert_the_releases_results(saved, run)


@pytest.mark.parametrize("name", MISREAD)
def test_a_run_keeps_the_splits_that_it_began_with(name):
    """Format 2 validated on test/, and pooled or ignored other parts."""
    keys, expected = MISREAD[name](), json.loads((FIXTURES / "splits/results.json").read_text())
    Path("run").mkdir()
    shutil.copy(FIXTURES / f"splits/{name}.pt", "run/last.pt")
    scored = run(*keys, *SMALL, "mode=eval", "weights=run/last.pt", run_dir="scored")
    assert summary(scored)["val"] == pytest.approx(expected[name]["scored"], abs=1e-3)
    finished = summary(run(*keys, *SMALL))
    assert finished["val"] == pytest.approx(expected[name]["finished"], abs=1e-3)
    assert "test" not in finished


def test_a_stored_run_on_a_windows_table_still_opens():
    for name in "photos", "tables":
        shutil.copytree(RELEASES[1] / name, name)
    table, saved = Path("tables/amounts.csv"), RELEASES[1] / "runs/amounts"
    table.write_bytes(table.read_text().replace("\n", ",né\n").encode("cp1252"))
    shutil.copytree(saved / "stopped", "run")
    content = torch.load("run/last.pt", weights_only=True)
    content["config"]["data"]["table"] = str(table.absolute())
    torch.save(content, "run/last.pt")
    run(*(saved / "keys.txt").read_text().split())
    torch.testing.assert_close(weights("run"), weights(saved, "finished.pt"), atol=1e-4, rtol=0)


def fork(page):
    """A copy of the project, with the files of a docs/extending.md. Returns the page's commands."""
    shutil.copy(REPO / "train.py", ".")
    for folder in "feedline", "data", "models", "conf":
        shutil.copytree(REPO / folder, folder)
    for name, content in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", page.read_text(), re.DOTALL):
        name = re.sub(r"^feedline/(?=data/|models/)", "", name)  # the first release had links there
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    return re.findall(r"^python (.*)", page.read_text().partition(EDITS)[0], re.MULTILINE)


def python(*commands):
    """Each script with its arguments, in one process, so that PyTorch is imported once."""
    lines = (
        "import runpy, sys",
        "for sys.argv in map(str.split, sys.argv[1:]):",
        "    runpy.run_path(sys.argv[0], run_name='__main__')",
    )
    subprocess.run(
        [sys.executable, "-c", "\n".join(lines), *commands], check=True, env=environment(warm=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES, ids=short)
def test_a_run_of_the_users_own_model_and_task_opens(release):
    python(fork(release / "extending.md")[0])
    assert_the_releases_results(
        release / "runs/own", lambda *keys: python(f"train.py {' '.join(keys)} report=false")
    )


@pytest.mark.slow
@pytest.mark.parametrize("docs", [REPO / "docs", RELEASES[2]], ids=short)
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
    assert weights("runs/tempered", key="task")["calls"] == 60
