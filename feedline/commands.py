"""Runs a function on every rank: in this process, in spawned ones, or under torchrun or srun."""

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

from feedline.checkpoints.storage import Checkpoint
from feedline.config import command_line
from feedline.config.resolve import resolve
from feedline.config.start import StartingPoint, find_starting_point
from feedline.distributed.devices import prepare, under_srun, usable_gpus

Entry = Callable[[DictConfig, StartingPoint, torch.device], None]  # train, in train.py
Setup = Callable[[DictConfig, dist.Store, int, int], None]  # ddp_setup, in train.py


def launch(entry: Entry, ddp_setup: Setup, name: str = "config") -> None:
    """Read conf/`name`.yaml and the command line, and call `entry` on every rank.

    With a `mode` other than train, the `run` of that file in feedline/modes/ is called instead.
    """
    sweep: Any = None

    def main(cfg: DictConfig) -> float | None:
        nonlocal sweep
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            sweep = sweep or import_module("feedline.config.sweep").Sweep()
            return sweep.run(partial(start_job, entry, ddp_setup, cfg, sweep))
        try:
            start_job(entry, ddp_setup, cfg, None)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            from feedline.distributed.failures import exit_code

            sys.exit(exit_code(error))
        return None

    command_line.with_hydra(main, name)
    if sweep:
        sweep.finish()


def start_job(entry: Entry, ddp_setup: Setup, cfg: DictConfig, sweep: Any) -> None:
    if dist.is_torchelastic_launched() or under_srun():
        from feedline.distributed import launcher

        return launcher.join(partial(run, entry), ddp_setup, cfg, sweep)
    cfg, last = command_line.checked(cfg, sweep)
    if (ranks := cfg.nproc or usable_gpus(cfg)) > 1:
        from feedline.distributed import launcher

        del last  # rank 0 reads it, which is quicker than sending it to each new process
        return launcher.start(partial(run, entry), ddp_setup, cfg, ranks)
    return run(entry, cfg, last)


def run(entry: Entry, cfg: DictConfig, last: Checkpoint | None) -> None:
    if cfg.mode != "train":
        entry = import_module(f"feedline.modes.{cfg.mode}").run
    device = prepare(cfg)
    start = find_starting_point(cfg, last)
    if last and start.resumed is not last:
        last.clear()  # this rank has rank 0's copy now
    entry(resolve(cfg, start), start, device)
