"""Scores best.pt on the test split, once, when a run has finished. See docs/splits.md."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig

from feedline import world
from feedline.checkpoints import storage
from feedline.checkpoints.state import put_back, state_of, to_cpu
from feedline.config.nodes import has_cache, plain, updated
from feedline.config.start import StartingPoint
from feedline.data.batch import Batch
from feedline.data.sources import Source
from feedline.errors import UserError, message_of
from feedline.logs import log, silenced
from feedline.run.checkpoints import Checkpoints
from feedline.training import inventory
from feedline.training.batches import Batches
from feedline.training.inputs import chosen_loader, make_sources
from feedline.training.tasks import Scores

Validate = Callable[[Iterator[Batch]], Scores]


def score_best(checkpoints: Checkpoints, batches: Batches, validate: Validate) -> None:
    """Every rank must call it. A test split that cannot be scored costs the run nothing else."""
    history = checkpoints.history
    batches.__exit__()  # its workers, its cache and its stall timer are needed no more
    try:
        with best_weights(checkpoints):
            scores = score(checkpoints.cfg, batches, validate)
    except UserError as error:
        log.info(f"The test split was not scored, but the run is whole. {error}")
    else:
        log.info(f"Test, with best.pt from step {history.best_step}: {scores}")
        history.test, history.skipped = scores.means, sorted({*history.skipped, *scores.skipped})
    history.test_due = None
    checkpoints.save()


def add_test_split(cfg: DictConfig, sources: dict[str, Source]) -> None:
    """For mode=check and pack.py, which read every split and learn from none."""
    if "test" in getattr(sources, "parts", {}):
        try:
            sources["test"] = open_test(cfg, sources)
        except UserError as error:
            log.info(f"The test split is left out. {error}")


def open_test(cfg: DictConfig, sources: dict[str, Source]) -> Source:
    """The test split of the data that gave `sources`, as mode=eval opens it."""
    if "test" in sources:  # a source of the user's own may simply return one
        return sources["test"]
    parts, train = getattr(sources, "parts", {}), sources["train"]
    keys = {"val_split": parts["test"], **getattr(train, "inferred", {})}
    if "val" in parts:
        keys["val_labels"] = None  # they are another folder's
    changes = {f"data.{key}": value for key, value in keys.items() if key in cfg.data}
    with silenced(), world.alone():  # a rank that fails here leaves no other waiting
        found: Any = make_sources(
            updated(cfg, changes | {"mode": "eval"}), StartingPoint(classes=train.classes)
        )
    if getattr(found, "wanted", {}).get("val") != parts["test"]:
        raise UserError(f"{cfg.data._target_} takes no val_split, by which to ask for it.")
    return found["val"]


def score(cfg: DictConfig, batches: Batches, validate: Validate) -> Scores:
    """A fault on one rank is raised on all, and only where none is left waiting for another."""
    augment, faults = batches.stream.augment, list[str]()
    dataset = copy.copy(augment.dataset)  # with the training data's shapes and normalisation
    with noted(faults):
        dataset.sources = {"val": open_test(cfg, dataset.sources)}
    raise_any(faults)
    inventory.compare_ranks(dataset, cfg.data.root)

    if has_cache(cfg.loader):  # a single pass gains nothing from one
        auto = DictConfig({"name": "auto", "workers": cfg.loader.workers})
        with silenced():
            loader = chosen_loader(updated(cfg, {"mode": "eval"}), auto, dataset, augment.device)
        cfg = updated(cfg, {"loader": plain(loader)})
    plan = replace(batches.plan, val_size=len(dataset.sources["val"]), last_step=0)

    def until_a_fault(test: Batches) -> Iterator[Batch]:
        with noted(faults):
            yield from test.val()

    try:
        with Batches(cfg, plan, replace(augment, dataset=dataset)) as test:
            scores = validate(until_a_fault(test))
    except UserError as error:  # all ranks raise it, as when none could read a file
        faults.append(str(error))
    raise_any(faults)
    return scores


@contextmanager
def noted(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        faults.append(message_of(error))


def raise_any(faults: list[str]) -> None:
    for own in filter(None, world.gather(faults)):
        raise UserError(own[0])


@contextmanager
def best_weights(checkpoints: Checkpoints) -> Iterator[None]:
    """Inside the block, the model, its average and the task are as best.pt has them."""
    names = [name for name in ("model", "ema", "task") if checkpoints.state.get(name) is not None]
    entries = {name: checkpoints.entry(name) for name in names}

    best, faults = {}, list[str]()
    if world.rank() == 0:
        with noted(faults):
            saved = storage.load(checkpoints.folder / "best.pt")
            best = {name: saved[name] for name in names if name in saved}
    raise_any(faults)
    best = world.from_rank_zero(lambda: best)
    last = {name: to_cpu(state_of(name, entry)) for name, entry in entries.items()}
    try:
        for name, state in best.items():
            put_back(entries[name], state)
        yield
    finally:
        for name, state in last.items():
            put_back(entries[name], state)
