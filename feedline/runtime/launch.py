"""Runs a function on every rank: in this process, in spawned ones, or under torchrun."""

import itertools
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from omegaconf import DictConfig

from feedline.errors import UserError, message_of
from feedline.processes import exit_with_parent, leave
from feedline.runtime import config, graph, peers, process
from feedline.runtime.signals import STOP_SIGNALS, Stopped

Entry = Callable[[DictConfig, torch.device], None]
STOP_STATUSES = [128 + number for number in STOP_SIGNALS]
JOB_NUMBERS = itertools.count()  # under torchrun, the jobs of a sweep share one store


def launch(entry: Entry, name: str) -> None:
    """Read conf/`name`.yaml and the command line, and call `entry(cfg, device)` on every rank."""
    # CUDA spreads all streams over 8 hardware queues by default, and nvJPEG's small kernels then
    # wait behind whole training steps. It reads this once, when it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

    def main(cfg: DictConfig) -> None:
        try:
            start(entry, cfg)
        except (Stopped, KeyboardInterrupt) as stop:
            sys.exit(stop_status(stop))
        except Exception as error:
            sys.exit(describe(error))

    config.with_hydra(main, name)


def start(entry: Entry, cfg: DictConfig) -> None:
    if dist.is_torchelastic_launched():
        store, _, _ = next(dist.rendezvous("env://"))
        # After a restart, the store still holds the addresses of the ranks that died.
        attempt = f"{os.environ['TORCHELASTIC_RESTART_COUNT']}/{next(JOB_NUMBERS)}"
        run_rank(entry, lambda: config.resolve(cfg), dist.PrefixStore(attempt, store), speak=True)
        return
    cfg = config.resolve(cfg)
    cfg.nproc = cfg.nproc or max(process.usable_gpus(cfg), 1)
    if cfg.nproc == 1:
        entry(cfg, process.prepare(cfg))
    else:
        process.check_gpus(cfg, cfg.nproc)
        spawn(entry, cfg)


def spawn(entry: Entry, cfg: DictConfig) -> None:
    """Start the ranks and watch them. If one fails, end the others and show the first cause."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # a free port
    ranks = mp.spawn(spawned_rank, (entry, cfg, store.port), cfg.nproc, join=False).processes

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


def spawned_rank(rank: int, entry: Entry, cfg: DictConfig, port: int) -> None:
    exit_with_parent()
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)  # as torchrun would
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(cfg.nproc)
    run_rank(entry, lambda: cfg, dist.TCPStore("127.0.0.1", port), speak=False)


def run_rank(
    entry: Entry, get_cfg: Callable[[], DictConfig], store: dist.Store, speak: bool
) -> None:
    """Join the process group and run. Of the ranks that fail, only the first leaves a report."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    try:
        cfg = get_cfg()
        cfg.nproc = int(os.environ["LOCAL_WORLD_SIZE"])
        process.check_gpus(cfg, cfg.nproc)
        # Gradients go over NCCL. Flags and metrics go over gloo, and so never wait for a GPU.
        nccl = process.usable_gpus(cfg) and cfg.backend == "auto"
        backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        with peers.watched():
            entry(cfg, process.prepare(cfg))
        graph.release_all()
        dist.destroy_process_group()
    except (Stopped, KeyboardInterrupt) as stop:
        leave(stop_status(stop))
    except Exception as error:
        try:
            if store.add("failures", 1) == 1:  # the others only saw that rank vanish
                report = describe(error, f"Rank {rank} failed.\n")
                if speak:
                    print(report, file=sys.stderr)
                store.set("failure", report.encode(errors="backslashreplace"))  # type: ignore[arg-type]
            store.wait(["failure"])  # once we exit, the first rank may be killed in mid-report
        finally:
            leave(1)


def describe(error: Exception, heading: str = "") -> str:
    """A few lines for a user's mistake; a traceback for anything else."""
    if isinstance(error, UserError):
        return f"Error: {message_of(error)}"
    if isinstance(error, torch.OutOfMemoryError):
        return f"Error: {error}\nLower batch_size, or keep it and raise accumulate."
    return heading + "".join(traceback.format_exception(error)).strip()


def stop_status(stop: BaseException) -> int:
    return 128 + (stop.signal if isinstance(stop, Stopped) else signal.SIGINT)
