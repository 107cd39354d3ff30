"""No silent hang; and ranks that torchrun or a scheduler has set up in its own way."""

import os
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from running import (
    alive,
    assert_same_weights,
    command,
    curve,
    family,
    finish,
    kill,
    run,
    started,
    summary,
    wait_until,
    weights,
)
from test_nccl import SCRIPT

from feedline import machine, world
from feedline.data.images import nvjpeg
from feedline.errors import UserError
from feedline.launch import cluster


def test_a_read_that_never_returns_ends_the_run_and_shows_where(tiny):
    keys = "data._target_=probes.splits_that_hang", "stall_timeout=2"
    output = command(*tiny, *keys, "nproc=1", "run_dir=run", status=1)
    assert "rank 0 got no batch for stall_timeout=2 s" in output
    assert "train.py" in output and re.search(r'probes.py", line \d+ in read', output)


@pytest.mark.parametrize("how", ["stopped", "looping"])
def test_a_stuck_rank_ends_the_run(how, device, tiny):
    """A rank that has been stopped is the one that prints no stack."""
    if (how, device) == ("looping", "cuda"):
        pytest.skip("a replay runs no Python")
    keys = "model._target_=probes.HangsOnRankOne", "+model.static=true", f"device={device}"
    keys += "data._target_=probes.slow_to_index", "stall_timeout=4", "epochs=9999", "run_dir=run"
    with started(*tiny, *keys, "nproc=2", script=SCRIPT) as running:
        wait_until(lambda: curve("run", "train/loss"))
        everyone = family(running)
        ranks = [member for member in everyone if "spawn_main" in " ".join(member.cmdline())]
        listening = [c for p in everyone for c in p.net_connections() if c.status == "LISTEN"]
        ranks[1].suspend() if how == "stopped" else Path("hang").touch()
        output = finish(running, 1)
        wait_until(lambda: not any(map(alive, everyone)), 10)
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    assert "rank 0 got no batch for stall_timeout=4" in output, output
    assert ("rank 1 got no batch" in output) == ("probes.py" in output) == (how == "looping")


def test_ranks_that_see_other_files_are_refused(tiny):
    output = command(*tiny, "data._target_=probes.fewer_on_rank_one", "nproc=2", status=1)
    assert output.count("Rank 1 sees other data than rank 0: 47 train") == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_run_whose_output_has_gone_still_saves(number, tiny):
    with started(
        *tiny, "epochs=9999", "nproc=1", "loader.workers=1", "run_dir=run", warm=True
    ) as running:
        wait_until(lambda: curve("run", "train/loss"))
        running.stdout.close()
        kill(family(running), number)
        assert running.wait(30) == 128 + number
    assert weights("run", key="step") == curve("run", "train/loss")[-1][0]


def test_ctrl_c_ends_a_run_that_is_starting(tiny):
    with started(*tiny, "nproc=2", "epochs=9999") as running:
        wait_until(lambda: len(family(running)) == 4)
        everyone = family(running)
        os.killpg(running.pid, signal.SIGINT)
        finish(running, 130)
    wait_until(lambda: not any(map(alive, everyone)), 10)


def test_ctrl_c_that_ends_a_rank_before_it_has_its_arguments_is_a_plain_stop(tiny, monkeypatch):
    def interrupted(*_, **__):
        signal.raise_signal(signal.SIGINT)
        raise BrokenPipeError  # as Python 3.14 does when it writes them to the rank

    monkeypatch.setattr(torch.multiprocessing, "spawn", interrupted)
    with pytest.raises(SystemExit) as stop:
        run(*tiny, "nproc=2")
    assert stop.value.code == 130


def test_srun_gives_one_run_and_a_sweep_there_outlives_a_divergence(tiny):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_PORT": str(probe.getsockname()[1]), "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    job |= {"SLURM_JOB_ID": "5", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}
    arguments = "-m", *tiny, "optim.lr=1e12,0.1", "run_dir=two"
    with ExitStack() as stack:
        tasks = [
            stack.enter_context(
                started(*arguments, env=job | {"SLURM_PROCID": n, "SLURM_LOCALID": n}, warm=True)
            )
            for n in "01"
        ]
        output = "".join(finish(task, 1) for task in tasks)
    assert output.count("so the run stopped") == 1 and summary("two/1")["world_size"] == 2
    assert_same_weights("two/1", run(*tiny), 1e-5)


def test_ranks_meet_afresh_whatever_an_earlier_attempt_left(monkeypatch):
    store, own = dist.HashStore(), threading.local()

    class Environment:
        def __getitem__(self, name):
            return {"RANK": own.rank, "WORLD_SIZE": 3}[name]

    def attempt(rank):
        own.rank = rank
        time.sleep(0.1 * rank)  # so that rank 0 first reads the stale greetings
        return cluster.meet()

    monkeypatch.setattr(cluster, "common_store", lambda: store)
    monkeypatch.setattr(cluster, "os", SimpleNamespace(environ=Environment()))
    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            assert [each.add("count", 1) for each in pool.map(attempt, range(3))] == [1, 2, 3]


def test_a_name_that_resolves_to_loopback_is_explained(monkeypatch):
    (store := dist.HashStore()).set("host/1", "other ")
    monkeypatch.setattr(os, "environ", {"RANK": "0", "WORLD_SIZE": "2"})
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    with pytest.raises(UserError, match="Set GLOO_SOCKET_IFNAME"):
        cluster.survey_machines(store)


@pytest.mark.parametrize(("theirs", "expected"), [(range(8), 4), (range(8, 16), 8)])
def test_cores_are_divided_only_where_ranks_share_them(theirs, expected, monkeypatch):
    monkeypatch.setattr(machine, "allowed_cores", lambda: set(range(8)))
    monkeypatch.setattr(machine, "quota", lambda: 64)
    monkeypatch.setattr(machine.Sharing, "cores", None)
    monkeypatch.setattr(world, "local_size", lambda: 2)
    monkeypatch.setattr(world, "gather", lambda mine: [mine, (mine[0], set(theirs)), ("far", {0})])
    machine.share_cores()
    assert machine.cores_per_rank() == expected


def test_nvjpeg_running_out_of_memory_is_not_taken_for_a_bad_file(
    tiny, device, nvjpeg_calls, monkeypatch
):
    class Full:
        def __getattr__(self, name, library=nvjpeg.library):
            return (lambda: 5) if name == "nvjpegDecodeBatched" else getattr(library(), name)

    monkeypatch.setattr(nvjpeg, "library", Full)
    monkeypatch.setattr(nvjpeg.Decoder, "decode", lambda *_: nvjpeg.call("DecodeBatched"))
    with pytest.raises(SystemExit, match="ran out of memory while decoding"):
        run(*tiny, "loader=gpu_decode", "data.on_error=skip", f"device={device}")
