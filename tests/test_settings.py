"""Any setting, and any model, ends in a run or in a message."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from running import REPO, assemble, configure, refusal, run, summary

from feedline.config.nodes import instantiate, leaves, plain
from feedline.data.plan import Job

ODD = (
    "null",
    "-1",
    "0",
    "0.5",
    "1e30",
    "nan",
    "true",
    "text",
    "''",
    "[]",
    "[1,2]",
    "[a]",
    "{a:1}",
    "7",
)
GROUPS = (
    (),
    ("loader=cached", "optim=adamw", "augment=model"),
    ("loader=auto", "augment=flip", "model=resnet9"),
)


def test_any_odd_value_ends_in_a_run_or_a_message(tiny, capsys):
    """ODD_VALUES=all tries every pair of a key and a value, which takes some minutes."""
    cases = {}
    for groups in GROUPS:
        base = *tiny, *groups, "max_steps=1", "model.width=2"
        keys = {key for key, _ in leaves(plain(configure(*base)))} - {"loader.name", "nproc"}
        for key in sorted(keys | {"schedule", "augment.val", "augment.train"}):
            cases |= {(key, value): base for value in ODD if (key, value) not in cases}
    chosen = (
        list(cases) if os.environ.get("ODD_VALUES") else random.Random(0).sample(list(cases), 60)
    )
    tracebacks = []
    for number, (key, value) in enumerate(chosen):
        try:
            run(*cases[key, value], f"{key}={value}", run_dir=f"run{number}")
        except SystemExit as stop:
            said = stop.code if isinstance(stop.code, str) else capsys.readouterr().err
            if "Traceback" in said or not said.strip():
                tracebacks.append(f"{key}={value}: {said.strip().splitlines()[-1:]}")
    assert not tracebacks, "\n".join(tracebacks)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("augment.mean=[124,116,104]", "from 0 to 1"),
        ("augment.train.scale=[]", "augment.train.scale=[]: it must have at least 2 items"),
        ("data.background=[0,0,300]", "data.background=[0, 0, 300]"),
        ("model=resnet18 image_size=32 batch_size=1", "batch_size=1, accumulate=1"),
        ("model._target_=probes.for_one_size val_image_size=20", "val_image_size=20"),
        ("model._target_=probes.ignores_outputs", "gives [2, 7], and the task needs [2, 3]"),
        ("loader=cached data._target_=probes.random_splits", "another image each time"),
    ],
)
def test_what_cannot_work_is_found_before_training(arguments, expected, tiny):
    assert expected in refusal(*tiny, *arguments.split())
    assert not Path("run/last.pt").exists()


def test_a_bug_of_ones_own_keeps_its_traceback(tiny):
    with pytest.raises(SystemExit, match=r"(?s)^Traceback.*probes.py.*IndexError"):
        run(*tiny, "model._target_=probes.Buggy")


def test_a_transformers_weights_at_another_size_name_the_size(tiny):
    vit = *tiny, "model=timm", "model.name=test_vit", "max_steps=1"
    run(*vit, "+model.img_size=32", "image_size=32")
    message = refusal(
        *vit, "+model.img_size=48", "image_size=48", "weights=run/last.pt", run_dir="b"
    )
    assert "image_size=32" in message and "pos_embed is [1, 5, 64] there" in message


def options(group):
    return sorted(path.stem for path in (REPO / "conf" / group).glob("*.yaml"))


@pytest.mark.parametrize("experiment", options("experiment"))
def test_any_experiment_combines_with_any_group(experiment):
    base = f"experiment={experiment}", "data.root=.", "model.pretrained=false"
    for choice in [
        f"{group}={name}" for group in ("augment", "optim") for name in options(group)
    ] + ["data=tensors"]:
        cfg = configure(*base, choice)
        for crop in cfg.augment.train, cfg.augment.val:
            assert instantiate(crop)(np.array([[9, 9]]), np.zeros((1, 23)), (4, 4)).shape == (1, 9)
        assert instantiate(cfg.optim, [torch.zeros(1)]).defaults["lr"] == cfg.optim.lr


@pytest.mark.parametrize("loader", ["gpu_preprocess", "gpu_decode", "cached", "resident"])
def test_a_job_may_hold_a_sample_twice(loader, device, tiny):
    parts = assemble(*tiny, f"loader={loader}", f"device={device}")
    job = Job("train", 0, np.array([30, 5, 30, 30, 1]))
    expected = parts.dataset.make_on_cpu(job).images
    with parts.loading(parts.cfg.loader, iter([job] * 12)) as batches:
        for batch in batches:
            assert (batch.images.cpu() - expected).abs().mean() < 0.02


def test_a_job_that_diverges_does_not_end_the_sweep(tiny, capsys):
    with pytest.raises(SystemExit, match=r"jobs of the sweep failed: #0$"):
        run(*tiny, "optim.lr=1e12,0.1", "-m")
    assert summary("run/1")["steps"] == 8 and "became" in capsys.readouterr().err
