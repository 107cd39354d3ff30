"""Holding the run folder, so that two runs never write to the same one."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from feedline import world
from feedline.config.nodes import plain, updated
from feedline.data.dataset import Dataset
from feedline.errors import UserError
from feedline.files import write_atomically, writing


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


def as_used(cfg: DictConfig, dataset: Dataset, loader: DictConfig) -> DictConfig:
    """For the record: `cfg`, with the statistics that suited the data, and the loader chosen."""
    found = {"augment.mean": dataset.mean, "augment.std": dataset.std, "loader": plain(loader)}
    return updated(cfg, found)


def write_config(cfg: DictConfig) -> None:
    write_atomically(Path(cfg.run_dir, "config.yaml"), OmegaConf.to_yaml(cfg).encode())


@contextmanager
def claim_for_results(cfg: DictConfig) -> Iterator[Path]:
    """`claim`, for a job that trains nothing, and so must not write over a run that did."""

    def begin() -> None:
        if (folder / "last.pt").exists():
            raise UserError(f"{folder} holds a training run. Choose another run_dir, or none.")
        write_config(cfg)

    with claim(cfg) as folder:
        world.from_rank_zero(begin)
        yield folder
