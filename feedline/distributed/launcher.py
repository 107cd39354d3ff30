"""feedline.launch: runs a function on every rank, under spawn, torchrun or srun."""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from feedline import keys
from feedline.distributed import cluster, signals, watchdog
from feedline.distributed.devices import select_device, usable_gpus
from feedline.distributed.failures import reporting_to
from feedline.distributed.signals import STOP_SIGNALS, Stopped
from feedline.errors import Diverged, UserError
from feedline.graphs import release_graphs
from feedline.logs import start_logging
from feedline.processes import exit_with_parent

GRACE = 15  # seconds for the other ranks to end, once one has


def launch(
    function: Callable[..., None],
    *args: Any,
    nproc: int | None = None,
    device: str = "auto",
    backend: str = "auto",
) -> None:
    """Call `function(*args, device)` on every rank, each with its own device.

    Under torchrun or srun, this process is one of the ranks. Otherwise it spawns `nproc` of them,
    by default one for each GPU. A single rank runs in this process, with no process group.
    """
    keys.check(Options, {"nproc": nproc, "device": device, "backend": backend})
    job = partial(on_device, partial(function, *args), device)
    if cluster.is_launched():
        with reporting_to(store := cluster.meet(), print_report=True):
            in_group(job, device, backend, store)
    elif (ranks := nproc or usable_gpus(device)) > 1:
        check_gpus(ranks, device, backend)
        spawn(partial(in_group, job, device, backend), ranks)
    else:
        job()


class Options(keys.Keys):
    nproc: keys.Count | None
    device: Literal["auto", "cuda", "cpu"]
    backend: Literal["auto", "gloo"]


def on_device(function: Callable[[torch.device], None], device: str) -> None:
    start_logging()
    function(select_device(device))


def in_group(job: Callable[[], None], device: str, backend: str, store: dist.Store) -> None:
    """Join the process group, run the job, and leave the group."""
    gpus = usable_gpus(device)
    check_gpus(cluster.survey_machines(store, gpus), device, backend)
    # Gradients go over NCCL. Flags and metrics go over gloo, and so never wait for a GPU.
    backends = "cpu:gloo,cuda:nccl" if gpus and backend == "auto" else "gloo"
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backends, store=store, rank=rank, world_size=world_size)
    try:
        with watchdog.watched(store):
            job()
    except Diverged:  # all ranks raise it together, so a sweep can go on to its next job
        leave_group()
        raise
    leave_group()


def leave_group() -> None:
    release_graphs()
    dist.destroy_process_group()


def check_gpus(ranks: int, device: str, backend: str) -> None:
    """Refuse more NCCL ranks than there are GPUs."""
    if 0 < (gpus := usable_gpus(device)) < ranks and backend != "gloo":
        raise UserError(
            f"{ranks} ranks need a GPU each, and this machine shows {gpus}. "
            f"Start {gpus} on it (nproc={gpus}), or use device=cpu, or backend=gloo to share."
        )


def spawn(function: Callable[[dist.Store], None], count: int) -> None:
    """Call `function(store)` in `count` new ranks. If one fails, end the rest and show why."""
    listener = socket.create_server(("127.0.0.1", 0))  # the store's own would take any caller
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    with signals.deferred():
        try:
            ranks = mp.spawn(spawned_rank, (function, count, port), count, join=False).processes
        except BrokenPipeError:  # a rank ended before it could be handed its arguments
            for started in mp.active_children():
                started.kill()
            signals.stop_if_asked()
            raise
        statuses, received = supervise(ranks), [*signals.received]

    killed = {rank: -status for rank, status in enumerate(statuses) if status and status < 0}
    for rank, cause in killed.items():
        if not received or cause not in STOP_SIGNALS:
            hint = " Did the machine run out of memory?" if cause == signal.SIGKILL else ""
            raise UserError(f"Rank {rank} was ended by {signal.Signals(cause).name}.{hint}")
    if store.check(["failure"]) and not (received and killed):
        sys.exit(store.get("failure").decode())
    if stops := received + [s - 128 for s in statuses if s and s > 128]:
        raise Stopped(stops[0])
    if set(statuses) != {0}:
        sys.exit(f"Error: the ranks ended with the statuses {statuses}.")


def supervise(ranks: list[Any]) -> list[int | None]:
    """Pass signals on until the ranks end, and return their statuses: None for one killed here."""
    fine = {None, 0, *(128 + number for number in STOP_SIGNALS)}
    forwarded, deadline = set[int](), float("inf")
    try:
        while time.monotonic() < deadline:
            statuses = [rank.exitcode for rank in ranks]
            if None not in statuses or not fine.issuperset(statuses):
                break
            for number in {*signals.received} - forwarded:
                forwarded.add(number)
                for rank in filter(mp.Process.is_alive, ranks):
                    os.kill(rank.pid, number)
            if set(statuses) != {None}:
                deadline = min(deadline, time.monotonic() + GRACE)
            time.sleep(0.05)
        return statuses
    finally:  # at a second Ctrl-C too, which a rank that waits in a collective would not see
        for rank in ranks:
            rank.kill()
            rank.join()


def spawned_rank(rank: int, function: Callable[[dist.Store], None], count: int, port: int) -> None:
    """Run one rank, with the variables that torchrun would have set."""
    exit_with_parent()
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(count)
    for library in ("GLOO", "NCCL") if sys.platform == "linux" else ():
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    with reporting_to(store := dist.TCPStore("127.0.0.1", port), print_report=False):
        try:
            function(store)
        except Diverged as error:
            raise UserError(*error.args) from None  # the launcher reports it, like any other
