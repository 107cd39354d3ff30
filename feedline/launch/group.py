"""Runs a job on several ranks, in a process group."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from omegaconf import DictConfig

from feedline.checkpoint import Checkpoint
from feedline.config import command_line
from feedline.errors import Diverged, UserError
from feedline.launch import cluster, first_cause, watchdog
from feedline.launch.launcher import Setup
from feedline.launch.rank import usable_gpus
from feedline.launch.spawn import spawn
from feedline.training.acceleration import release_graphs

Job = Callable[[DictConfig, Checkpoint | None], None]


def join(job: Job, ddp_setup: Setup, cfg: DictConfig, sweep: Any) -> None:
    """This process is one of the ranks that torchrun or srun has started."""
    with first_cause.reporting_to(store := cluster.meet(), print_report=True):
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
