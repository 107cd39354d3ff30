import math
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from photos import MEAN, STD, make_folder, pillow, validation_crop
from running import (
    REPO,
    assert_same_weights,
    curve,
    environment,
    loading,
    pair,
    refusal,
    run,
    summary,
    weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim import lr_scheduler
from torchvision.datasets import ImageFolder

from feedline.training.optim import WarmupThenDecay
from models.small import SmallNet


@pytest.mark.slow
def test_the_default_run_learns_and_fills_its_folder(device):
    (folder,) = run(f"device={device}", run_dir=None).iterdir()
    result = summary(folder)
    assert result["val"]["top1"] > 90
    assert (result["steps"], result["val"]["count"], result["skipped"]) == (300, 300, [])
    assert (result["loader"], result["world_size"]) == ("cached", 1)
    assert result["classes"] == sorted(os.listdir("datasets/demo/train"))
    assert result["images_per_s"] > 0 and 0 <= result["data_wait"] <= 1
    assert OmegaConf.to_container(OmegaConf.load(folder / "config.yaml"))["image_size"] == 32
    SmallNet(3, 6).load_state_dict(weights(folder, "best.pt"))
    board = EventAccumulator(str(folder)).Reload()
    assert board.Tags()["images"] == ["train/samples"]
    for tag in "train/loss", "train/lr", "val/top1":
        steps, values = zip(*curve(folder, tag))
        assert tuple(event.step for event in board.Scalars(tag)) == steps
        assert [event.value for event in board.Scalars(tag)] == pytest.approx(values)


def test_a_grid_of_samples_that_cannot_be_drawn_is_reported(tiny, monkeypatch, capsys):
    monkeypatch.setattr("feedline.logger.to_unit_range", lambda _: 1 / 0)
    assert summary(run(*tiny, "max_steps=1"))["steps"] == 1
    assert "no grid of samples: division by zero" in "".join(capsys.readouterr())


@pytest.mark.parametrize("optim", ["sgd", "adamw"])
def test_the_loop_equals_a_textbook_one(optim, tiny):
    arguments = *tiny, f"optim={optim}", "label_smoothing=0.1", "clip_grad=0.5"
    folder = run(*arguments, "schedule.warmup_epochs=0")
    torch.manual_seed(0)
    model = SmallNet(3, 3).to(memory_format=torch.channels_last)
    if optim == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.05)
    scheduler, losses = lr_scheduler.CosineAnnealingLR(optimizer, 8), []
    with loading(*arguments) as (_, jobs, batches):
        training = [batch for job, batch in zip(jobs, batches) if job.split == "train"]
    for images, targets in map(pair, training):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), targets, label_smoothing=0.1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    torch.testing.assert_close(weights(folder), model.state_dict(), atol=1e-4, rtol=0)
    assert [loss for _, loss in curve(folder, "train/loss")] == pytest.approx(losses, abs=1e-4)


def test_warm_up_and_step_decay_equal_pytorchs_schedulers():
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.4)
    warm_up = lr_scheduler.LinearLR(optimizer, 1 / 5, total_iters=4)
    both = lr_scheduler.ChainedScheduler([warm_up, lr_scheduler.StepLR(optimizer, 20, 0.1)])
    keys = {"warmup_epochs": 0.5, "decay": "step", "step_epochs": 2, "step_factor": 0.1}
    ours = WarmupThenDecay(torch.optim.SGD([torch.zeros(1)], 0.4), OmegaConf.create(keys), 7, 10)
    for _ in range(70):
        assert ours.get_last_lr() == pytest.approx(both.get_last_lr())
        ours.optimizer.step()
        ours.step()
        optimizer.step()
        both.step()


def test_accumulation_gives_the_same_weights(tiny):
    assert_same_weights(run(*tiny), run(*tiny, "accumulate=3", run_dir="split"), 1e-5)


