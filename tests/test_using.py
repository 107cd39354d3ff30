"""Exported formats, more from mode=predict, feedline.load, sweeps and early stopping."""

import os
import re
import shutil
import subprocess
import sys
from functools import wraps
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import timm.optim
import torch
from photos import MEAN, STD, pillow, validation_crop
from running import REPO, assemble, curve, refusal, rows, run, summary, weights
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from test_releases import FORMAT_1

import feedline
from feedline.config import command_line
from feedline.errors import UserError
from feedline.models.small import SmallNet
from feedline.modes import predict

USE = "weights=run/last.pt", "loader.workers=0", "device=cpu"


def test_the_manuals_examples_run_each_format_without_feedline(tiny, photos):
    pytest.importorskip("onnxruntime")
    model = "model=timm", "model.name=test_vit", "+model.img_size=32", "image_size=32"
    run(*tiny, *model, "ema_decay=0.9", "augment.interpolation=bicubic", "augment.mean=[0.3]")
    run("mode=export", *USE, "export.formats=[pt2,onnx,safetensors]", run_dir="EXPORT")
    shutil.copy(photos / "val/ant/000.jpg", "photo.jpg")
    (row,) = rows(run(*USE, "mode=predict", "data.root=photo.jpg", run_dir="labels"))
    page = (REPO / "docs/models.md").read_text()
    examples = [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "EXPORT" in code]
    script = "import sys\nsys.modules['feedline'] = None\n" + "".join(
        f"exec({code!r}, {{}})\n" for code in examples
    )
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert len(lines) == 3
    for name, confidence in map(str.split, lines):
        assert name == row["predicted"]
        assert float(confidence) == pytest.approx(float(row["confidence"]), abs=1e-3)


def test_an_onnx_model_takes_any_batch_and_plain_weights_load(tiny):
    onnxruntime, safetensors = map(pytest.importorskip, ("onnxruntime", "safetensors.torch"))
    run(*tiny, "max_steps=1", "image_size=[16,24]")
    run("mode=export", *USE, "export.formats=[onnx,safetensors]", run_dir="out")
    (model := SmallNet(3, 3)).load_state_dict(safetensors.load_file("out/model.safetensors"))
    torch.testing.assert_close(model.state_dict(), weights("run"), atol=0, rtol=0)
    images, session = torch.randn(9, 3, 16, 24), onnxruntime.InferenceSession("out/model.onnx")
    np.testing.assert_allclose(
        session.run(None, {"images": images.numpy()})[0], model(images).detach(), atol=1e-5
    )
    assert not Path("out/model.pt2").exists()
    assert "onnx, pt2" in refusal("mode=export", *USE, "export.formats=[tflite]", run_dir="other")


def test_top_k_probabilities_embeddings_and_flips(device, tiny, photos, monkeypatch):
    monkeypatch.setattr(predict, "AT_ONCE", 2)
    (model := SmallNet(3, 3)).load_state_dict(weights(run(*tiny)))
    keys = (
        f"predict.{key}"
        for key in ("top_k=2", "probabilities=true", "embeddings=true", "flip=true")
    )
    root = shutil.copytree(photos / "train", Path("new"))
    (root / "ant/003.jpg").write_text("damaged")
    options = "batch_size=5", "data.on_error=skip", f"device={device}", "precision=fp32"
    found = rows(run(*USE, "mode=predict", "data.root=new", *keys, *options, run_dir="out"))
    assert [row["file"] for row in found] == sorted(
        str(p)[4:] for p in root.glob("*/*") if p.stem != "003"
    )
    images = (
        torch.stack([validation_crop(pillow(root / row["file"]), 16) for row in found]) - MEAN
    ) / STD
    features = sum(model.features(each).mean(dim=(2, 3)) for each in (images, images.flip(3))) / 2
    np.testing.assert_allclose(np.load("out/embeddings.npy"), features.detach(), atol=0.01)
    for row, chances in zip(found, model.head(features).softmax(1).tolist()):
        listed = {name: float(row[f"probability_{name}"]) for name in ("ant", "bee", "cat")}
        assert list(listed.values()) == pytest.approx(chances, abs=2e-3)
        assert [row["predicted"], row["predicted_2"]] == sorted(listed, key=listed.get)[:0:-1]
        assert float(row["confidence_2"]) == listed[row["predicted_2"]]


def test_load_gives_what_predict_does_and_leaves_the_seed_alone(tiny, photos):
    own = "model._target_=probes.Heavy"
    run(*tiny, own, "ema_decay=0.5", "data.max_side=60")
    keys = "mode=predict", f"data.root={photos}/val", "predict.probabilities=true"
    found = rows(run(*USE, own, *keys, run_dir="out"))
    with pytest.raises(UserError, match="trust"):
        feedline.load("run/last.pt")
    before = torch.get_rng_state()
    model = feedline.load("run/last.pt", "cpu", trust=["probes.Heavy"])
    assert torch.equal(before, torch.get_rng_state())
    paths = [photos / "val" / row["file"] for row in found]
    labels, probabilities = model(
        [*paths[:2], str(paths[2]), *map(pillow, paths[3:])], batch_size=2
    )
    assert labels == [row["predicted"] for row in found] and model(paths[0]).labels == labels[:1]
    expected = [[float(row[f"probability_{name}"]) for name in model.classes] for row in found]
    np.testing.assert_allclose(probabilities, expected, atol=1e-6)


