"""An edit does what it says. Most of these are taken from docs/extending.md as it stands."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from running import (
    REPO,
    assert_same_weights,
    command,
    curve,
    edited,
    loading,
    pair,
    refusal,
    rows,
    run,
    summary,
    weights,
)
from test_releases import fork, python
from torch.optim import lr_scheduler

from models.resnet9 import ResNet9
from models.small import SmallNet

PAGE = (REPO / "docs/extending.md").read_text()
STEADY = "schedule.warmup_epochs=0", "schedule.decay=step"
SCHEDULERS = "+scheduler._target_=torch.optim.lr_scheduler."
TOP_OF_LOOP = " step += 1\n"


def as_documented(heading):
    """train.py with the diffs of that section."""
    section = PAGE.partition(f"### {heading}")[2].partition("\n#")[0]
    changes = []
    for diff in re.findall(r"```diff\n(.*?)```", section, re.DOTALL):
        for left_out in "+-":
            changes.append("".join(x[1:] for x in diff.splitlines(True) if x[0] != left_out))
    assert changes
    return edited(*changes)


def test_unfreezing_as_documented_trains_the_backbone_from_the_second_epoch(tiny):
    first, script = weights(run(*tiny, "max_steps=1", run_dir="first")), as_documented("Unfreezing")
    keys = *tiny, "weights=first/last.pt", "freeze_backbone=true"
    for stop, has_moved in (4, False), (6, True):
        now = weights(run(*keys, f"max_steps={stop}", script=script))
        assert [not now[name].equal(first[name]) for name in first][:16] == [has_moved] * 16
    assert_same_weights(run(*keys, script=script), run(*keys, script=script, run_dir="whole"))


def test_mlflow_as_documented_gets_each_validation(tiny, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("mlruns").absolute().as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    folder = run(*tiny, script=as_documented("W&B or MLflow"))
    logged = mlflow.MlflowClient().get_metric_history(mlflow.active_run().info.run_id, "loss")
    mlflow.end_run()
    assert [(each.step, each.value) for each in logged] == curve(folder, "val/loss")


def test_a_transformers_model_as_documented_trains_in_train_mode(tiny, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "num_labels": 7}
    transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).save_pretrained(
        "hf"
    )
    code = re.search(r"(?s)from_transformers.py`:\s+```python\n(.*?)```", PAGE)[1]
    Path("from_transformers.py").write_text(code)
    monkeypatch.syspath_prepend(".")
    keys = "model._target_=from_transformers.Classifier", "+model.name=hf"
    saved = weights(run(*tiny, *keys, "~model.width", "~model.dropout", "~model.pretrained"))
    assert {int(saved[name]) for name in saved if "num_batches" in name} == {8}
    assert saved["inner.classifier.1.weight"].shape == (3, 8)


def in_the_loop(*lines):
    return TOP_OF_LOOP, TOP_OF_LOOP + "".join(f"{' ' * 16}{line}\n" for line in lines)


def values(folder, tag):
    return [value for _, value in curve(folder, tag)]


def training_batches(*arguments):
    with loading(*arguments) as (_, jobs, batches):
        return [batch for job, batch in zip(jobs, batches) if job.split == "train"]


def assert_resumes_exactly(*arguments, **options):
    unbroken = run(*arguments, run_dir="unbroken", **options)
    run(*arguments, "max_steps=3", **options)
    assert_same_weights(run(*arguments, **options), unbroken)
    for tag in "train/loss", "train/lr":
        assert curve("run", tag) == curve(unbroken, tag)


@pytest.fixture
def tempered(tiny, monkeypatch):
    """The keys for a run of the documented task that has a parameter, a buffer and a counter."""
    Path("tempered.py").write_text(re.search(r"tempered.py`:\s+```python(.*?)```", PAGE, re.S)[1])
    monkeypatch.syspath_prepend(Path.cwd())
    yield *tiny, "task._target_=tempered.Tempered", "+task.penalty=0.01", "~task.label_smoothing"
    sys.modules.pop("tempered", None)


def test_a_loss_follows_the_step(device, tiny, capsys):
    script = as_documented("A loss that follows the step")
    keys = *tiny, "model=resnet18", "epochs=3", f"device={device}", "deterministic=true"
    keys += ("optim.lr=0",)  # so that the factor alone tells the runs apart
    ramped = run(*keys, "+schedule.ramp_steps=10", script=script)
    assert ("replayed as CUDA graphs" in capsys.readouterr().out) == (device == "cuda")
    plain = values(run(*keys, "cuda_graph=false", run_dir="plain"), "train/loss")
    expected = [loss * min(1, step / 10) for step, loss in enumerate(plain, 1)]
    assert values(ramped, "train/loss") == pytest.approx(expected, rel=1e-5)


@pytest.mark.gpu
def test_the_default_graph_freezes_no_factor_branch_or_print(tiny, capsys):
    backward = '            amp.scaler.scale(scalars["loss"]'
    lines = (
        'scalars["loss"] = scalars["loss"] * min(1, step / 10)',
        'if step > 15: scalars["loss"] += optim.weights_of(optimizer)[0].square().sum()',
        'print("in step", step)',
    )
    script = edited(backward, "".join(f"{' ' * 12}{line}\n" for line in lines) + backward)
    keys = *tiny, "model=resnet18", "epochs=5", "device=cuda", "deterministic=true"
    replayed, output = run(*keys, script=script), capsys.readouterr().out
    assert "replayed as CUDA graphs" in output
    assert re.findall(r"in step (\d+)", output) == [str(step) for step in range(1, 21)]
    eager = run(*keys, "cuda_graph=false", script=script, run_dir="eager")
    assert curve(replayed, "train/loss") == curve(eager, "train/loss")
    assert_same_weights(replayed, eager)


@pytest.mark.parametrize("keys", ["loader=pinned", "loader=auto profile=true"])
def test_the_step_gets_each_real_batch_once_and_nothing_else(keys, device, tiny):
    seen = "    passes: list[dict[str, Tensor]] = []\n"
    script = edited(seen, f"    SEEN.append((step, batch.clone()))\n{seen}")
    script.SEEN, arguments = [], (*tiny, "epochs=5", f"device={device}", *keys.split())
    run(*arguments, script=script)
    assert [step for step, _ in script.SEEN] == list(range(1, 21))
    for (_, batch), expected in zip(script.SEEN, training_batches(*arguments), strict=True):
        assert torch.equal(batch.images, expected.images)


def test_a_tasks_parameter_and_running_centre_equal_a_textbook_loop(tiny, tempered):
    folder = run(*tempered, *STEADY, "epochs=5", "optim.lr=0.02")
    torch.manual_seed(0)
    model, log_scale, centre = SmallNet(3, 3), torch.zeros((), requires_grad=True), torch.zeros(3)
    optimizer = torch.optim.SGD([*model.parameters(), log_scale], 0.02, 0.9, weight_decay=1e-4)
    spreads = []
    for images, targets in map(pair, training_batches(*tiny, "epochs=5")):
        outputs = model(images) * log_scale.exp()
        centre = 0.9 * centre + 0.1 * outputs.detach().mean(dim=0)
        spreads.append((outputs - centre).square().mean())
        optimizer.zero_grad()
        (F.cross_entropy(outputs, targets) + 0.01 * spreads[-1]).backward()
        optimizer.step()
    expected = {"log_scale": log_scale.detach(), "centre": centre, "calls": 20}
    torch.testing.assert_close(dict(weights(folder, key="task")), expected, atol=1e-3, rtol=0)
    assert log_scale.abs() > 0.01
    assert values(folder, "train/spread") == pytest.approx([s.item() for s in spreads], abs=1e-3)


def test_a_task_with_state_resumes_exactly_and_is_scored_as_trained(device, tempered):
    arguments = *tempered, f"device={device}", "deterministic=true"
    assert_resumes_exactly(*arguments)
    torch.testing.assert_close(weights("run", key="task"), weights("unbroken", key="task"))
    scored = run(*arguments, "mode=eval", "weights=run/last.pt", run_dir="scored")
    assert summary(scored)["val"] == pytest.approx(summary("run")["val"])


def test_two_ranks_train_a_tasks_parameter_as_one_does(tempered):
    arguments = *tempered, "+task.penalty=0"  # each rank has a centre of its own
    command(*arguments, "nproc=2", "run_dir=two")
    assert_same_weights("two", run(*arguments), 1e-5)
    one, two = (weights(folder, key="task")["log_scale"] for folder in ("run", "two"))
    assert one.abs() > 0.01 and (two - one).abs() < 1e-5


def test_two_ranks_resume_their_own_state_in_a_step_of_two_forward_passes(tempered):
    source = Path("tempered.py").read_text()
    twice = "(self.forward(model, batch) + model(batch.images.flip(3))).float()"
    Path("tempered.py").write_text(source.replace("self.forward(model, batch).float()", twice))
    arguments = *tempered, "model=resnet9", "model.width=4", "optim.lr=0.01", "nproc=2"
    command("-m", *arguments, "max_steps=3,8", "run_dir=two")
    command(*arguments, "run_dir=two/0")
    assert_same_weights("two/0", "two/1")
    assert curve("two/0", "train/spread") == curve("two/1", "train/spread")


def test_an_entry_of_ones_own_resumes(device, tiny):
    keys = *tiny, f"device={device}", "deterministic=true"
    assert_resumes_exactly(*keys, script=as_documented("State of your own"))
    lowest = torch.tensor(values("run", "train/loss")).cummin(0).values.tolist()
    assert values("run", "train/lowest") == lowest and weights("run", key="lowest") == lowest[-1]


@pytest.mark.parametrize(
    ("entry", "use"),
    [
        ("0", "state['own'] += 1; factor = state['own']"),
        ("(kept := [])", "kept.append(step); factor = len(kept)"),
        ("(kept := {})", "kept[step] = 1; factor = len(kept)"),
        ("(kept := torch.zeros(2))", "factor = kept.add_(1).sum()"),
        ("(kept := torch.zeros(2).numpy())", "kept += 1; factor = kept.sum()"),
        ("(kept := torch.Generator().manual_seed(1))", "factor = torch.rand((), generator=kept)"),
        ("(kept := nn.BatchNorm2d(3))", "kept(batch.images); factor = kept.running_var.sum()"),
    ],
)
def test_any_kind_of_entry_resumes(entry, use, tiny):
    last = '"scaler": amp.scaler,'
    edit = in_the_loop(use, "batch.images.add_(float(factor) / 10)")
    assert_resumes_exactly(*tiny, script=edited(last, f'{last} "own": {entry},', *edit))


@pytest.mark.parametrize(
    ("entry", "said"), [('"own": range(3)', "cannot be"), ('"step": 1', "Ren")]
)
def test_an_entry_that_cannot_be_saved_is_refused_at_once(entry, said, tiny):
    last = '"scaler": amp.scaler,'
    assert said in refusal(*tiny, script=edited(last, f"{last} {entry},"))
    assert not curve("run", "train/loss")


def rates_of(make, scores=None):
    """What PyTorch's scheduler gives a plain optimiser in eight steps."""
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1, momentum=0.9)
    scheduler, rates = make(optimizer), []
    for step in range(1, 9):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if not scores:
            scheduler.step()
        elif step in scores:
            scheduler.step(scores[step])
    return pytest.approx(rates)


