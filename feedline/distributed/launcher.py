"""Runs a job on several ranks, in a process group."""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
import torch.multiprocessing as mp
from omegaconf import DictConfig

from feedline.checkpoints.storage import Checkpoint
from feedline.commands import Setup
from feedline.config import command_line
from feedline.distributed import cluster, failures, watchdog
from feedline.distributed.devices import usable_gpus
from feedline.distributed.failures import reporting_to
from feedline.distributed.signals import REPEAT_WINDOW, STOP_SIGNALS, Stopped
from feedline.errors import Diverged, UserError
from feedline.processes import exit_with_parent
from feedline.training.acceleration import release_graphs

Job = Callable[[DictConfig, Checkpoint | None], None]


def join(job: Job, ddp_setup: Setup, cfg: DictConfig, sweep: Any) -> None:
    """This process is one of the ranks that torchrun or srun has started."""
    with failures.reporting_to(store := cluster.meet(), print_report=True):
        run_in_group(job, ddp_setup, *command_line.checked(cfg, sweep), store)


def start(job: Job, ddp_setup: Setup, cfg: DictConfig, ranks: int) -> None:
    """This process starts the ranks, and is none of them."""
    check_gpus(cfg, ranks)
    spawn(partial(run_in_group, job, ddp_setup, cfg, None), ranks)


def run_in_group(
    job: Job, ddp_setup: Setup, cfg: DictConfig, last: Checkpoint | None, store: dist.Store
) -> None:
    cluster.check_restarts(cfg)
    check_gpus(cfg, cluster.survey_machines(store, usable_gpus(cfg)))
    ddp_setup(cfg, store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    try:
        with watchdog.watched(store):
            job(cfg, last)
    except Diverged:
        leave_group()
        raise
    leave_group()


def leave_group() -> None:
    release_graphs()
    dist.destroy_process_group()


def check_gpus(cfg: DictConfig, ranks: int) -> None:
    if 0 < (gpus := usable_gpus(cfg)) < ranks and cfg.backend != "gloo":
        raise UserError(
            f"{ranks} ranks need a GPU each, and this machine shows {gpus}. "
            f"Start {gpus} on it (nproc={gpus}), or use device=cpu, or backend=gloo to share."
        )


GRACE = 15  # seconds for the other ranks to end, once one has


def spawn(function: Callable[[dist.Store], None], count: int) -> None:
    """Call `function(store)` in each. If one fails, end the others and show the first cause."""
    listener = socket.create_server(("127.0.0.1", 0))  # the store's own would take any caller
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    received: list[tuple[int, float]] = []

    def note(number: int, _frame: object) -> None:
        received.append((number, time.monotonic()))

    handlers = {number: signal.signal(number, note) for number in STOP_SIGNALS}
    try:
        ranks = mp.spawn(spawned_rank, (function, count, port), count, join=False).processes
        statuses = supervise(ranks, received)
    except BrokenPipeError:  # a rank ended before it could be handed its arguments
        for started in mp.active_children():
            started.kill()
        if received:
            raise Stopped(received[0][0]) from None
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    killed = {rank: -status for rank, status in enumerate(statuses) if status and status < 0}
    for rank, cause in killed.items():
        if not received or cause not in STOP_SIGNALS:
            hint = " Did the machine run out of memory?" if cause == signal.SIGKILL else ""
            raise UserError(f"Rank {rank} was ended by {signal.Signals(cause).name}.{hint}")
    if store.check(["failure"]) and not (received and killed):
        sys.exit(store.get("failure").decode())
    if stops := [number for number, _ in received] + [s - 128 for s in statuses if s and s > 128]:
        raise Stopped(stops[0])
    if set(statuses) != {0}:
        sys.exit(f"Error: the ranks ended with the statuses {statuses}.")


def supervise(ranks: list[Any], received: list[tuple[int, float]]) -> list[int | None]:
    """Pass signals on, until the ranks have ended. None stands for one that had to be killed."""
    fine, forwarded, deadline = {None, 0, *(128 + n for n in STOP_SIGNALS)}, 0, float("inf")
    while None in (statuses := [rank.exitcode for rank in ranks]) and fine.issuperset(statuses):
        for number, when in received[forwarded:]:
            forwarded += 1
            for rank in filter(mp.Process.is_alive, ranks):
                os.kill(rank.pid, number)
            if number == signal.SIGINT and when > received[0][1] + REPEAT_WINDOW:
                deadline = when  # a rank that waits in a collective would not see it
        if set(statuses) != {None}:
            deadline = min(deadline, time.monotonic() + GRACE)
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    for rank in ranks:
        rank.kill()
        rank.join()
    return statuses


def spawned_rank(rank: int, function: Callable[[dist.Store], None], count: int, port: int) -> None:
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
