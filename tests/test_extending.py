"""Follows docs/extending.md in a copy of the project."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from running import REPO, assert_same_weights, curve, rows, summary


def test_the_worked_examples_work():
    shutil.copy(REPO / "train.py", ".")
    for folder in "feedline", "conf":
        shutil.copytree(REPO / folder, folder)
    page = (REPO / "docs" / "extending.md").read_text()
    for name, content in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(content)
    for line in re.findall(r"^python (.*)", page, re.MULTILINE):
        subprocess.run([sys.executable, *line.split(), "device=cpu"], check=True)

    assert summary("runs/arrays")["val"].keys() == {"mae", "loss", "count"}
    assert curve("runs/grid", "val/top1")[-1][1] > 35  # of six classes
    assert summary("runs/threads")["loader"] == "threads"
    assert_same_weights("runs/threads", "runs/grid")
    assert summary("runs/labels")["val"]["exact"] > 95
    assert summary("runs/scored")["val"]["exact"] > 95
    first = rows("runs/scored")[0]
    assert first["file"] == "val_images.npy:0"
    assert round(float(first["predicted_3"])) == float(first["target_3"])
