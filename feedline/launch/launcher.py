"""Runs a function on every rank: in this process, in spawned ones, or under torchrun or srun."""

import math
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from feedline.config import command_line
from feedline.config.resolve import resolve
from feedline.config.sweep import Sweep
from feedline.errors import Diverged
from feedline.launch import cluster, stall, watchdog
from feedline.launch.failures import describe, reporting_to, stop_status
from feedline.launch.rank import check_gpus, prepare, usable_gpus
from feedline.launch.signals import Stopped
from feedline.launch.spawn import spawn
from feedline.training import cuda_graph

Entry = Callable[[DictConfig, torch.device], None]  # train, in train.py
Setup = Callable[[DictConfig, dist.Store, int, int], None]  # ddp_setup, in train.py


def launch(entry: Entry, ddp_setup: Setup, name: str = "config") -> None:
    """Read conf/`name`.yaml and the command line, and call `entry(cfg, device)` on every rank.

    With a `mode` other than train, the `run` of that file in feedline/modes/ is called instead.
    """
    # CUDA spreads all streams over 8 hardware queues by default, and nvJPEG's small kernels then
    # wait behind whole training steps. It reads this once, when it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

    sweep, failed = Sweep(), []
    first = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"

    def main(cfg: DictConfig) -> float | None:
        """In a sweep it returns the monitored score, which Hydra's sweepers optimise."""
        job, begun = HydraConfig.get(), len(sweep.jobs)
        try:
            start(entry, ddp_setup, cfg, sweep)
        except (Stopped, KeyboardInterrupt) as stop:
            sys.exit(stop_status(stop))
        except (Exception, SystemExit) as error:
            report = str(error.code) if isinstance(error, SystemExit) else describe(error)
            speak = first or not isinstance(error, Diverged)  # every rank has that one
            if job.mode != RunMode.MULTIRUN:
                sys.exit(report if speak else 1)
            if speak:
                print(report, file=sys.stderr)
            failed.append(f"#{job.job.num}")
            return math.nan
        finally:
            if first and len(sweep.jobs) > begun:
                sweep.link(job.job.num)
        return sweep.last_score() if sweep.jobs else None

    command_line.with_hydra(main, name)
    if first and (table := sweep.table()):
        print(table)
    if failed:  # the other jobs have still run
        sys.exit(f"Error: these jobs of the sweep failed: {', '.join(failed)}")


def start(entry: Entry, ddp_setup: Setup, cfg: DictConfig, sweep: Sweep) -> None:
    if dist.is_torchelastic_launched() or cluster.under_srun():
        with reporting_to(store := cluster.meet(), speak=True):
            cluster.survey_machines(store)
            run_in_group(entry, ddp_setup, command_line.checked(cfg, sweep), store, speak=True)
        return
    cfg = command_line.checked(cfg, sweep)
    if (ranks := cfg.nproc or max(usable_gpus(cfg), 1)) > 1:
        check_gpus(cfg, ranks)
        spawn(partial(run_in_group, entry, ddp_setup, cfg, speak=False), ranks)
    else:
        run(entry, cfg, dist.HashStore(), speak=True)


def run_in_group(
    entry: Entry, ddp_setup: Setup, cfg: DictConfig, store: dist.Store, speak: bool
) -> None:
    if not cluster.under_srun():  # srun may show each task only its own GPU
        check_gpus(cfg, int(os.environ["LOCAL_WORLD_SIZE"]))
    ddp_setup(cfg, store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    try:
        with watchdog.watched():
            run(entry, cfg, store, speak)
    except Diverged:
        leave_group()
        raise
    leave_group()


def leave_group() -> None:
    cuda_graph.release_all()
    dist.destroy_process_group()


def run(entry: Entry, cfg: DictConfig, store: dist.Store, speak: bool) -> None:
    """`speak` is false where a launcher of ours will print any failure."""
    if cfg.mode != "train":
        entry = import_module(f"feedline.modes.{cfg.mode}").run
    device = prepare(cfg)
    with stall.watched(store, cfg.stall_timeout, speak):
        entry(resolve(cfg), device)