def test_a_scheduler_built_in_the_script_is_followed_logged_and_resumed(tiny):
    assert_resumes_exactly(*tiny, script=as_documented("Another scheduler"))
    assert values("run", "train/lr") == rates_of(lambda o: lr_scheduler.OneCycleLR(o, 0.2, 8))
    named = run(*tiny, f"{SCHEDULERS}OneCycleLR", "+scheduler.max_lr=0.2", run_dir="named")
    assert_same_weights("run", named)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("StepLR", {"step_size": 2, "gamma": 0.5}),
        ("MultiStepLR", {"milestones": [2, 5]}),
        ("CosineAnnealingWarmRestarts", {"T_0": 3}),
        ("CyclicLR", {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2}),
    ],
)
def test_any_scheduler_can_be_named(name, options, tiny):
    keys = (f"+scheduler.{key}={value}" for key, value in options.items())
    assert_resumes_exactly(*tiny, SCHEDULERS + name, *keys)
    assert values("run", "train/lr") == rates_of(lambda o: vars(lr_scheduler)[name](o, **options))


def test_a_plateau_scheduler_follows_the_validation_loss(tiny):
    keys = f"{SCHEDULERS}ReduceLROnPlateau", "+scheduler.patience=0", "+scheduler.threshold=0.5"
    assert_resumes_exactly(*tiny, *keys, "validate_every=2")
    losses, rates = dict(curve("unbroken", "val/loss")), values("run", "train/lr")
    plateau = lr_scheduler.ReduceLROnPlateau
    assert rates == rates_of(lambda o: plateau(o, patience=0, threshold=0.5), losses)
    assert rates[-1] < rates[0]


