"""Networks, optimisers and schedulers that do not suit each other, and work that is no stall."""

import random
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from running import (
    REPO,
    assemble,
    assert_same_weights,
    command,
    curve,
    edited,
    refusal,
    run,
    summary,
    torchrun,
    weights,
)
from torch import nn
from torch.optim import lr_scheduler

from feedline import speed, stall, world
from feedline.checkpoints.migrations import from_format_3
from feedline.tasks import simclr
from feedline.tasks.classification import Classification
from feedline.training import optim

SCHEDULERS = "+scheduler._target_=torch.optim.lr_scheduler."
VIT = "model=timm", "model.name=test_vit", "+model.img_size=32", "image_size=32"
SIMCLR = "experiment=simclr", "task.hidden=16", "task.embedding=16"
CALLS = []


class Net(nn.Module):
    def __init__(self, channels, outputs, **_):
        super().__init__()
        self.conv, self.head = nn.Conv2d(channels, 8, 3), nn.Linear(8, outputs)

    def features(self, images):
        return self.conv(images).mean((2, 3))

    def forward(self, images):
        return self.head(self.features(images))


class Masked(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.mask = nn.Buffer(torch.full((8, 8), -torch.inf).triu(1))

    def features(self, images):
        features = super().features(images)
        return ((features[:, None] + self.mask).softmax(-1) @ features[:, :, None])[..., 0]


class Experts(Net):
    """One layer is never used, and the other only for some images."""

    def __init__(self, **options):
        super().__init__(**options)
        self.spare, self.expert = nn.Linear(8, 8), nn.Linear(8, 8)

    def features(self, images):
        features, chosen = super().features(images), images[:, 0, 0, 0].mul(1e3).long() % 12 == 0
        if self.training:
            with open(f"used_{world.rank()}_of_{world.size()}.txt", "a") as file:
                file.write(str(int(chosen.any())))
        return features + chosen[:, None] * self.expert(features) if chosen.any() else features


class Observer(Net):
    """It changes its state and draws at random in eval mode too."""

    def __init__(self, **options):
        super().__init__(**options)
        self.seen = nn.Buffer(torch.zeros(()))

    def forward(self, images):
        self.seen += 1 + torch.rand(()) + random.random() + np.random.rand()
        return super().forward(images)


class Counting(Classification):
    def __init__(self, dataset, **_):
        super().__init__(len(dataset.classes))

    def forward(self, model, batch):
        CALLS.append(bool(batch.images.any()))
        return model(batch.images)


class WithTeacher(Counting):
    def __init__(self, dataset, **_):
        super().__init__(dataset)
        self.teacher = timm.create_model("test_vit").requires_grad_(False)

    def step(self, model, batch):
        return {"loss": model(batch.images).mean() * self.teacher(batch.images).mean()}


class Laborious(Counting):
    """Its second step computes on the last rank alone, and its `totals` sleep there."""

    def step(self, model, batch):
        CALLS.append(None)
        end = time.monotonic() + 3 * (CALLS.count(None) == 2 and world.rank() == 1)
        while time.monotonic() < end:
            torch.ones(300, 300) @ torch.ones(300, 300)
        return super().step(model, batch)

    def totals(self, kept):
        time.sleep(3 * world.rank())
        return super().totals(kept)


def with_masks():
    rng = np.random.default_rng(0)
    for split in "train", "val":
        for kind, shape, top in ("images", (32, 32, 3), 256), ("masks", (32, 32), 3):
            (folder := Path("scenes", split, kind)).mkdir(parents=True)
            for number in range(4):
                Image.fromarray(rng.integers(0, top, shape, np.uint8)).save(
                    folder / f"{number}.png"
                )
    keys = "data.root=scenes", "image_size=32", "batch_size=4", "loader.workers=0", "device=cpu"
    return "experiment=segmentation", *keys, "max_steps=1"


def test_one_image_in_a_pass_is_refused_for_segmentation_and_the_advice_trains():
    keys = *with_masks(), "model.name=deeplabv3_mobilenet_v3_large"
    message = refusal(*keys, "accumulate=4")
    assert "one image at a time" in message and not curve("run", "train/loss")
    run(*keys, message.split()[-1])


def test_a_classifiers_advice_for_one_image_in_a_pass_trains(tiny):
    keys = *tiny, "model=resnet18", "batch_size=1", "max_steps=1"
    run(*keys, refusal(*keys).split()[-1])


def test_the_outputs_are_checked_for_every_task(tiny):
    wrong = "model._target_=probes.ignores_outputs"
    assert "the task needs [2, 16]" in refusal(*SIMCLR, *tiny, "optim=sgd", "model=small", wrong)
    assert "gives a map" in refusal(*with_masks(), "model=small")
    assert not Path("run/config.yaml").exists()


def test_a_network_that_a_task_holds_is_named(tiny):
    message = refusal(*tiny, "task._target_=test_models.WithTeacher", "image_size=20")
    assert "The task's teacher cannot take inputs of [3, 20, 20]" in message


def test_the_check_runs_no_forward_of_a_task_and_leaves_no_trace(tiny):
    CALLS.clear()
    run(*tiny, "task._target_=test_models.Counting", "max_steps=1")
    assert CALLS and all(CALLS)

    draws = []
    for task in "task._target_=test_models.Counting", "task=auto":  # unchecked, and checked
        random.seed(0), np.random.seed(0)
        network = assemble(*tiny, task, "model._target_=test_models.Observer").network
        draws.append((random.random(), np.random.rand(), torch.rand(()), network.seen))
    assert draws[0] == draws[1]


def test_the_advice_for_a_model_of_one_size_trains(tiny):
    keys = *SIMCLR, *tiny, "model=timm", "model.name=test_vit", "optim=adamw", "max_steps=1"
    run(*keys, *re.findall(r"'(\S+=\S+)'", refusal(*keys)))


def test_a_recipes_muon_is_refused_for_a_transformer_and_both_advices_train(tiny, capsys):
    keys = *SIMCLR, *tiny, *VIT, "val_image_size=32", "max_steps=1"
    other, same = re.findall(r"optim=\w+", refusal(*keys))
    assert "Muon" not in weights(run(*keys, other), key="config")["optim"]["_target_"]
    run(*keys, same, run_dir="kept")
    assert "Warning: Muon" in capsys.readouterr().out
    assert summary(run("max_steps=2", run_dir="kept"))["steps"] == 2


@pytest.mark.parametrize("model", ["small", "resnet9", "resnet18", "speednet"])
def test_muon_is_taken_for_normed_convolutions(model, tiny):
    assemble(*SIMCLR, *tiny, f"model={model}", "image_size=32")


def test_muon_is_refused_for_trained_convolutions(tiny):
    run(*tiny, "max_steps=1")
    assert "rescale" in refusal(*SIMCLR, *tiny, "weights=run/last.pt", run_dir="tuned")


def test_a_moving_average_keeps_an_infinite_mask(tiny):
    folder = run(*tiny, "model._target_=test_models.Masked", "ema_decay=0.99")
    assert torch.equal(weights(folder, key="ema")["mask"], weights(folder)["mask"])


def test_layers_that_go_unused_train_on_two_ranks_as_on_one(tiny):
    keys = *tiny, "model._target_=test_models.Experts", "optim.weight_decay=0.1", "epochs=4"
    command(*keys, "accumulate=2", "nproc=2", "run_dir=two")
    assert_same_weights("two", run(*keys), 1e-5)
    uses = zip(*(Path(f"used_{rank}_of_2.txt").read_text() for rank in range(2)))
    assert {("0", "0"), ("0", "1"), ("1", "0")} <= set(uses)


def test_timms_scheduler_is_refused(tiny):
    keys = "+scheduler._target_=timm.scheduler.CosineLRScheduler", "+scheduler.t_initial=3"
    assert "Leave the keys of scheduler out" in refusal(*tiny, *keys)


def two_layers():
    groups = [{"params": [torch.zeros(1)], "lr_scale": scale} for scale in (0.01, 3)]
    return torch.optim.SGD(groups, 0.1, momentum=0.9)


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.CosineAnnealingLR(o, 6, eta_min=0.02),
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3, eta_min=0.02),
        lambda o: lr_scheduler.OneCycleLR(o, 0.3, 9),
        lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, min_lr=0.005),
        lambda o: torch.optim.swa_utils.SWALR(o, 0.05, 4),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 4, 0.02)], [3]
        ),
    ],
)
def test_each_layer_keeps_its_share_under_any_scheduler(make):
    optimizers = plain, scaled = torch.optim.SGD([torch.zeros(1)], 0.1, momentum=0.9), two_layers()
    schedulers = make(plain), make(scaled)
    optim.scale_rates(scaled, schedulers[1])
    for _ in range(8):
        rate = plain.param_groups[0]["lr"]
        assert [g["lr"] for g in scaled.param_groups] == pytest.approx([0.01 * rate, 3 * rate])
        for optimizer, scheduler in zip(optimizers, schedulers):
            optimizer.step()
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))


