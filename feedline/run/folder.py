"""Holding the run folder, so that no job writes over the results of another."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from feedline import checkpoint, world
from feedline.config.command_line import COMMAND
from feedline.errors import UserError
from feedline.files import write_atomically, writing

WHICH_DATA = "root", "table", "val_labels", "split_column", "label_column", "train", "val"


@contextmanager
def claim(cfg: DictConfig) -> Iterator[Path]:
    """Rank 0 creates and locks the folder."""
    folder = Path(cfg.run_dir)

    def create() -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            lock = held.enter_context(open(folder / ".lock", "a"))  # noqa: SIM115
            try:
                # The system drops this lock when we die, and forked workers do not inherit it.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise UserError(
                    f"Another run is using {folder}. Stop it, or choose another run_dir."
                ) from None

    with ExitStack() as held:
        world.from_rank_zero(create)
        yield folder


def write_config(folder: Path | str, cfg: Any, name: str = "config.yaml") -> None:
    write_atomically(Path(folder, name), OmegaConf.to_yaml(cfg).encode())


def write_command(folder: Path, keep: bool) -> None:
    """`keep` is for a run that continues, whose first command says more than this one."""
    if (command := os.environ.get(COMMAND)) and not (keep and (folder / "command.txt").exists()):
        write_atomically(folder / "command.txt", os.fsencode(f"{command}\n"))


def job_of(cfg: Any) -> tuple[Any, ...]:
    """What must be the same for a command to replace the results of an earlier one."""
    kind = "bench" if "loaders" in cfg else cfg["mode"]
    data = [cfg["data"].get(key) for key in WHICH_DATA]
    return kind, cfg["weights"], cfg["model"].get("name"), *data


def job_in(file: Path) -> tuple[Any, ...]:
    with suppress(Exception):  # it may be missing, or a file of the user's own
        return job_of(OmegaConf.to_container(OmegaConf.load(file)))
    return (None,)


def check_unchanged(folder: Path, saved: checkpoint.Checkpoint | None) -> None:
    """`saved` is its last.pt, if it had one, as that was read before the folder was locked."""
    if checkpoint.stamp_of(folder / "last.pt") != (saved and saved["stamp"]):
        raise UserError(f"Another run is using {folder}. Stop it, or choose another run_dir.")
    if not saved:
        check_unused(folder)


def check_unused(folder: Path) -> None:
    """Before a fresh start. A run that failed before its first checkpoint may start again."""
    if (folder / "best.pt").exists():
        raise UserError(
            f"{folder} has best.pt, but no last.pt. {checkpoint.recovery_advice(folder)}"
        )
    config, metrics = folder / "config.yaml", folder / "metrics.jsonl"
    ours = job_in(config)[0] == "train" or not (config.exists() or metrics.exists())
    scored = metrics.exists() and b'"val/' in metrics.read_bytes()
    if not ours or scored or (folder / "summary.json").exists():
        raise UserError(f"{folder} holds other results, and no last.pt. Choose another run_dir.")