def test_validation_equals_a_plain_one_and_eval_repeats_it(tiny):
    photos = make_folder(Path("ten"), 20, 21, classes="abcdefghij")
    keys = "model.width=8", "batch_size=4", "max_steps=3", "label_smoothing=0.2"
    folder = run(*tiny, *keys, "data.root=ten")
    model = SmallNet(3, 10, width=8)
    model.load_state_dict(weights(folder))
    paths, labels = zip(*ImageFolder(photos / "val").samples)
    outputs = model((torch.stack([validation_crop(pillow(p), 16) for p in paths]) - MEAN) / STD)
    ahead = (outputs > outputs[range(21), labels][:, None]).sum(dim=1)  # of the right class
    assert (ahead == 4).any() and (ahead == 5).any()
    expected = {
        "top1": 100 * (ahead < 1).float().mean().item(),
        "top5": 100 * (ahead < 5).float().mean().item(),
        "loss": F.cross_entropy(outputs, torch.tensor(labels)).item(),
        "count": 21,
    }
    assert {k: summary(folder)["val"][k] for k in expected} == pytest.approx(expected, abs=5e-3)
    arguments = "data=folder", f"data.root={photos}", "device=cpu", "weights=run/last.pt"
    scored = run("mode=eval", *arguments, run_dir="scored")
    assert summary(scored)["val"] == pytest.approx(summary(folder)["val"])


def test_best_is_the_checkpoint_that_scored_highest(tiny):
    folder = run(*tiny, "epochs=6")
    best_step, _ = max(curve(folder, "val/top1"), key=lambda point: point[::-1])
    assert torch.load(folder / "best.pt", weights_only=True)["step"] == best_step


def test_weights_start_a_new_run(tiny):
    first = run(*tiny)
    assert_same_weights(first, run(*tiny, "weights=run/last.pt", "optim.lr=0", run_dir="second"))
    assert "do not fit" in refusal(*tiny, "weights=run/last.pt", "model.width=4", run_dir="third")


@pytest.mark.parametrize("model", ["resnet18", "resnet50", "timm model.name=test_convnext"])
def test_the_head_follows_the_data(model, tiny):
    folder = run(*tiny, *f"model={model}".split(), "image_size=32", "max_steps=1", "optim.lr=1e-3")
    assert list(weights(folder).values())[-1].shape == (3,)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_float32(precision, device, tiny):
    arguments = *tiny, f"device={device}", "max_steps=3", "optim.lr=0.01"
    full = curve(run(*arguments, "precision=fp32"), "train/loss")
    mixed = curve(run(*arguments, f"precision={precision}", run_dir="mixed"), "train/loss")
    assert mixed != full
    assert all(math.isclose(a, b, rel_tol=0.03) for (_, a), (_, b) in zip(mixed, full))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("batch_size=64", "48 training samples, fewer than one batch of 64"),
        ("accumulate=5", "multiple of 5"),
        ("epochs=many", "epochs=many: it must be a valid integer"),
        ("loader.workers=-1", "loader.workers=-1"),
        ("precision=half", "it must be 'auto', 'bf16'"),
        ("data.root=/nowhere/Bücher(1)", "/nowhere/Bücher(1) is not a folder"),
        ("data.root=~/nowhere", os.path.expanduser("~/nowhere")),
        ("model=timm", "model.name is not set"),
        ("model=timm model.name=resnet81", "resnet18"),
        ("+loader.speed=11", "speed"),
        ("optim.momentum=-1", "momentum"),
        ("augment.train.scale=[1,0.1]", "augment.train.scale"),
        ("weights=missing.pt", "missing.pt is not a file"),
        ("mode=eval", "needs weights="),
    ],
)
def test_a_mistake_gets_a_few_lines(arguments, expected, tiny):
    assert expected in refusal(*tiny, *arguments.split())


def test_help_works(capsys):
    with pytest.raises(SystemExit) as stop:
        run("--help")
    assert stop.value.code == 0 and "gpu_decode" in capsys.readouterr().out


def test_a_terminal_gets_a_bar_and_a_pipe_gets_lines(tiny, capsys):
    run(*tiny)
    piped = capsys.readouterr().out
    assert "\r" not in piped and piped.count("images/s, ") == 8

    screen, terminal = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "30"], stdin=terminal, check=True)
    arguments = [sys.executable, REPO / "train.py", *tiny, "max_steps=2"]
    subprocess.run(arguments, stdout=terminal, check=True, env=environment(warm=True))
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert any(all(word in bar for word in ("|", "left", "loss")) for bar in shown.split("\r"))


def test_a_target_that_cannot_be_imported_names_the_cause(tiny, tmp_path, monkeypatch):
    (tmp_path / "my_nets").mkdir()
    (tmp_path / "my_nets" / "net.py").write_text("import absent_library")
    monkeypatch.syspath_prepend(tmp_path)
    assert "absent_library" in refusal(*tiny, "model._target_=my_nets.net.Net")
