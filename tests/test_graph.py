"""The CUDA graph on one rank. test_nccl.py has it under DDP."""

import pytest
import torch
from running import assemble, assert_same_weights, curve, refusal, run

import train
from feedline.training import graph_safety

UNSAFE = {
    "DrawsInPython": "Python's random numbers",
    "DrawsOnTheCpu": "the CPU's random numbers",
    "CountsSteps": "model.steps",
    "RebindsABuffer": "model.level",
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "arguments",
    [
        "model.dropout=0.3 cuda_graph=true",
        "model=resnet18 accumulate=2 clip_grad=1 precision=fp16",
        "optim=adamw precision=fp32 ema_decay=0.9 cuda_graph=true",
        "model=timm model.name=test_convnext +model.drop_path_rate=0.3 image_size=32 optim=adamw",
        "model=timm model.name=test_efficientnet +model.drop_rate=0.3 image_size=32 optim=adamw",
        "model=timm model.name=test_vit +model.img_size=32 image_size=32 optim=adamw",
    ],
)
def test_a_replayed_step_equals_an_eager_one(arguments, tiny, capsys):
    arguments = *tiny, "device=cuda", "deterministic=true", "log_every=3", *arguments.split()
    eager = run(*arguments, "cuda_graph=false")
    replayed = run(*arguments, run_dir="replayed")
    assert capsys.readouterr().out.count("replayed as a CUDA graph") == 1
    assert_same_weights(eager, replayed)
    assert curve(eager, "train/loss") == curve(replayed, "train/loss")


def test_a_graph_needs_the_fused_optimiser(tiny):
    assert "optim.fused=true" in refusal(*tiny, "cuda_graph=true", "optim.fused=false")


@pytest.mark.gpu
def test_a_step_that_cannot_be_recorded_is_explained(tiny, capsys):
    arguments = *tiny, "device=cuda", "model._target_=probes.ReadsALoss", "+model.static=true"
    assert "cuda_graph=false" in refusal(*arguments, "cuda_graph=true")
    assert len(curve(run(*arguments), "train/loss")) == 8
    assert "as .item() does, at" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("model", UNSAFE)
def test_a_step_whose_python_matters_stays_eager(model, tiny, capsys):
    run(*tiny, "device=cuda", f"model._target_=probes.{model}", "+model.static=true")
    output = capsys.readouterr().out
    assert UNSAFE[model] in output and "replayed" not in output


@pytest.mark.parametrize("model", [*UNSAFE, "SmallNet"])
def test_a_rehearsal_notices_what_changes_on_the_host(model, tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)
    *_, learner = assemble(*tiny, f"model._target_=probes.{model}")
    found = graph_safety.obstacle(learner, train.train_step, python_may_change=False)
    assert UNSAFE[model] in found if model in UNSAFE else found is None
