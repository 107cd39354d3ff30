import pytest
from running import assert_same_weights, curve, refusal, run


@pytest.mark.gpu
@pytest.mark.parametrize(
    "arguments",
    [
        "model.dropout=0.3",
        "model=resnet18 accumulate=2 clip_grad=1 precision=fp16",
        "optim=adamw precision=fp32",
    ],
)
def test_a_replayed_step_equals_an_eager_one(arguments, tiny, capsys):
    arguments = *tiny, "device=cuda", "deterministic=true", "log_every=3", *arguments.split()
    eager = run(*arguments, "cuda_graph=false")
    replayed = run(*arguments, "cuda_graph=true", run_dir="replayed")
    assert capsys.readouterr().out.count("CUDA graph") == 1
    assert_same_weights(eager, replayed, 1e-4)
    for (_, one), (_, other) in zip(curve(eager, "train/loss"), curve(replayed, "train/loss")):
        assert one == pytest.approx(other, rel=1e-3)


def test_a_graph_needs_the_fused_optimiser(tiny):
    assert "optim.fused=true" in refusal(*tiny, "cuda_graph=true", "optim.fused=false")


@pytest.mark.gpu
def test_a_step_that_cannot_be_recorded_is_explained(tiny, capsys):
    arguments = *tiny, "device=cuda", "model._target_=probes.ReadsALoss", "+model.static=true"
    assert "cuda_graph=false" in refusal(*arguments, "cuda_graph=true")
    assert len(curve(run(*arguments), "train/loss")) == 8
    assert "cannot be a CUDA graph" in capsys.readouterr().out