def test_load_names_what_it_cannot_take():
    model = feedline.load(FORMAT_1 / "runs/augmented/stopped/last.pt", "cpu")
    for given, expected in [
        ("none.jpg", "none.jpg is not a file"),
        (torch.rand(3, 9, 9), r"\[3, H, W\] in torch.uint8"),
        (np.zeros((9, 9, 3), np.uint8), "Image.fromarray"),
    ]:
        with pytest.raises(UserError, match=expected):
            model(given)
    torch.save({"w": torch.ones(1)}, "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match="not a Feedline checkpoint"):
        feedline.load("old.pth")


def test_load_opens_a_first_release_checkpoint():
    found = rows(saved := FORMAT_1 / "runs/augmented")
    model = feedline.load(saved / "stopped/last.pt", "cpu")
    confidences = model(FORMAT_1 / "photos" / row["file"] for row in found).probabilities.amax(1)
    assert confidences.tolist() == pytest.approx([float(r["confidence"]) for r in found], abs=1e-4)


def test_a_sweep_names_its_folders_ranks_them_and_returns_the_scores(tiny, capsys):
    returned, with_hydra = [], command_line.with_hydra

    def noting(main, name):
        with_hydra(wraps(main)(lambda cfg: returned.append(main(cfg))), name)

    Path("run/1").mkdir(parents=True)  # as the first release named it
    with patch.object(command_line, "with_hydra", noting):
        run(*tiny, "monitor=loss", "optim.lr=0.5,0.05,0.001", "augment.mean=[0.5]", "-m")
    folders = [Path("run", name) for name in ("optim.lr=0.5", "1", "optim.lr=0.001")]
    assert Path("run/2").resolve() == folders[2].resolve()
    assert returned == [min(loss for _, loss in curve(folder, "val/loss")) for folder in folders]
    table = capsys.readouterr().out.partition("best first:\n")[2].splitlines()
    ranked = sorted(zip(returned, ("0.5", "0.05", "0.001")))
    assert [line.split()[-1] for line in table] == [f"optim.lr={rate}" for _, rate in ranked]

    run(*tiny, "optim.lr=0.3", "-m")  # nothing varies, and it must not follow the link named 0
    assert curve("run/job=0", "train/lr") != curve(folders[0], "train/lr")

    board = EventAccumulator(str(folders[0])).Reload()
    start = board.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert (
        metadata.parse_session_start_info_plugin_data(start).hparams["optim.lr"].number_value == 0.5
    )
    assert board.Tensors("final/loss")[0].tensor_proto.float_val == pytest.approx(
        [summary(folders[0])["val"]["loss"]]
    )


def test_early_stopping_survives_a_resume(tiny, capsys):
    arguments = *tiny, "epochs=9", "optim.lr=0", "patience=2"  # nothing ever improves
    assert summary(run(*arguments, run_dir="unbroken"))["steps"] == 12
    run(*arguments, "max_steps=8")
    assert summary(run(*arguments))["steps"] == summary(run(*arguments))["steps"] == 12
    assert "Raise patience" in capsys.readouterr().out
    assert summary(run(*arguments, "patience=3"))["steps"] == 16


def test_layer_decay_is_timms_and_the_head_has_its_own_rate(tiny):
    keys = "model=timm", "model.name=test_vit", "+model.img_size=32", "image_size=32"
    parts = assemble(
        *tiny, *keys, "layer_decay=0.5", "head_lr_scale=10", "schedule.warmup_epochs=0"
    )
    rates = {
        weight: group["lr"] for group in parts.optimizer.param_groups for weight in group["params"]
    }
    head = set(parts.network.head.parameters())
    for group in timm.optim.param_groups_layer_decay(parts.network, layer_decay=0.5):
        for weight in group["params"]:
            assert rates[weight] == pytest.approx(1 if weight in head else 0.1 * group["lr_scale"])


def test_a_model_that_names_no_head_can_be_fine_tuned(tiny, capsys):
    Path("plain.py").write_text(
        "from torch import nn\n"
        "def make(channels, outputs, **_):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(channels * 16 * 16, outputs))\n"
    )
    with patch.object(sys, "path", [os.getcwd(), *sys.path]):
        folder = run("experiment=finetune", *tiny, "model._target_=plain.make")
    assert summary(folder)["steps"] == 8 and "head_lr_scale is not used" in capsys.readouterr().out