def test_a_rate_set_by_hand_is_the_one_logged(tiny):
    folder = run(*tiny, script=edited(*in_the_loop('optimizer.param_groups[0]["lr"] = 1 / step')))
    assert values(folder, "train/lr") == [1 / step for step in range(1, 9)]


def assert_best_is_right(folder):
    step, _ = min(curve(folder, "val/loss"), key=lambda point: point[1])
    assert summary(folder)["best"]["step"] == weights(folder, "best.pt", "step") == step
    return step


@pytest.mark.parametrize("loader", ["pinned", "cached"])
def test_validations_may_be_added_and_skipped(loader, tiny):
    keys = *tiny, "monitor=loss", "epochs=3", f"loader={loader}", "loader.workers=2"
    folder = run(*keys, script=as_documented("Validating at other steps"))
    every = run(*keys, "validate_every=1", run_dir="every")
    assert curve(folder, "val/loss") == [curve(every, "val/loss")[n - 1] for n in (3, 8, 12)]
    assert_same_weights(folder, every)
    assert_best_is_right(folder)
    assert_best_is_right(every)


def test_a_best_step_inside_an_epoch_is_the_one_that_best_holds(tiny):
    spoil = in_the_loop("if step == 4: [*network.parameters()][-1].data[0] += 50")
    folder = run(*tiny, "monitor=loss", "validate_every=3", script=edited(*spoil))
    assert [step for step, _ in curve(folder, "val/loss")] == [3, 6, 8]
    assert assert_best_is_right(folder) == 3


