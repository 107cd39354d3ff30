"""The CUDA graph on two real NCCL ranks. They have a GPU each, if there are two."""

import json
import signal
import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from running import (
    alive,
    assert_same_weights,
    command,
    curve,
    family,
    finish,
    kill,
    started,
    summary,
    torchrun,
    wait_until,
)
from test_graph import EXACT_RATES, PASSES, WHOLE

SCRIPT = "tests/two_ranks.py"
TORCHRUN = torchrun("--standalone", "--nproc-per-node=2")


@pytest.fixture
def keys(tiny):
    """Each run validates twice and saves three times, between replays."""
    model = "model=resnet9", "model.width=4", "optim.lr=0.01", "checkpoint_every=3", "log_every=2"
    model += ("++model.static=true",)
    return *tiny, *model, "device=cuda", "deterministic=true", "loader=gpu_decode", "nproc=2"


@contextmanager
def two_machines(*arguments):
    """Two torchrun agents of one rank each, so that no launcher watches both."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        where = "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"
    with ExitStack() as stack:
        agents = []
        for node in 0, 1:
            agent = torchrun("--nnodes=2", "--nproc-per-node=1", f"--node-rank={node}", *where)
            own = {"CUDA_VISIBLE_DEVICES": str(node)} if torch.cuda.device_count() > 1 else {}
            agents.append(
                stack.enter_context(started(*arguments, launcher=agent, script=SCRIPT, env=own))
            )
        yield agents


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("launcher", "recipe"),
    [
        ("spawn", "accumulate=2 ema_decay=0.9 precision=fp16 clip_grad=1"),
        ("torchrun", "sync_batchnorm=true optim=adamw"),
        ("torchrun", "compile=true accumulate=2"),
        ("spawn", "model=timm model.name=test_resnet +model.drop_rate=0.3"),
    ],
)
def test_replays_give_the_eager_weights_bit_for_bit(launcher, recipe, keys):
    options = {"launcher": TORCHRUN} if launcher == "torchrun" else {}
    arguments = [
        key for key in (*keys, *recipe.split()) if "timm" not in recipe or "width" not in key
    ]
    arguments += [*EXACT_RATES, "epochs=4", "cuda_graph=false,auto,true", "run_dir=run"]
    output = command("-m", *arguments, script=SCRIPT, **options)
    assert output.count(PASSES) == ("sync_batchnorm" not in recipe), output
    assert output.count(WHOLE) == 1 and "Warning" not in output, output
    for replayed in "run/1", "run/2":
        assert_same_weights("run/0", replayed)
        assert curve("run/0", "train/loss") == curve(replayed, "train/loss")
        assert curve("run/0", "val/loss") == curve(replayed, "val/loss")
        assert summary(replayed)["world_size"] == 2


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_the_all_reduce_begins_before_the_backward_pass_ends(compiled, keys):
    arguments = *keys, "model.width=80", "optim.lr=0.001", "profile=true", "epochs=3"
    arguments += f"compile={compiled}", "checkpoint_every=99", "validate_every=99", "run_dir=run"
    output = command(*arguments, script=SCRIPT, env={"HOST_MS": "0"})
    assert "overlaps the backward pass" in output and PASSES not in output
    events = json.loads(Path("run/trace.json").read_text())["traceEvents"]
    calls = [each["name"] for each in sorted(events, key=lambda each: each.get("ts", 0))]
    first = calls.index("nccl:all_reduce")
    assert "aten::convolution_backward" in calls[first : calls.index("next batch", first)]


@pytest.mark.gpu
def test_one_rank_may_replay_the_model_while_the_other_cannot(keys):
    arguments = *keys, "model=small", "model._target_=probes.ReadsOnRankOne", "epochs=4"
    sweep = "-m", *arguments, "cuda_graph=false,auto,true", "run_dir=run"
    output = command(*sweep, script=SCRIPT, status=1)
    assert PASSES in output and "The step cannot be a CUDA graph" in output and WHOLE not in output
    assert_same_weights("run/0", "run/1")


@pytest.mark.gpu
def test_sigterm_saves_and_the_run_continues_exactly(keys):
    arguments = *keys, "epochs=9999", "ema_decay=0.9"
    with started(*arguments, "run_dir=runs/0", script=SCRIPT) as running:
        wait_until(lambda: curve("runs/0", "train/loss")[2:])
        kill(family(running), signal.SIGTERM)
        output = finish(running, 128 + signal.SIGTERM)
    step = torch.load("runs/0/last.pt", weights_only=True)["step"]
    assert PASSES in output and f"Stopped at step {step}." in output
    further = f"max_steps={step + 5},{step + 5}"  # the first job continues, the second is unbroken
    assert "Continuing" in command("-m", *arguments, further, "run_dir=runs", script=SCRIPT)
    assert_same_weights("runs/0", "runs/1")


@pytest.mark.parametrize("stuck", [False, True])
def test_a_killed_rank_ends_the_other(stuck, device, keys):
    """If `stuck`, the other is waiting where no library will wake it."""
    loader = ["loader._target_=probes.hangs_on_rank_zero"] * stuck
    with two_machines(*keys, *loader, f"device={device}", "epochs=9999", "run_dir=run") as agents:
        wait_until(lambda: Path("hanging").exists() if stuck else curve("run", "train/loss")[2:])
        survivors, (_, victim, *_) = map(family, agents)
        kill([victim])
        wait_until(lambda: not any(map(alive, survivors[1:])), 15)
        output = finish(agents[0], 1)
    assert (PASSES in output) == (device == "cuda")
    assert not stuck or "rank 1 has died" in output
