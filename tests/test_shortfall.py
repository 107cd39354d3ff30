"""A run's share of its ceiling, and the causes that it gives for the rest. Each is planted."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from running import command, curve, run, summary

from feedline import speed

SLOW = "model._target_=probes.Slow"  # 0.1 s a step
SHARES = "of_ceiling", "lost_to_data", "lost_to_host", "lost_to_ranks"


def test_the_wait_is_the_time_in_next(monkeypatch):
    ticks = iter([0, 50, 53, 54, 57, 58, 60])
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    watch = speed.Clock(torch.device("cpu"))
    for _ in range(3):
        with watch.waiting():
            pass
    assert watch.read().tolist() == [[[50, 1, 1]], [[3, 3, 2]]]


@pytest.mark.gpu
def test_the_wait_is_on_the_gpus_timeline():
    """The host spends no time in the block; the GPU does three quarters of its work there."""
    watch = speed.Clock(torch.device("cuda"))
    torch.cuda._sleep(200_000_000)  # lets the host get ahead
    for _ in range(5):
        with watch.waiting():
            torch.cuda._sleep(150_000_000)
        torch.cuda._sleep(50_000_000)
    waits, steps = watch.read().sum(axis=(1, 2))
    assert waits / (waits + steps) == pytest.approx(0.75, abs=0.1)


def test_ranks_that_take_turns_to_be_late_are_told_from_a_slow_step():
    """A step needs 2 s and takes 3. One rank's batch is 4 s late, and then the other's 2 s."""
    waits, steps = np.array([[4, 0], [0, 2]]), np.array([[3, 5], [7, 3]])
    assert speed.split(waits, steps, 2) == {"ceiling": 4, "data": 3, "host": 2, "ranks": 3}


@pytest.mark.parametrize(
    ("probes", "cause", "advice"),
    [
        ((SLOW, "loader._target_=probes.dawdles"), "data", "waiting for data, try more loader"),
        (("model._target_=probes.SlowBesideTheLoader",), "host", "slower steps, try ending any"),
    ],
)
def test_a_planted_cause_is_named(probes, cause, advice, tiny_auto, capsys):
    result = summary(run(*tiny_auto, *probes))
    assert max(SHARES, key=result.get) == f"lost_to_{cause}"
    assert sum(map(result.get, SHARES)) == pytest.approx(1)
    # The warm-up and the ceiling take the first three steps.
    assert [step for step, _ in curve("run", "train/of_ceiling")] == [4, 5, 6, 7, 8]
    *_, verdict, last = capsys.readouterr().out.splitlines()
    assert f"ran at {result['of_ceiling']:.0%} of its ceiling" in verdict
    assert last.startswith(f"To lose less to {advice}")


def test_a_late_rank_is_named(tiny):
    late = "loader._target_=probes.dawdles_on_last_rank"
    assert "disk for rank 1." in command(*tiny, SLOW, late, "nproc=2", "run_dir=run")
    result = summary("run")
    assert result["lost_to_ranks"] > result["lost_to_host"]


def test_a_wait_that_a_cache_has_cured_is_left_out_of_the_advice(tiny, capsys):
    late = "loader._target_=probes.dawdles_at_first"
    assert summary(run(*tiny, "loader=cached", late, SLOW))["data_wait"] > 0.4
    assert int(re.search(r"second half lost (\d+)% to waiting", capsys.readouterr().out)[1]) < 25
