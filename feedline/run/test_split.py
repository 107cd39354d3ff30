"""Scores best.pt on the test split, once, when a run has finished. See docs/splits.md."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig

from feedline import world
from feedline.checkpoints import Checkpoints
from feedline.config.nodes import has_cache, updated
from feedline.config.start import StartingPoint
from feedline.data.batch import Batch
from feedline.data.loader import Loader
from feedline.data.sources import Source
from feedline.data.sources.splits import NoLabels
from feedline.distributed import signals
from feedline.errors import UserError, message_of
from feedline.logger import describe
from feedline.logs import log, silenced
from feedline.tasks import Task
from feedline.training import inventory
from feedline.training.inputs import make_feed, make_sources
from feedline.training.scores import Scores
from feedline.training.whole_images import final_batches

Score = Callable[[Iterator[Batch]], Scores]


def score_test_split(
    cfg: DictConfig, task: Task, val_loader: Loader, checkpoints: Checkpoints, score: Score
) -> dict[str, float] | None:
    """Return best.pt's scores on the test split: {} if it has no labels, or None after a fault.

    None leaves them due. Files that are skipped join `val_loader.skipped`.
    """
    try:
        with signals.deferred(), checkpoints.best() as step:
            means = score_on_all_ranks(cfg, task, val_loader, score).means
    except NoLabels as error:
        log.info(f"The test split was not scored, but the run is whole. {error}")
        return {}
    except UserError as error:
        log.info(f"The test split was not scored, but the run is whole. {error}")
        log.info(
            f"Once it can be read, this scores it: the same command, with run_dir={cfg.run_dir}"
        )
        return None
    log.info(f"Test, with best.pt from step {step}: {describe(means)}")
    return means


def score_on_all_ranks(cfg: DictConfig, task: Task, val_loader: Loader, score: Score) -> Scores:
    """Score the test split. A rank's fault is raised on all, once none waits for another."""
    dataset, faults = copy.copy(val_loader.feed.dataset), list[UserError]()
    with noted(faults):  # the copy has the training data's shapes and normalisation
        dataset.sources = {"val": open_test(cfg, val_loader.feed.dataset.sources)}
    raise_any(faults)
    inventory.compare_ranks(dataset, cfg.data.root)

    def until_a_fault(loader: Loader) -> Iterator[Batch]:
        with noted(faults):
            yield from final_batches(task, loader)

    if has_cache(cfg.loader):  # a single pass gains nothing from a cache
        cfg = updated(cfg, {"loader": {"name": "auto", "workers": cfg.loader.workers}})
    with silenced():
        feed = make_feed(cfg, dataset, val_loader.device)
    try:
        with Loader.from_feed(feed, "val") as loader:
            scores = score(until_a_fault(loader))
    except UserError as error:  # all ranks raise it, as when none could read a file
        faults.append(UserError(str(error)))
    raise_any(faults)
    val_loader.skipped |= scores.skipped
    return scores


def add_test_split(cfg: DictConfig, sources: Any) -> None:
    """Add the test split to `sources`, for mode=check and pack.py, which learn from none."""
    if "test" in sources.parts:
        try:
            sources["test"] = open_test(cfg, sources)
        except UserError as error:
            log.info(f"The test split is left out. {error}")


def open_test(cfg: DictConfig, sources: Any) -> Source:
    """Open the test split of the data that gave `sources`, as mode=eval would."""
    if "test" in sources:  # a source of the user's own may simply return one
        return sources["test"]
    parts, train = sources.parts, sources["train"]
    keys = {"val_split": parts["test"], **train.inferred}
    if "val" in parts:
        keys["val_labels"] = None  # they are another folder's
    changes = {f"data.{key}": value for key, value in keys.items() if key in cfg.data}
    with silenced(), world.alone():  # a rank that fails here leaves no other waiting
        found = make_sources(
            updated(cfg, changes | {"mode": "eval"}), StartingPoint(classes=train.classes)
        )
    if found.wanted.get("val") != parts["test"]:
        raise UserError(f"{cfg.data._target_} takes no val_split, by which to ask for it.")
    return found["val"]


@contextmanager
def noted(faults: list[UserError]) -> Iterator[None]:
    """Add any error of the block to `faults`, in place of raising it."""
    try:
        yield
    except Exception as error:
        kind = NoLabels if isinstance(error, NoLabels) else UserError
        faults.append(kind(message_of(error)))


def raise_any(faults: list[UserError]) -> None:
    """Raise the first of the ranks' faults on every rank."""
    for own in filter(None, world.gather(faults)):
        raise own[0]
