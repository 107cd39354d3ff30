"""Holding the run folder, so that no job writes over the results of another."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from feedline import world
from feedline.checkpoints import storage
from feedline.checkpoints.storage import recovery_advice
from feedline.config.command_line import COMMAND
from feedline.config.secrets import for_saving
from feedline.errors import UserError
from feedline.files import write_atomically, writing

FIRST_OUTPUTS = "config.yaml", "command.txt", "metrics.jsonl", "trace.json"
OUTPUTS = "best.pt", "summary.json", "report.html", "confusion.csv", *FIRST_OUTPUTS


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


def write_config(folder: Path | str, cfg: DictConfig, name: str = "config.yaml") -> None:
    write_atomically(Path(folder, name), OmegaConf.to_yaml(for_saving(cfg)).encode())


def write_command(folder: Path, keep: bool) -> None:
    """`keep` is for a run that continues, whose first command says more than this one."""
    if (command := os.environ.get(COMMAND)) and not (keep and (folder / "command.txt").exists()):
        write_atomically(folder / "command.txt", os.fsencode(f"{command}\n"))


def check_unchanged(folder: Path, saved: storage.Checkpoint | None) -> None:
    """`saved` is its last.pt, if it had one, as that was read before the folder was locked."""
    if storage.stamp_of(folder / "last.pt") != (saved and saved["stamp"]):
        raise UserError(f"Another run is using {folder}. Stop it, or choose another run_dir.")
    if found := [name for name in OUTPUTS if (folder / name).exists()]:
        check_replaceable(folder, found, continues=bool(saved))


WHICH_DATA = "root", "table", "val_labels", "split_column", "label_column", "train", "val"
WHICH_SPLIT = "val_split", "test_split"


@contextmanager
def claim_for_results(cfg: DictConfig, *names: str) -> Iterator[Path]:
    """`claim`, for a job that trains nothing, and will write the files with these names."""

    def begin() -> None:
        first, job = job_in(folder / "config.yaml"), job_of(for_saving(cfg))
        if first[0] == "train" or any((folder / n).exists() for n in ("last.pt", "best.pt")):
            raise UserError(f"{folder} holds a training run. Choose another run_dir, or none.")
        shared = first != job and (folder / "config.yaml").exists()
        own = f"config.{job[0]}.yaml" if shared else "config.yaml"
        taken = [name for name in (*names, own) if (folder / name).exists()]
        if taken and job_in(folder / own) != job:
            raise UserError(f"{folder} holds another job's {taken[0]}. Choose another run_dir.")
        write_config(folder, cfg, own)

    with claim(cfg) as folder:
        world.from_rank_zero(begin)
        yield folder


def check_replaceable(folder: Path, found: list[str], continues: bool) -> None:
    """For a training run, whose folder already has files with the names in `found`."""
    if "best.pt" in found and not continues:
        raise UserError(f"{folder} has best.pt, but no last.pt. {recovery_advice(folder)}")
    if job_in(folder / "config.yaml")[0] != "train":  # nothing says that a run wrote them
        found = [name for name in found if name != "best.pt"]
    elif continues:
        found = []
    else:  # a run that failed before its first checkpoint may start again
        scored = "metrics.jsonl" in found and b'"val/' in (folder / "metrics.jsonl").read_bytes()
        found = [name for name in found if scored or name not in FIRST_OUTPUTS]
    if found:
        raise UserError(
            f"{folder} holds other results, such as {found[0]}. Choose another run_dir."
        )


def job_of(cfg: Any) -> tuple[Any, ...]:
    """What must be the same for a command to replace the results of an earlier one."""
    kind = "bench" if "loaders" in cfg else cfg["mode"]
    data = [cfg["data"].get(key) for key in WHICH_DATA + WHICH_SPLIT]
    return kind, cfg["weights"], cfg["model"].get("name"), *data


def job_in(file: Path) -> tuple[Any, ...]:
    with suppress(Exception):  # it may be missing, or a file of the user's own
        return job_of(OmegaConf.to_container(OmegaConf.load(file)))
    return (None,)
