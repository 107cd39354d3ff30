"""Runs a function on every rank: in this process, in spawned ones, or under torchrun or srun."""

import math
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from feedline.checkpoint import Checkpoint
from feedline.config import command_line
from feedline.config.origin import Origin, find_origin
from feedline.config.resolve import resolve
from feedline.errors import Diverged
from feedline.launch.failures import describe, stop_status
from feedline.launch.rank import check_gpus, prepare, under_srun, usable_gpus
from feedline.launch.signals import Stopped
from feedline.training.acceleration import release_graphs

Entry = Callable[[DictConfig, Origin, torch.device], None]  # train, in train.py
Setup = Callable[[DictConfig, dist.Store, int, int], None]  # ddp_setup, in train.py


def launch(entry: Entry, ddp_setup: Setup, name: str = "config") -> None:
    """Read conf/`name`.yaml and the command line, and call `entry` on every rank.

    With a `mode` other than train, the `run` of that file in feedline/modes/ is called instead.
    """
    # CUDA spreads all streams over 8 hardware queues by default, and nvJPEG's small kernels then
    # wait behind whole training steps. It reads this once, when it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

    sweep: Any = None
    failed = []
    first = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"

    def main(cfg: DictConfig) -> float | None:
        """In a sweep it returns the monitored score, which Hydra's sweepers optimise."""
        nonlocal sweep
        if (job := HydraConfig.get()).mode == RunMode.MULTIRUN:
            sweep = sweep or import_module("feedline.config.sweep").Sweep()
        try:
            start(entry, ddp_setup, cfg, sweep)
        except (Stopped, KeyboardInterrupt) as stop:
            sys.exit(stop_status(stop))
        except (Exception, SystemExit) as error:
            report = str(error.code) if isinstance(error, SystemExit) else describe(error)
            print_report = first or not isinstance(error, Diverged)  # all ranks diverge together
            if not sweep:
                sys.exit(report if print_report else 1)
            if print_report:
                print(report, file=sys.stderr)
            failed.append(f"#{job.job.num}")
            return math.nan
        finally:
            if first and sweep:
                sweep.link(job.job.num)
        return sweep.last_score() if sweep else None

    command_line.with_hydra(main, name)
    if first and sweep and (table := sweep.table()):
        print(table)
    if failed:  # the other jobs have still run
        sys.exit(f"Error: these jobs of the sweep failed: {', '.join(failed)}")


def start(entry: Entry, ddp_setup: Setup, cfg: DictConfig, sweep: Any) -> None:
    if dist.is_torchelastic_launched() or under_srun():
        from feedline.launch import cluster, first_cause

        with first_cause.reporting_to(store := cluster.meet(), print_report=True):
            run_in_group(entry, ddp_setup, *command_line.checked(cfg, sweep), store)
        return
    cfg, last = command_line.checked(cfg, sweep)
    if (ranks := cfg.nproc or max(usable_gpus(cfg), 1)) > 1:
        from feedline.launch.spawn import spawn

        check_gpus(cfg, ranks)
        del last  # rank 0 reads it, which is quicker than sending it to each new process
        spawn(partial(run_in_group, entry, ddp_setup, cfg, None), ranks)
    else:
        run(entry, cfg, last)


def run_in_group(
    entry: Entry, ddp_setup: Setup, cfg: DictConfig, last: Checkpoint | None, store: dist.Store
) -> None:
    from feedline.launch import cluster, watchdog

    cluster.check_restarts(cfg)
    check_gpus(cfg, cluster.survey_machines(store, usable_gpus(cfg)))
    ddp_setup(cfg, store, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    try:
        with watchdog.watched(store):
            run(entry, cfg, last)
    except Diverged:
        leave_group()
        raise
    leave_group()


def leave_group() -> None:
    release_graphs()
    dist.destroy_process_group()


def run(entry: Entry, cfg: DictConfig, last: Checkpoint | None) -> None:
    if cfg.mode != "train":
        entry = import_module(f"feedline.modes.{cfg.mode}").run
    device = prepare(cfg)
    origin = find_origin(cfg, last)
    if last and origin.resumed is not last:
        last.clear()  # this rank has rank 0's copy now
    entry(resolve(cfg, origin), origin, device)