@pytest.mark.parametrize("keys", ["", f"{SCHEDULERS}CosineAnnealingLR +scheduler.T_max=8"])
def test_scaled_rates_resume_exactly(keys, tiny):
    keys = *tiny, "layer_decay=0.5", "head_lr_scale=3", *keys.split()
    run(*keys, "max_steps=3")
    assert_same_weights(run(*keys), run(*keys, run_dir="unbroken"))


def test_a_scheduler_built_in_the_script_keeps_the_shares(tiny):
    built = "optim.make_scheduler(cfg, optimizer, steps_per_epoch)"
    script = edited(built, "torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, 8)")
    named = run(*tiny, "layer_decay=0.5", f"{SCHEDULERS}OneCycleLR", "+scheduler.max_lr=0.2")
    assert_same_weights(named, run(*tiny, "layer_decay=0.5", script=script, run_dir="built"))


@pytest.mark.parametrize("name", ["CosineAnnealingWarmRestarts", "OneCycleLR", "SequentialLR"])
def test_a_scheduler_of_format_3_goes_on_as_it_would_have(name):
    """That format's scheduler saw the scaled rates, and got its `max_lr` by group."""

    def build(optimizer, max_lr):
        if name == "CosineAnnealingWarmRestarts":
            return lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3, eta_min=0.02)
        first = lr_scheduler.ConstantLR(optimizer) if name == "SequentialLR" else None
        cycle = lr_scheduler.OneCycleLR(optimizer, max_lr, 9, div_factor=10)
        return lr_scheduler.SequentialLR(optimizer, [first, cycle], [2]) if first else cycle

    before, now = two_layers(), two_layers()
    for group in before.param_groups:
        group["lr"] *= group["lr_scale"]
    old, new = build(before, [0.003, 0.9]), build(now, 0.3)
    optim.scale_rates(now, new)
    keys = {"_target_": name, "div_factor": 10}
    if name == "SequentialLR":
        keys["schedulers"] = [{"_target_": "ConstantLR"}, keys | {"_target_": "OneCycleLR"}]
    saved = torch.load(REPO / "tests/fixtures/format3/runs/scheduled/stopped/last.pt")
    saved |= {"scheduler": old.state_dict(), "scheduler_class": name}
    saved |= {"param_groups": [{"lr": group["lr"]} for group in before.param_groups]}
    saved["config"]["scheduler"] = keys
    saved = from_format_3(saved)
    for group, settings in zip(now.param_groups, saved["optimizer"]["param_groups"]):
        group.update(settings)
    new.load_state_dict(saved["scheduler"])
    for _ in range(5):
        before.step(), old.step(), now.step(), new.step()
        assert [g["lr"] for g in now.param_groups] == pytest.approx(old.get_last_lr())


