"""Exported formats, more from mode=predict, feedline.load, sweeps and early stopping."""

import os
import re
import runpy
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
from PIL import Image
from running import (
    ONE_LEVEL,
    REPO,
    assemble,
    curve,
    environment,
    refusal,
    rows,
    run,
    summary,
    weights,
)
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from test_releases import FORMAT_1

import feedline
from feedline.config import command_line
from feedline.errors import UserError
from feedline.modes import predict
from models.small import SmallNet

USE = "weights=run/last.pt", "loader.workers=0", "device=cpu"


TIMM = "model=timm", "model.name=test_vit", "+model.img_size=32", "image_size=32"


def manual_examples():
    page = (REPO / "docs/models.md").read_text()
    return [code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "EXPORT" in code]


def save_turned(image, path):
    (exif := Image.Exif())[0x0112] = 6
    image.save(path, exif=exif)


def test_the_manuals_examples_run_each_format_without_feedline(tiny, photos):
    pytest.importorskip("onnxruntime")
    run(*tiny, *TIMM, "ema_decay=0.9", "augment.interpolation=bicubic", "augment.mean=[0.3]")
    run("mode=export", *USE, "export.formats=[pt2,onnx,safetensors]", run_dir="EXPORT")
    save_turned(pillow(photos / "val/ant/000.jpg"), "photo.jpg")
    (row,) = rows(run(*USE, "mode=predict", "data.root=photo.jpg", run_dir="labels"))
    script = "import sys\nsys.modules['feedline'] = None\n" + "".join(
        f"exec({code!r}, {{}})\n" for code in manual_examples()
    )
    lines = subprocess.check_output(
        [sys.executable, "-c", script], text=True, env=environment(warm=True)
    ).splitlines()
    assert len(lines) == 3
    for name, confidence in map(str.split, lines):
        assert name == row["predicted"]
        assert float(confidence) == pytest.approx(float(row["confidence"]), abs=1e-3)


@pytest.mark.parametrize(
    "keys",
    [
        "augment=fit image_size=[17,24] data.max_value=4095",
        "image_size=[24,16] data.max_side=40 data.background=[0,90,200]",
        "+augment.val.squash=true augment.interpolation=bicubic data.background=null",
    ],
)
def test_the_exported_preprocessing_gives_the_models_own_input(keys, tiny, photos):
    run(*tiny, "max_steps=1", *keys.split())
    run("mode=export", *USE, "export.formats=[safetensors]", run_dir="out")
    image = pillow(photos / "val/ant/000.jpg").resize((75, 46))
    save_turned(image, "turned.jpg")
    Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 16).save("deep.png")
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    image.save("clear.png")
    save_turned(Image.effect_noise((333, 250), 200).convert("RGB"), "large.jpg")
    names = ["turned.jpg", "deep.png", "clear.png", "large.jpg"]
    model = feedline.load("run/last.pt", "cpu")
    inputs = []
    model.module.register_forward_pre_hook(lambda _, given: inputs.extend(given))
    model(names)
    made = np.concatenate([*map(runpy.run_path("out/preprocess.py")["preprocess"], names)])
    np.testing.assert_allclose(made, inputs[0], atol=2 * ONE_LEVEL)


def test_timm_is_not_given_a_transform_with_the_wrong_border(tiny, photos, capsys):
    run(*tiny, *TIMM, "max_steps=1", "augment=fit")
    run("mode=export", *USE, "export.formats=[safetensors]", run_dir="EXPORT")
    assert not Path("EXPORT/config.json").exists()
    pillow(photos / "val/ant/000.jpg").resize((90, 30)).save("photo.jpg")
    exec(manual_examples()[2], example := {})
    expected = feedline.load("run/last.pt", "cpu")("photo.jpg").probabilities[0]
    torch.testing.assert_close(example["chances"], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("keys", "size"),
    [
        ("model.name=vit_tiny_patch16_384 +model.depth=1", 384),
        ("model.name=swinv2_tiny_window8_256 +model.depths=[1] +model.num_heads=[3]", 256),
        ("model.name=test_vit +model.dynamic_img_size=true", 48),  # its weights are for 160
    ],
)
def test_timm_loads_a_model_whose_weights_depend_on_the_size(keys, size, tiny, photos):
    run(*tiny, "max_steps=1", "model=timm", f"image_size={size}", *keys.split())
    run("mode=export", *USE, "export.formats=[safetensors]", run_dir="out")
    model = timm.create_model("local-dir:out", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = transform(pillow(path := photos / "val/ant/000.jpg"))[None]
    assert images.shape[2:] == (size, size)
    expected = feedline.load("run/last.pt", "cpu")(path).probabilities
    torch.testing.assert_close(model(images).softmax(1), expected, atol=2e-3, rtol=0)


def test_a_second_export_replaces_the_first_and_spares_the_users_files(tiny):
    def names():
        return {path.name for path in Path("out").glob("[mc]o*")} - {"config.yaml", "model.json"}

    run(*tiny, "max_steps=1")
    export, other = ("mode=export", *USE, "run_dir=out"), "export.formats=[safetensors]"
    run(*export, other)
    Path("out/model.onnx").write_text("mine")
    Path("out/config.json").write_text("mine")
    run(*export)
    assert names() == {"model.pt2", "model.onnx", "config.json"}

    Path("out/model.pt2").write_text("mine, quantised")
    assert "holds model.pt2," in refusal(*export, other)
    Path("out/model.pt2").rename("out/model.safetensors")
    assert "holds model.safetensors," in refusal(*export, other)
    Path("out/.exported.json").unlink()  # as a release without manifests left it
    assert "holds config.json, model.onnx" in refusal(*export, other)
    assert all(Path("out", name).read_text().startswith("mine") for name in names())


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
    model = feedline.load("run/last.pt", "cpu", trust="probes.Heavy")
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
    with pytest.raises(UserError, match="batch_size"):
        model([torch.zeros(3, 9, 9, dtype=torch.uint8)], batch_size=-1)
    for device in "gpu", "", torch.cuda.device_count(), f"cuda:{torch.cuda.device_count()}":
        with pytest.raises(UserError, match="Choose from: cpu"):
            feedline.load(FORMAT_1 / "runs/augmented/stopped/last.pt", device)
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
