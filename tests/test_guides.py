"""The scripts in the manual's guides run as they are printed."""

import re
from functools import partial

import torch
from running import REPO

import feedline


def test_the_own_loop_guide_resumes_inside_an_epoch(photos, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(feedline, "Loader", partial(feedline.Loader, device="cpu", workers=0))
    script = re.findall(r"(?s)```python\n(.*?)```", (REPO / "docs/own_loop.md").read_text())[-1]
    # An epoch has three steps here, so the last checkpoint is one step before the end.
    exec(script.replace("step % 50", "step % 4"), names := {"__name__": "mine"})

    def printed():
        names["train"](photos, tmp_path, torch.device("cpu"))
        return re.findall(r"epoch (\d), step (\d): (\d) of 5 correct", capsys.readouterr().out)

    whole = printed()
    assert [line[:2] for line in whole] == [("0", "3"), ("1", "6"), ("2", "9")]
    saved = torch.load(tmp_path / "last.pt")["loader"]
    assert (saved["epoch"], saved["batches"]) == (2, 2)
    assert printed() == whole[2:]
