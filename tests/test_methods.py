"""The natural first version of a method is right, or is refused. The methods are in methods.py."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from running import (
    assert_same_weights,
    command,
    curve,
    edited,
    refusal,
    rows,
    run,
    summary,
    weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_editing import STEADY, training_batches, values

import feedline
from models.small import SmallNet

PLAIN_SGD = *STEADY, "optim.lr=0.05", "optim.momentum=0.9", "optim.weight_decay=0.01"


def task(name):
    return f"task._target_=methods.{name}"


def by_hand(tiny):
    """The first network, the optimiser of PLAIN_SGD, and the training batches."""
    torch.manual_seed(0)
    network = SmallNet(3, 3)
    optimizer = torch.optim.SGD(network.parameters(), 0.05, 0.9, weight_decay=0.01)
    return network, optimizer, training_batches(*tiny)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def resumed(*keys, at=3):
    run(*keys, f"max_steps={at}", run_dir="resumed")
    return run(*keys, run_dir="resumed")


def test_a_moving_teacher_equals_plain_pytorch_and_serves_every_mode(tiny, photos):
    keys = *tiny, *PLAIN_SGD, task("MeanTeacher")
    folder = resumed(*keys)
    network, optimizer, batches = by_hand(tiny)
    teacher = copy.deepcopy(network).requires_grad_(False)
    for step, batch in enumerate(batches, 1):
        outputs = network(batch.images)
        loss = F.cross_entropy(outputs, batch.targets) + F.mse_loss(outputs, teacher(batch.images))
        descend(optimizer, loss)
        for own, student in zip(teacher.parameters(), network.parameters()):
            own.lerp_(student.detach(), 1 / (1 + step))
    torch.testing.assert_close(weights(folder), network.state_dict())

    scored = run(*tiny, keys[-1], "mode=eval", "weights=resumed/last.pt", run_dir="eval")
    assert summary(scored)["val"] == pytest.approx(summary(folder)["val"])
    loaded = feedline.load("resumed/last.pt", "cpu", trust="methods.MeanTeacher")
    torch.testing.assert_close(loaded.task.teacher.state_dict(), teacher.state_dict())


def test_a_teacher_made_in_a_step_is_not_lost_and_the_advice_continues_the_run(tiny, monkeypatch):
    import methods

    whole = run(*tiny, task("LateTeacher"), run_dir="whole")
    run(*tiny, task("LateTeacher"), "max_steps=3")
    assert "has teacher." in (said := refusal(*tiny, task("LateTeacher"))) and "setup(" in said
    monkeypatch.setattr(methods.LateTeacher, "setup", methods.MeanTeacher.setup)
    assert_same_weights(run(*tiny, task("LateTeacher")), whole)


@pytest.mark.parametrize("name", ["Hoarder", "SecondLoader"])
def test_whatever_a_task_keeps_resumes_exactly(name, tiny):
    assert_same_weights(resumed(*tiny, task(name), at=5), run(*tiny, task(name)))


def test_nothing_is_written_that_cannot_be_read():
    from torchvision.tv_tensors import Mask

    class Odd(torch.nn.Module):
        def state_dict(self):
            return {"mask": Mask(torch.zeros(2, 2))}

    with pytest.raises(feedline.errors.UserError, match="no checkpoint could give back"):
        feedline.Checkpoints("run", {"odd": Odd()}, torch.device("cpu")).save(1)
    assert not Path("run/last.pt").exists()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("OwnOptimiser", "examples/gan.py"),
        ("InAList", "heads has weights that get gradients"),
        ("LateHead", "late has weights that get gradients"),
        ("HeadInEvalMode", "self.head.train()"),
        ("OwnDataLoader", "more is an iterator"),
        ("OneNumber", '"loss" has the shape []'),
        ("ARow", '"row" has the shape [5, 3]'),
    ],
)
def test_what_would_be_wrong_is_refused_before_a_checkpoint(name, words, tiny):
    assert words in refusal(*tiny, task(name))
    assert not Path("run/last.pt").exists()


@pytest.mark.parametrize(("score", "mode", "best"), [("error", "min", 12), ("kappa", "max", 8)])
def test_a_score_of_ones_own_needs_its_direction(score, mode, best, tiny):
    keys = *tiny, task("Scored"), "epochs=3", f"monitor={score}"
    assert f"monitor_mode={mode}" in refusal(*keys)
    run(*keys, f"monitor_mode={mode}", "max_steps=4")
    other = "max" if mode == "min" else "min"
    assert "monitor_mode was" in refusal(*keys, f"monitor_mode={other}")
    assert summary(run(*keys))["best"]["step"] == best  # the run keeps its direction


def test_evaluate_takes_any_outputs_keeps_lists_and_logs_pictures(tiny, photos):
    keys = task("Autoencoder"), "model._target_=methods.Pairs"
    folder = run(*tiny, *keys, "batch_size=4", "max_steps=2")
    layer = torch.nn.Conv2d(3, 3, 1)
    layer.load_state_dict({name[6:]: value for name, value in weights(folder).items()})
    images, targets = next(iter(feedline.Loader(photos, split="val", image_size=16, device="cpu")))
    errors = (layer(images) - images).square().mean(dim=(1, 2, 3)).detach()
    weighed = (torch.arange(5) * (targets + 1)).sum().item()
    expected = {"loss": errors.mean().item(), "weighed": weighed, "count": 5}
    assert summary(folder)["val"] == pytest.approx(expected, rel=0.02)
    tags = EventAccumulator(str(folder)).Reload().Tags()
    assert {"train/again", "val/again"} <= set(tags["images"]) - set(tags["scalars"])

    keys = *tiny, *keys, "weights=run/last.pt"
    command(*keys, "mode=eval", "nproc=2", "batch_size=4", "run_dir=eval")
    assert summary("eval")["val"] == pytest.approx(expected, rel=0.02)
    losses = [float(row["loss"]) for row in rows("eval")]
    assert losses == pytest.approx(errors.tolist(), rel=0.02)


def test_validation_repeats_its_random_draws_and_what_cannot_be_predicted_is_refused(tiny):
    keys = *tiny, task("Denoiser"), "model._target_=methods.Pairs"
    losses = values(run(*keys, "optim.lr=0", "seed=1"), "val/loss")
    keys = *keys, "weights=run/last.pt"
    assert losses == [summary(run(*keys, "mode=eval", run_dir="eval"))["val"]["loss"]] * 2
    keys, folder = (*keys, "mode=predict"), {"run_dir": "predicted"}
    assert "a forward(model, batch)" in refusal(*keys, **folder)
    keys = *keys, task("DenoiserWithForward")
    assert '"again" must be [N] or [N, K]' in refusal(*keys, **folder)
    assert "predict.flip averages" in refusal(*keys, "predict.flip=true", **folder)


def test_a_model_trains_in_train_mode_but_for_what_is_frozen(tiny):
    saved = weights(run(*tiny, "model._target_=methods.arrives_in_eval_mode"))
    assert (saved["0.1.num_batches_tracked"], saved["1.num_batches_tracked"]) == (8, 0)


def test_weights_train_while_they_are_unfrozen_on_any_ranks_and_after_a_resume(tiny):
    keys = *tiny, *PLAIN_SGD, task("ThawingFeatures")
    network, optimizer, batches = by_hand(tiny)
    for step, batch in enumerate(batches, 1):
        network.features[0].requires_grad_(step >= 3)
        network.features[1].requires_grad_(step <= 5)
        features = network.features(batch.images).mean(dim=(2, 3))
        loss = F.cross_entropy(network.head(features), batch.targets) + features.square().mean()
        descend(optimizer, loss)
    torch.testing.assert_close(weights(resumed(*keys, at=6)), network.state_dict())
    command(*keys, "nproc=2", "run_dir=two")
    torch.testing.assert_close(weights("two"), network.state_dict())


def test_ranks_that_drift_apart_stop_the_run(tiny):
    said = command(*tiny, task("Unwrapped"), "nproc=2", "run_dir=run", status=1)
    assert said.count("By step 1, rank 1 had another model.") == 1 and "Traceback" not in said
    assert not Path("run/last.pt").exists()


def test_a_sharded_model_is_refused_at_the_start(tiny):
    shard = "from torch.distributed.fsdp import fully_shard; model = fully_shard(network)"
    script = edited("    model = wrap(network, cfg)\n", f"    {shard}\n")
    keys = "nproc=2", "run_dir=run", "channels_last=false"
    said = command(*tiny, *keys, script=script.__file__, status=1)
    assert "sharded, as by fully_shard" in said and "Traceback" not in said


def test_a_plateau_scheduler_says_what_to_follow_without_a_loss(tiny):
    keys = *tiny, task("NoLoss"), "+scheduler._target_=torch.optim.lr_scheduler.ReduceLROnPlateau"
    advice = refusal(*keys).split()[-1]
    assert summary(run(*keys, advice, run_dir="other"))["steps"] == 8


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ThreeCalls", "Checkpointed"])
def test_a_step_that_calls_the_model_in_its_own_way_gives_eagers_losses(name, tiny):
    keys = *tiny, task(name), "device=cuda", "model=resnet18", "precision=fp32", "optim.lr=0.001"
    eager = curve(run(*keys, "cuda_graph=false", run_dir="eager"), "train/loss")
    found = curve(run(*keys), "train/loss")
    assert dict(found) == pytest.approx(dict(eager), rel=2e-3)
