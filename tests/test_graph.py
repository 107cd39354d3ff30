"""CUDA graphs on one rank. test_nccl.py has them under DDP, and test_editing.py under edits."""

import pytest
import torch
from running import assert_same_weights, curve, edited, refusal, run
from torch.utils.checkpoint import checkpoint

from feedline.graphs import host_effects
from feedline.graphs.passes import is_checkpointed

PASSES, WHOLE = "passes are replayed as CUDA graphs", "The whole step is replayed"
# A replayed optimiser reads its rate from a float32 tensor, which holds these exactly.
EXACT_RATES = (
    "optim.lr=0.0078125",
    "schedule.warmup_epochs=0",
    "schedule.decay=step",
    "schedule.step_epochs=1",
    "schedule.step_factor=0.5",
)
UNSAFE = {
    "ReadsALoss": "as .item() does, at",
    "DrawsInPython": "Python's random numbers",
    "DrawsOnTheCpu": "the CPU's random numbers",
    "CountsSteps": "model.steps",
    "RebindsABuffer": "model.level",
}


@pytest.fixture
def on_gpu(tiny):
    return *tiny, "device=cuda", "deterministic=true", "++model.static=true"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "arguments",
    [
        "model.dropout=0.3",
        "model=resnet18 accumulate=2 clip_grad=1 precision=fp16",
        "optim=adamw precision=fp32 ema_decay=0.9",
        "model=resnet9 model.width=4 compile=true",
        "model=timm model.name=test_convnext +model.drop_path_rate=0.3 image_size=32 optim=adamw",
        "model=timm model.name=test_efficientnet +model.drop_rate=0.3 image_size=32 optim=adamw",
        "model=timm model.name=test_vit +model.img_size=32 image_size=32 optim=adamw",
    ],
)
def test_a_replayed_step_equals_an_eager_one(arguments, on_gpu, capsys):
    arguments = *on_gpu, *EXACT_RATES, "log_every=3", *arguments.split()
    eager = run(*arguments, "cuda_graph=false")
    for kind, said in ("auto", PASSES), ("true", WHOLE):
        replayed = run(*arguments, f"cuda_graph={kind}", run_dir=kind)
        output = capsys.readouterr().out
        assert output.count(said) == 1, output
        assert_same_weights(eager, replayed)
        assert curve(eager, "train/loss") == curve(replayed, "train/loss")


@pytest.mark.gpu
@pytest.mark.parametrize("model", UNSAFE)
def test_a_model_whose_python_matters_is_not_replayed(model, on_gpu, capsys):
    """Not even if it is declared static."""
    arguments = *on_gpu, f"model._target_=probes.{model}"
    assert_same_weights(run(*arguments), run(*arguments, "cuda_graph=false", run_dir="eager"))
    assert PASSES not in capsys.readouterr().out
    assert UNSAFE[model] in refusal(*arguments, "cuda_graph=true", run_dir="whole")


@pytest.mark.gpu
def test_a_model_of_ones_own_is_replayed_only_if_declared_static(tiny, capsys):
    run(*tiny, "device=cuda")
    output = capsys.readouterr().out
    assert "would skip the Python in SmallNet" in output and PASSES not in output


@pytest.mark.gpu
@pytest.mark.parametrize(
    "line",
    [
        "if step == 5: next(network.parameters()).requires_grad_(False)",
        "if step == 5: network.eval()",
        "if step == 5: network.fc.register_forward_hook(lambda m, i, output: output / step)",
        "if step == 5: network.drop_rate = 0.5",
        "if step > 5: batch = Batch(batch.images[..., :8, :8], batch.targets, {})",
    ],
)
def test_a_model_that_changes_after_its_recording_is_followed(line, on_gpu, capsys):
    script = edited(" step += 1\n", f" step += 1\n{' ' * 16}{line}\n")
    arguments = *on_gpu, "model=resnet18", "epochs=4"
    eager = run(*arguments, "cuda_graph=false", script=script, run_dir="eager")
    assert_same_weights(run(*arguments, script=script), eager)
    assert PASSES in capsys.readouterr().out


def test_the_whole_step_needs_the_fused_optimiser(tiny):
    assert "optim.fused=true" in refusal(*tiny, "cuda_graph=true", "optim.fused=false")


def test_the_whole_step_is_refused_if_it_uses_the_steps_number(tiny):
    script = edited('scalars["loss"] / cfg.accumulate', 'scalars["loss"] * min(1, step / 10)')
    assert "it uses `step`" in refusal(*tiny, "cuda_graph=true", script=script)


@pytest.mark.gpu
def test_the_whole_step_is_refused_if_a_scheduler_moves_more_than_the_rate(on_gpu):
    cycle = "+scheduler._target_=torch.optim.lr_scheduler.OneCycleLR", "+scheduler.max_lr=0.1"
    assert "optimiser's momentum" in refusal(*on_gpu, *cycle, "cuda_graph=true")


def test_a_draw_on_the_host_is_noticed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)
    with host_effects() as none:
        torch.ones(3).sum()
    with host_effects() as some:
        torch.rand(())
    assert (none, some) == ([], ["it draws the CPU's random numbers"])


def test_a_checkpointed_call_and_its_repeat_are_noticed():
    noticed, weight = [], torch.ones(2, requires_grad=True)

    def forward(values):
        noticed.append(is_checkpointed())
        return values.square().sum()

    forward(weight).backward()
    checkpoint(forward, weight, use_reentrant=False).backward()
    assert noticed == [False, True, True]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model",
    ["model.encoder=test_resnet", "model.encoder=test_resnet model.decoder=fpn", "model=lraspp"],
)
def test_a_segmentation_model_is_replayed_with_no_key(model, capsys):
    pytest.importorskip("segmentation_models_pytorch")
    model = *model.split(), "model.pretrained=false"
    keys = "experiment=segmentation", *model, "image_size=[40,72]", "max_steps=6", "log_every=1"
    keys += "deterministic=true", "precision=fp32", "loader.workers=0"
    assert_same_weights(run(*keys), run(*keys, "cuda_graph=false", run_dir="eager"))
    assert PASSES in capsys.readouterr().out