@pytest.mark.parametrize("names", ["bee cat dog", "cat dog", "x y z"])
def test_a_head_is_matched_by_class_name(names, tiny, photos):
    before, old = weights(run(*tiny, "max_steps=1")), ["ant", "bee", "cat"]
    for split in "train", "val":
        for name, source in zip(names.split(), old):
            shutil.copytree(photos / split / source, Path("other", split, name))
    keys = *tiny, "data.root=other", "seed=1"
    fresh = assemble(*keys).network.state_dict()
    for key, value in assemble(*keys, "weights=run/last.pt").network.state_dict().items():
        expected = before[key]
        if key.startswith("head"):
            rows = enumerate(names.split())
            expected = [expected[old.index(n)] if n in old else fresh[key][i] for i, n in rows]
        assert torch.equal(value, torch.stack([*expected])), key


def test_the_knn_score_does_not_depend_on_how_many_pairs_are_compared_at_once(device, monkeypatch):
    dataset, rng = SimpleNamespace(example_target=0, classes="abc"), np.random.default_rng(0)
    task = simclr.SimCLR(dataset, 8, 8, 8, 0.2, 5)
    embeddings, classes = rng.normal(size=(50, 8)).astype(np.float32), rng.integers(0, 3, 50)
    kept = {"_index": np.arange(50), "_embedding": embeddings, "_class": classes}
    expected = task.totals(kept)
    monkeypatch.setattr(simclr, "PAIRS_AT_ONCE", 120)
    assert task.to(device).totals(kept) == pytest.approx(expected)


