"""No silent hang; and ranks that torchrun or a scheduler has set up in its own way."""

import json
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
from unittest.mock import Mock

import psutil
import pytest
import torch
import torch.distributed as dist
from running import (
    ONE_LEVEL,
    alive,
    all_batches,
    assert_same_batches,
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
from test_nccl import SCRIPT

from feedline import machine, world
from feedline.data import cache
from feedline.data.images import nvjpeg
from feedline.distributed import cluster, devices
from feedline.errors import UserError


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
    keys += ("loader=pinned",)  # the GPU's decoders may take longer than that timeout to start
    keys += "stall_timeout=4", "epochs=9999", "run_dir=run"
    keys += ("data._target_=probes.slow_to_index",) * (how == "looping")  # which is no stall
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


def surveyed(monkeypatch, rank, hosts, cores=None, gpus=None):
    """Become one rank of several. Each has a host, and may have cores and GPUs."""
    cores, gpus = cores or [[0]] * len(hosts), gpus or [[]] * len(hosts)
    store = dist.HashStore()
    for other, host in enumerate(hosts):
        store.set(f"resources/{other}", json.dumps([host, "None None", cores[other], gpus[other]]))
    for name, value in {"RANK": rank, "WORLD_SIZE": len(hosts)}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(socket, "gethostname", lambda: hosts[rank])
    monkeypatch.setattr(cluster, "resolves_to_loopback", lambda host: host == "localhost")
    monkeypatch.setattr(devices, "identities", lambda _: gpus[rank])
    monkeypatch.setattr(machine, "allowed_cores", lambda: set(cores[rank]))
    monkeypatch.setattr(machine, "Sharing", type("Sharing", (machine.Sharing,), {}))
    monkeypatch.setattr(world.Peers, "on_machine", ())
    monkeypatch.setattr(world, "in_group", lambda: True)
    monkeypatch.setattr(world, "rank", lambda: rank)
    return cluster.survey_machines(store, len(gpus[rank]))


def test_a_name_that_resolves_to_loopback_is_explained(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with pytest.raises(UserError, match="Set GLOO_SOCKET_IFNAME"):
        surveyed(monkeypatch, 0, ["localhost", "other"])


@pytest.mark.parametrize(("theirs", "expected"), [(range(8), 4), (range(8, 16), 8)])
def test_cores_are_divided_only_where_ranks_share_them(theirs, expected, monkeypatch):
    monkeypatch.setattr(machine, "quota", lambda: 64)
    surveyed(monkeypatch, 0, "aab", cores=[[*range(8)], [*theirs], [0]])
    assert machine.cores_per_rank() == expected


@pytest.mark.parametrize(
    ("visible", "gpu", "ranks_on_gpu"),
    [("AB CD AB CD", 1, 1), ("A C B D", 0, 1), ("A C A C", 0, 2), ("AB CD EF GH", 0, 1)],
    ids=["all of a node's", "one for each task", "one for each node", "two for each task"],
)
def test_ranks_in_cyclic_order_learn_their_gpu(visible, gpu, ranks_on_gpu, monkeypatch):
    surveyed(monkeypatch, 2, "abab", gpus=list(map(list, visible.split())))
    assert (world.local_ranks(), world.local_rank(), machine.Sharing.gpu) == ([0, 2], 1, gpu)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (ranks_on_gpu * 7 * 10**9, 0))
    with pytest.raises(UserError, match=r"only 7\.0 GB"):
        cache.budget(torch.device("cuda", gpu), 8, 10**12, cache.HostMemory(), 0)


@pytest.mark.skipif(not psutil.LINUX, reason="only there do ranks share a cache")
def test_ranks_in_cyclic_order_share_a_cache_with_their_own_node(monkeypatch):
    surveyed(monkeypatch, 2, "abab")
    Path("rank 0").write_bytes(b"ours")
    offers = [("rank 0", 800), ("elsewhere", 2), ("mine", 600), ("elsewhere", 2)]  # free bytes
    monkeypatch.setattr(world, "gather", lambda _: offers)
    monkeypatch.setattr(world, "size", lambda: 4)
    host = cache.HostMemory.shared()
    assert host.allocate(4)[:] == b"ours"
    assert cache.budget(torch.device("cpu"), None, 10**12, host, 0) == 300


def test_restarts_that_would_begin_afresh_are_refused(tiny):
    launcher = torchrun("--standalone", "--max-restarts=1")
    output = command(*tiny, launcher=launcher, status=1)
    assert "Add run_dir=" in output and not Path("runs").exists()


IMPATIENT = """
import datetime, os, time, torch.distributed as dist
from functools import partial
from feedline import launch, world
from feedline.distributed import watchdog

def copy_slowly(*_):
    for _ in range(30 * world.rank()):
        time.sleep(0.1 if os.path.exists("flowing") else 60)
        with open("copy", "wb") as file:
            file.write(bytes(1 << 17))
    print(world.gather("here"))

dist.init_process_group = partial(dist.init_process_group, timeout=datetime.timedelta(seconds=2))
watchdog.TICK, watchdog.IDLE_TICKS = 0.1, 15
if __name__ == "__main__":
    launch(copy_slowly, nproc=2, device="cpu")
"""


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts what a process writes")
@pytest.mark.parametrize("flowing", [True, False])
def test_ranks_wait_for_a_copy_while_it_makes_progress(flowing):
    (script := Path("impatient.py").absolute()).write_text(IMPATIENT)
    if flowing:
        Path("flowing").touch()
    output = command(script=script, status=int(not flowing))
    assert ("['here', 'here']" if flowing else "none has made progress") in output


@pytest.mark.parametrize(
    ("function", "error", "fix"),
    [
        ("set_device", "The NVIDIA driver on your system is too old", "Update the driver"),
        ("set_stream", "CUDA error: no kernel image is available\nSearch for", "no code for this"),
        ("set_device", "CUDA error: out of memory", "what is using it"),
    ],
)
def test_a_gpu_that_pytorch_cannot_use_is_explained(function, error, fix, tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    monkeypatch.setattr(devices, "training_stream", Mock())
    monkeypatch.setattr(torch.cuda, function, Mock(side_effect=RuntimeError(error)))
    monkeypatch.setattr(torch, "set_num_threads", Mock())
    first, second = refusal(*tiny, "device=auto").splitlines()
    assert first.endswith(error.splitlines()[0]) and fix in second and "device=cpu" in second


@pytest.mark.parametrize("status", [6, 7, 8])
def test_a_failing_nvjpeg_is_named_once_and_asked_once_a_batch(
    status, tiny, device, nvjpeg_calls, monkeypatch, capsys
):
    arguments = *tiny, "epochs=1", "loader=gpu_decode"
    expected, calls, call = all_batches(*arguments, "loader=naive"), [], nvjpeg.call

    def fail(files, _decoded):
        calls.extend(files.rows["index"])
        call("DecodeBatched")

    monkeypatch.setattr(nvjpeg, "backends", lambda _: [nvjpeg.HYBRID, nvjpeg.ENGINES])
    monkeypatch.setattr(nvjpeg, "Decoder", lambda *_: SimpleNamespace(decode=fail, close=Mock()))
    monkeypatch.setattr(nvjpeg, "library", lambda: Mock(nvjpegDecodeBatched=lambda: status))
    nvjpeg.report.cache_clear()
    assert_same_batches(all_batches(*arguments, f"device={device}"), expected, ONE_LEVEL)
    assert len(calls) == 48 + 5
    assert capsys.readouterr().out.count(f"failed with status {status}") == 1


@pytest.mark.parametrize(("status", "said"), [(7, False), (8, True)])
def test_only_a_gpu_without_engines_loses_them_in_silence(status, said, monkeypatch):
    succeeding = "SetDeviceMemoryPadding", "SetPinnedMemoryPadding", "JpegStateCreate"
    library = Mock(**{f"nvjpeg{name}.return_value": 0 for name in succeeding})
    library.nvjpegCreateEx = lambda backend, *_: status * (backend == nvjpeg.ENGINES)
    monkeypatch.setattr(nvjpeg, "library", lambda: library)
    monkeypatch.setattr(nvjpeg, "report", report := Mock())
    assert nvjpeg.backends(torch.device("cuda", 100 + status)) == [nvjpeg.HYBRID]
    assert report.called == said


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
