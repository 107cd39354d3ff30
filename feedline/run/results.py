"""The folder of a job that trains nothing, such as mode=eval or bench.py."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from omegaconf import DictConfig

from feedline import world
from feedline.config.secrets import for_saving
from feedline.errors import UserError
from feedline.run.folder import claim, job_in, job_of, write_config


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
