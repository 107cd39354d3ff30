"""Holding the run folder, so that no job writes over the results of another."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from feedline import checkpoint, world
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


def check_unchanged(folder: Path, saved: checkpoint.Checkpoint | None) -> None:
    """`saved` is its last.pt, if it had one, as that was read before the folder was locked."""
    if checkpoint.stamp_of(folder / "last.pt") != (saved and saved["stamp"]):
        raise UserError(f"Another run is using {folder}. Stop it, or choose another run_dir.")
    if found := [name for name in OUTPUTS if (folder / name).exists()]:
        from feedline.run.results import check_replaceable

        check_replaceable(folder, found, continues=bool(saved))