def test_a_simclr_sweep_runs_under_torchrun(tiny):
    launcher = torchrun("--standalone", "--nproc-per-node=2")
    keys = *SIMCLR, *tiny, "model=small", "max_steps=2", "run_dir=sweep"
    assert "FutureWarning" not in command("-m", "seed=1,2", *keys, launcher=launcher)
    assert len([*Path("sweep").glob("seed=*/last.pt")]) == 2


def test_ranks_wait_for_one_that_works(tiny):
    keys = "task._target_=test_models.Laborious", "stall_timeout=2", "max_steps=2"
    command(*tiny, *keys, "nproc=2", "run_dir=run")


def test_on_one_rank_only_a_wait_for_a_batch_is_a_stall(monkeypatch):
    ended = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(stall, "TICK", 0.02)
    monkeypatch.setattr(stall, "GRACE", 0)
    monkeypatch.setattr(stall, "leave", lambda status: (ended.append(status), timer.done.set()))
    timer = stall.StallTimer(0.5)
    time.sleep(1)
    assert not ended
    with timer.waiting():
        for _ in range(20):  # as while a cache is filled
            time.sleep(0.04)
            stall.note_progress()
        assert not ended
        end = time.monotonic() + 20
        while not ended and time.monotonic() < end:  # a loader that spins is not at work
            pass
    assert ended == [1]


def test_a_run_of_one_step_claims_no_share_of_a_ceiling(tiny, capsys):
    result = summary(run(*tiny, "max_steps=1", "report=true"))
    assert "of_ceiling" not in result and result["data_wait"] is None
    assert "of ceiling" not in capsys.readouterr().out


@pytest.mark.parametrize(("budget", "larger"), [("null", False), ("1e-5", True)])
def test_only_remedies_that_apply_are_advised(budget, larger, tiny):
    found, script = (
        [],
        edited("meter)\n\n\ndef main", "meter)\n    see(train_loader)\n\n\ndef main"),
    )
    script.see = lambda loader: found.append(speed.remedies(loader.feed, graphed=False))
    run(*tiny, "loader=cached", f"loader.budget_gb={budget}", script=script)
    assert found[0]["host"] == [] and "loader=cached" not in found[0]["data"]
    assert ("a larger loader.budget_gb" in found[0]["data"]) == larger
