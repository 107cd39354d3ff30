"""Several ranks, as real processes."""

import sys
import time
from pathlib import Path

import numpy as np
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
    refusal,
    run,
    started,
    summary,
    torchrun,
    wait_until,
    weights,
)

from models.small import SmallNet


def test_spawn_and_torchrun_agree_with_each_other_and_with_one_rank(tiny):
    one = run(*tiny)
    with started(*tiny, "nproc=2", "loader.workers=1", warm=True) as spawned:  # two runs at once
        # The second rank starts two seconds late.
        late = "sh", "-c", 'sleep $((2 * RANK)); exec "$0" "$@"', sys.executable
        launcher = torchrun("--standalone", "--nproc-per-node=2", "--no-python", *late)
        outputs = [command(*tiny, "loader=gpu_decode", launcher=launcher), finish(spawned)]
    assert all(output.count("Validation after step 8") == 1 for output in outputs)
    first, second = Path("runs").iterdir()
    assert_same_weights(first, second)
    assert_same_weights(first, one, 1e-5)
    for folder in first, second:
        assert summary(folder)["world_size"] == 2
        assert summary(folder)["val"] == pytest.approx(summary(one)["val"], abs=1e-5)
        np.testing.assert_allclose(curve(folder, "train/loss"), curve(one, "train/loss"), atol=1e-5)
        assert len(list(folder.glob("events.*"))) == 1


def test_validation_is_exact_when_a_rank_gets_nothing(tiny, photos, tmp_path):
    """With batch norm, whose statistics differ between the ranks until they are shared."""
    root = tmp_path / "two"
    (root / "val").mkdir(parents=True)
    (root / "train").symlink_to(photos / "train")
    (root / "val" / "ant").symlink_to(photos / "val" / "ant")
    arguments = *tiny, f"data.root={root}", "model=timm", "model.name=test_resnet", "max_steps=2"
    command(*arguments, "nproc=3", "run_dir=three")
    alone = run(*arguments, "mode=eval", "weights=three/last.pt")
    assert summary("three")["val"]["count"] == 2
    assert summary("three")["val"] == pytest.approx(summary(alone)["val"], abs=1e-5)


def test_a_sweep_gives_each_job_its_own_folder_and_accumulation_reduces_once_a_step(tiny):
    keys = "model._target_=probes.CountsAllReduces", "nproc=2", "accumulate=3", "run_dir=sweep"
    command("-m", *tiny, "loader=pinned,prefetch", *keys)
    assert [summary(f"sweep/{job}")["loader"] for job in (0, 1)] == ["pinned", "prefetch"]
    assert_same_weights("sweep/1", run(*tiny), 1e-5)
    counts = np.loadtxt("collectives.txt").reshape(-1, 3)[-8:]  # a row per step
    assert (np.diff(counts, axis=1) == 0).all() and (np.diff(counts, axis=0) > 0).all()


def test_a_rank_that_raises_is_the_cause_shown(tiny):
    output = command(*tiny, "model._target_=probes.FailsOnRankOne", "nproc=2", status=1)
    assert output.count("Traceback") == 1
    assert "Rank 1 failed" in output and "ZeroDivisionError: the first cause" in output


@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_a_kill_leaves_no_process(victim, tiny):
    keys = "nproc=2", "epochs=9999", "loader.workers=1", "run_dir=run"
    with started(*tiny, *keys, warm=True) as running:
        wait_until(lambda: curve("run", "train/loss"))
        launcher, *others = everyone = family(running)
        ranks = [p for p in others if p.children()]  # each has its worker
        kill([ranks[1] if victim == "rank" else launcher])
        killed = time.monotonic()
        output = finish(running, 1 if victim == "rank" else -9)
        wait_until(lambda: not any(map(alive, everyone)), 20)
    assert time.monotonic() - killed < 20
    if victim == "rank":
        assert "was ended by SIGKILL" in output and "Traceback" not in output


def test_a_mistake_is_shown_once(tiny):
    output = command(*tiny, "nproc=2", "batch_size=7", status=1)
    assert output.count("batch_size=7 cannot be shared equally by 2") == 1
    assert "Traceback" not in output


def test_more_ranks_than_gpus(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert "3 ranks need a GPU each, and this machine shows 2" in refusal(
        *tiny, "device=cuda", "nproc=3"
    )


def test_compiled_under_ddp_loads_plain(device, tiny):
    """On a GPU, this is also the test of NCCL."""
    arguments = *tiny, f"device={device}", "precision=fp32", "max_steps=2", "loader=gpu_decode"
    launcher = torchrun("--standalone", "--nproc-per-node=1")
    command(*arguments, "compile=true", "run_dir=compiled", launcher=launcher)
    SmallNet(3, 3).load_state_dict(weights("compiled"))
    assert_same_weights("compiled", run(*arguments), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("loader", ["prefetch", "gpu_decode", "cached"])
def test_two_ranks_share_a_gpu_over_gloo(loader, tiny):
    arguments = *tiny, "device=cuda", "precision=fp32", f"loader={loader}", "loader.workers=2"
    arguments += "deterministic=true", "optim.lr=0.02"
    command(*arguments, "nproc=2", "backend=gloo", "run_dir=two")
    assert_same_weights("two", run(*arguments), 1e-4)
