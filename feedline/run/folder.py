"""The run folder: its lock, its settings, and the rule that a job replaces only its own results."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from feedline import world
from feedline.checkpoints import storage
from feedline.checkpoints.storage import recovery_advice
from feedline.config.command_line import COMMAND
from feedline.config.nodes import flatten
from feedline.config.secrets import for_saving
from feedline.config.start import StartingPoint
from feedline.data.dataset import Dataset
from feedline.data.fingerprint import describe_data
from feedline.data.loader import Loader
from feedline.errors import UserError
from feedline.files import write_atomically, writing
from feedline.logs import log, log_to
from feedline.run import resume
from feedline.run.history import History
from feedline.run.summary import write_report, write_summary
from feedline.speed import Meter
from feedline.training.inputs import with_inferred_keys
from feedline.training.inventory import compare_dependencies

FIRST_OUTPUTS = "config.yaml", "command.txt", "metrics.jsonl", "trace.json"
OUTPUTS = "best.pt", "summary.json", "report.html", "confusion.csv", "per_class.csv", *FIRST_OUTPUTS
WHICH_DATA = "root", "table", "val_labels", "split_column", "label_column", "train", "val"
WHICH_SPLIT = "val_split", "test_split"


class RunFolder(ExitStack):
    """A training run's folder, but for its checkpoints and its curves. Every rank makes each call.

    The `with` block locks the folder, and refuses one that holds another run.
    """

    def __init__(self, cfg: DictConfig, start: StartingPoint, train_loader: Loader) -> None:
        super().__init__()
        self.cfg = with_inferred_keys(cfg, train_loader)
        self.path, self.start, self.loader = Path(cfg.run_dir), start, train_loader
        dataset, config = train_loader.feed.dataset, for_saving(self.cfg)
        data = describe_data(dataset.sources, cfg.data.root) if world.rank() == 0 else {}
        data["dependencies"] = dataset.dependencies
        self.trace = self.path / "trace.json" if cfg.profile else None  # for the profiler
        self.about = {"config": config, "data": data, **describe_samples(dataset)}
        self.settings = {key: value for key, value in flatten(config).items() if value != "set"}

    def __enter__(self) -> Self:
        compare_dependencies(self.loader.feed.dataset)
        with ExitStack() as lock:
            lock.enter_context(claim(self.cfg))
            world.from_rank_zero(self.check)
            self.enter_context(lock.pop_all())
        return self

    def check(self) -> None:
        """Refuse if the folder has another job's results, or has changed since it was read."""
        resumed = self.start.resumed
        if storage.stamp_of(self.path / "last.pt") != (resumed and resumed["stamp"]):
            raise UserError(
                f"Another run is using {self.path}. Stop it, or choose another run_dir."
            )
        check_replaceable(self.path, continues=bool(resumed))
        if resumed:
            resume.check(self.cfg, self.loader.feed.dataset, self.about["data"], resumed)

    def write_settings(self, step: int) -> None:
        """Write config.yaml and command.txt for a run that goes on from this step."""
        if world.rank() == 0:
            log_to(self.path)
            write_config(self.path, self.cfg)
            write_command(self.path, keep=step > 0)
            (self.path / "summary.json").unlink(missing_ok=True)  # it is of an earlier step
        log.info(f"Training with loader={self.cfg.loader.name}.")
        if step:
            log.info(f"Continuing from step {step}.")

    def write_results(self, step: int, history: History, meter: Meter) -> None:
        """Write summary.json and the report, and say where the time went."""
        if history.out_of_patience(step):
            patience = self.cfg.patience
            log.info(f"Stopped early: patience={patience} epoch(s) brought no improvement.")
        self.write_summary(step, history, meter)
        advice = meter.advice(self.loader.feed)
        write_report(self.cfg, self.loader, history.rows, advice)
        for line in advice:
            log.info(line)

    def report_finished(self, step: int, history: History, meter: Meter) -> None:
        """Say that there is nothing left to do, and write summary.json if a kill prevented that."""
        limit = "patience" if history.out_of_patience(step) else "epochs or max_steps"
        log.info(f"This run is finished, at step {step}. Raise {limit} to go on.")
        if not (self.path / "summary.json").exists():
            self.write_summary(step, history, meter)

    def write_summary(self, step: int, history: History, meter: Meter) -> None:
        results = {"steps": step, **meter.summary(), "skipped": history.skipped, "val": history.val}
        if history.best_val:
            results["best"] = history.about_best(self.cfg.monitor)
        if history.test:
            results["test"] = history.test
        write_summary(self.cfg, self.loader.classes, **results)


def describe_samples(dataset: Dataset) -> dict[str, Any]:
    """Describe the data well enough for the model to be built again without it."""
    target = dataset.example_target
    sample = {
        "shape": dataset.shapes["val"] if dataset.has_image else (),
        "dtype": str(dataset.dtype).removeprefix("torch."),
        "float_targets": len(target) if isinstance(target, Tensor) and target.ndim == 1 else 0,
        "target_scale": dataset.target_scale,
    }
    return {
        "classes": dataset.classes,
        "train_size": len(dataset.sources["train"]),
        "sample": sample,
    }


@contextmanager
def claim(cfg: DictConfig) -> Iterator[Path]:
    """Create the folder, and lock it while the block runs. Only rank 0 touches it."""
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
        held.callback(log_to, None)
        yield folder


def write_config(folder: Path | str, cfg: DictConfig, name: str = "config.yaml") -> None:
    write_atomically(Path(folder, name), OmegaConf.to_yaml(for_saving(cfg)).encode())


def write_command(folder: Path, keep: bool) -> None:
    """Write command.txt. With `keep`, one that is there stays: the first command says more."""
    if (command := os.environ.get(COMMAND)) and not (keep and (folder / "command.txt").exists()):
        write_atomically(folder / "command.txt", os.fsencode(f"{command}\n"))


@contextmanager
def claim_for_results(cfg: DictConfig, *names: str) -> Iterator[Path]:
    """Claim the folder for a job that trains nothing, and will write files with these names."""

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
        log_to(folder)

    with claim(cfg) as folder:
        world.from_rank_zero(begin)
        yield folder


def check_replaceable(folder: Path, continues: bool) -> None:
    """Refuse to train in a folder where that would overwrite files of another job's."""
    found = [name for name in OUTPUTS if (folder / name).exists()]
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
    """Return what must be the same for a command to replace the results of an earlier one."""
    kind = "bench" if "loaders" in cfg else cfg["mode"]
    data = [cfg["data"].get(key) for key in WHICH_DATA + WHICH_SPLIT]
    return kind, cfg["weights"], cfg["model"].get("name"), *data


def job_in(file: Path) -> tuple[Any, ...]:
    """Return `job_of` the settings in this file."""
    with suppress(Exception):  # it may be missing, or a file of the user's own
        return job_of(OmegaConf.to_container(OmegaConf.load(file)))
    return (None,)