def test_a_loop_that_is_left_early_is_validated_and_saved(tiny):
    folder = run(*tiny, "epochs=50", script=as_documented("Stopping early"))
    *earlier, (step, score) = curve(folder, "val/top1")
    assert score > 30 >= max(dict(earlier).values(), default=0)
    assert summary(folder)["steps"] == weights(folder, key="step") == step < 200

    leave = "                signals.stop_if_asked()  # SIG"
    script = edited(leave, f"{' ' * 16}if step == 6: break\n{leave}")
    left = run(*tiny, "loader.workers=2", script=script, run_dir="left")
    assert_same_weights(left, run(*tiny, "max_steps=6", run_dir="six"))
    assert summary(left)["val"] == summary("six")["val"]


def test_a_score_of_ones_own_is_reported(tiny):
    script = as_documented("Scoring in another way")
    trained = summary(run(*tiny, script=script))["val"]
    scored = run(*tiny, "mode=eval", "weights=run/last.pt", run_dir="scored")
    confidences = [float(row["confidence"]) for row in rows(scored)]
    assert trained["confidence"] == pytest.approx(sum(confidences) / 5, abs=1e-5)


def test_a_key_of_ones_own_that_changes_on_a_resume_is_noted(tiny, capsys):
    script = as_documented("A loss that follows the step")
    run(*tiny, "+schedule.ramp_steps=10", "max_steps=3", script=script)
    run(*tiny, "+schedule.ramp_steps=5", script=script)
    assert "schedule.ramp_steps was 10, and is now 5" in capsys.readouterr().out
    for name, value in ("config.until_step_3.yaml", 10), ("config.yaml", 5):
        assert OmegaConf.load(f"run/{name}").schedule.ramp_steps == value


def test_rooms_can_be_deleted(tiny):
    fork(REPO / "docs/extending.md")
    for room in "report", "exports", "benchmark", "doctor":
        shutil.rmtree(f"feedline/{room}")
    unused = "table", "parquet", "shards", "remote", "tensors", "from_torch", "imagenette"
    for name in *unused, "distill", "regression", "mix", "colour", "gpu_decode", "cached", "check":
        for path in [*Path().rglob(f"{name}.py"), *Path("conf").rglob(f"{name}.yaml")]:
            path.unlink()
    train = f"train.py {' '.join(tiny)} nproc=1"
    modes = (f"{train} mode={m} weights=run/best.pt run_dir={m}" for m in ("eval", "predict"))
    python(f"{train} run_dir=run", *modes)
    assert len(rows("eval")) == 5 and len(rows("predict")) == 53
    assert not list(Path().rglob("report.html"))


def test_distillation_logs_both_losses_and_leaves_its_teacher_as_it_was(tiny):
    teacher = run(*tiny, "model=resnet9", "model.width=4", "optim.lr=0.01", run_dir="teacher")
    keys = "experiment=distill", "model=small", "task.teacher=teacher/last.pt", "task.share=0.25"
    assert_resumes_exactly(*tiny, *keys)

    (network := ResNet9(3, 3, width=4).eval()).load_state_dict(weights(teacher))
    torch.manual_seed(0)
    student, (images, targets) = SmallNet(3, 3), pair(training_batches(*tiny)[0])
    wanted, said = (network(images) / 2).softmax(dim=1), (student(images) / 2).softmax(dim=1)
    soft = 4 * (wanted * (wanted / said).log()).sum(dim=1).mean().item()
    hard = F.cross_entropy(student(images), targets).item()
    first = [values("run", f"train/{name}")[0] for name in ("teacher_loss", "label_loss", "loss")]
    assert first == pytest.approx([soft, hard, 0.25 * soft + 0.75 * hard], abs=1e-4)
    for name, value in weights(teacher).items():
        assert torch.equal(weights("run", key="task")[f"teacher.{name}"], value)
