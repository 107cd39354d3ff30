"""Runs a function on every rank: in this process, in spawned ones, or under torchrun."""

import itertools
import os
import signal
import sys
import time
from collections.abc import Callable
from importlib import import_module

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from omegaconf import DictConfig

from feedline.config import command_line
from feedline.config.resolve import resolve
from feedline.errors import UserError
from feedline.launch import watchdog
from feedline.launch.failures import describe, reporting_to, stop_status
from feedline.launch.rank import check_gpus, prepare, usable_gpus
from feedline.launch.signals import STOP_SIGNALS, Stopped
from feedline.processes import exit_with_parent
from feedline.training import cuda_graph

Entry = Callable[[DictConfig, torch.device], None]  # train, in train.py
Setup = Callable[[DictConfig, dist.Store, int, int], None]  # ddp_setup, in train.py
STOP_STATUSES = [128 + number for number in STOP_SIGNALS]
JOB_NUMBERS = itertools.count()  # under torchrun, the jobs of a sweep share one store


def launch(entry: Entry, ddp_setup: Setup, name: str = "config") -> None:
    """Read conf/`name`.yaml and the command line, and call `entry(cfg, device)` on every rank.

    With a `mode` other than train, the `run` of that file in feedline/modes/ is called instead.
    """
    # CUDA spreads all streams over 8 hardware queues by default, and nvJPEG's small kernels then
    # wait behind whole training steps. It reads this once, when it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

    def main(cfg: DictConfig) -> None:
        try:
            start(entry, ddp_setup, cfg)
        except (Stopped, KeyboardInterrupt) as stop:
            sys.exit(stop_status(stop))
        except Exception as error:
            sys.exit(describe(error))

    command_line.with_hydra(main, name)


def start(entry: Entry, ddp_setup: Setup, cfg: DictConfig) -> None:
    if dist.is_torchelastic_launched():
        store, _, _ = next(dist.rendezvous("env://"))
        # After a restart, the store still holds the addresses of the ranks that died.
        attempt = f"{os.environ['TORCHELASTIC_RESTART_COUNT']}/{next(JOB_NUMBERS)}"
        store = dist.PrefixStore(attempt, store)
        with reporting_to(store, speak=True):
            run_in_group(entry, ddp_setup, command_line.checked(cfg), store)
        return
    cfg = command_line.checked(cfg)
    if (ranks := cfg.nproc or max(usable_gpus(cfg), 1)) == 1:
        run(entry, cfg)
    else:
        check_gpus(cfg, ranks)
        spawn(entry, ddp_setup, cfg, ranks)


def run(entry: Entry, cfg: DictConfig) -> None:
    if cfg.mode != "train":
        entry = import_module(f"feedline.modes.{cfg.mode}").run
    device = prepare(cfg)
    entry(resolve(cfg), device)


def run_in_group(entry: Entry, ddp_setup: Setup, cfg: DictConfig, store: dist.Store) -> None:
    check_gpus(cfg, int(os.environ["LOCAL_WORLD_SIZE"]))
    ddp_setup(cfg, store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    with watchdog.watched():
        run(entry, cfg)
    cuda_graph.release_all()
    dist.destroy_process_group()


def spawn(entry: Entry, ddp_setup: Setup, cfg: DictConfig, count: int) -> None:
    """Start the ranks and watch them. If one fails, end the others and show the first cause."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # a free port
    arguments = entry, ddp_setup, cfg, count, store.port
    ranks = mp.spawn(spawned_rank, arguments, count, join=False).processes

    def forward(number: int, _frame: object) -> None:
        for rank in ranks:
            if rank.is_alive():
                os.kill(rank.pid, number)

    handlers = {number: signal.signal(number, forward) for number in STOP_SIGNALS}
    fine = {None, 0, *STOP_STATUSES}
    while None in (statuses := [rank.exitcode for rank in ranks]) and fine.issuperset(statuses):
        time.sleep(0.05)
    for rank in ranks:
        rank.kill()  # it may be stuck in a collective, waiting for the one that failed
        rank.join()
    for number, handler in handlers.items():
        signal.signal(number, handler)

    for which, status in enumerate(statuses):
        if status and status < 0:
            hint = " Did the machine run out of memory?" if status == -signal.SIGKILL else ""
            raise UserError(f"Rank {which} was ended by {signal.Signals(-status).name}.{hint}")
    if store.check(["failure"]):
        sys.exit(store.get("failure").decode())
    if any(statuses):
        sys.exit(max(status or 0 for status in statuses))


def spawned_rank(
    rank: int, entry: Entry, ddp_setup: Setup, cfg: DictConfig, count: int, port: int
) -> None:
    exit_with_parent()
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)  # as torchrun would
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(count)
    with reporting_to(store := dist.TCPStore("127.0.0.1", port), speak=False):
        run_in_group(entry, ddp_setup, cfg, store)
