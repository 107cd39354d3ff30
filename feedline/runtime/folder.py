"""The run folder: choosing it, holding it, and writing files that are never half there."""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from feedline import world
from feedline.errors import UserError


@contextmanager
def claim(cfg: DictConfig) -> Iterator[Path]:
    """Rank 0 creates and locks the folder, and tells the other ranks which it is."""

    def create() -> str:
        stamp = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"
        folder = Path(cfg.run_dir or Path("runs", stamp).absolute())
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
        return str(folder)

    with ExitStack() as held:
        cfg.run_dir = world.from_rank_zero(create)
        yield Path(cfg.run_dir)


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


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. What was saved before is whole. "
            "Make room, or choose another folder."
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Whatever happens, `path` holds either its old content or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with open(partial, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
