"""From a command line to a job on every rank: Hydra, then feedline.launch, then the job."""

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from importlib import import_module
from multiprocessing.spawn import import_main_path
from typing import Any

import torch
import torch.distributed as dist
from omegaconf import DictConfig

from feedline import jobs
from feedline.censor import KNOWN, censor_output
from feedline.checkpoints.storage import Checkpoint
from feedline.config import command_line
from feedline.config.resolve import resolve
from feedline.config.secrets import remember_secrets
from feedline.config.start import StartingPoint, find_starting_point
from feedline.data.workers import quiet_warnings
from feedline.distributed import cluster
from feedline.distributed.failures import reporting_to
from feedline.distributed.launcher import launch
from feedline.errors import UserError
from feedline.processes import DEFAULT_START_METHOD, WORKERS

Job = Callable[[DictConfig, StartingPoint, torch.device], None]  # such as train, in train.py


def run_command(job: Job, validate: Callable[..., Any] | None = None, name: str = "config") -> None:
    """Read conf/`name`.yaml and the command line, and call `job` on every rank.

    Another `mode` than train runs that file of feedline/modes/ instead. `validate` is the function
    through which mode=eval and mode=predict run the model.
    """

    @wraps(job)  # Hydra names the job after this function's file
    def main(cfg: DictConfig) -> float | None:
        return jobs.run(partial(start_ranks, job, validate, cfg))

    with jobs.AT_THE_END:
        command_line.with_hydra(main, name)


def start_ranks(job: Job, validate: Any, cfg: DictConfig) -> None:
    """Check the settings, and launch the job that `mode` names."""
    remember_secrets(os.environ.items())
    censor_output()  # one of Hydra's launchers may have started this process
    with reported_once() if cluster.is_launched() else nullcontext():
        cfg, last = command_line.checked(cfg)
        check_restarts(cfg)
    job, validate = from_script(job), from_script(validate)
    if cfg.mode != "train":
        job = import_module(f"feedline.modes.{cfg.mode}").run
    if cfg.mode in ("eval", "predict"):
        job = partial(job, validate=validate)  # type: ignore[call-arg]
    multiprocessing.set_start_method(None, force=True)  # a spawned rank would not know joblib's
    rank = partial(on_rank, job, cfg, last, set(KNOWN))
    launch(rank, nproc=cfg.nproc, device=cfg.device, backend=cfg.backend)


def from_script(function: Any) -> Any:
    """Return a function of the script's in a form that can be handed to spawned ranks.

    They find it by its name in `__main__`, which under joblib or submitit is not yet the script.
    """
    script = getattr(function, "__globals__", {})
    if script.get("__name__") != "__main__" or "__file__" not in script:
        return function
    import_main_path(script["__file__"])  # it does nothing in the script's own process
    return getattr(sys.modules["__main__"], function.__name__, function)


def reported_once() -> Any:
    """Have only one rank print a mistake, under a launcher that has them all read the command."""
    attempt = f"settings/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    return reporting_to(dist.PrefixStore(attempt, cluster.common_store()), print_report=True)


def check_restarts(cfg: DictConfig) -> None:
    restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    if restarts and cfg.mode == "train" and not cfg.run_dir:
        raise UserError(
            f"With --max-restarts={restarts} and no run_dir, each restart would train from the "
            "start, in a new folder. Add run_dir=FOLDER, on storage that every machine sees."
        )


def on_rank(
    job: Job, cfg: DictConfig, last: Checkpoint | None, secrets: set[str], device: torch.device
) -> None:
    """Resolve the settings, and run the job. `last` is the checkpoint that it continues, if any."""
    censor_output(secrets)
    configure_process(cfg)
    start = find_starting_point(cfg, last)
    try:
        job(resolve(cfg, start), start, device)
    finally:
        gc.unfreeze()  # train.py freezes its objects, and a sweep's next job needs their memory


def configure_process(cfg: DictConfig) -> None:
    """Apply the keys that hold for the whole process: start_method, deterministic and precision."""
    quiet_warnings()
    WORKERS.start_method = cfg.start_method or DEFAULT_START_METHOD
    multiprocessing.set_start_method(WORKERS.start_method, force=True)  # for your own loaders too

    if cfg.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(cfg.deterministic)
    torch.backends.cudnn.benchmark = not cfg.deterministic
    torch.backends.cudnn.allow_tf32 = cfg.precision != "fp32"
