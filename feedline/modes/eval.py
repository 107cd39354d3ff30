"""mode=eval: mode=predict on labelled samples, with scores.

It scores the validation split, or else the test split, or else all of the data. If that is what
the model was trained on, only the samples that its run held out are scored. See docs/splits.md.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig

from feedline.censor import censored
from feedline.checkpoints.migrations import held_out_in_format_1
from feedline.checkpoints.storage import Checkpoint
from feedline.config.nodes import updated
from feedline.config.start import StartingPoint
from feedline.data.fingerprint import relative_name
from feedline.data.info import checksums
from feedline.data.sources.index import Files, few
from feedline.data.sources.splits import WHOLE, NoLabels, Splits, role_of
from feedline.errors import UserError
from feedline.logs import log
from feedline.modes import predict
from feedline.training.inputs import make_sources

SPLIT_KEYS = "train_split", "val_split", "test_split", "split_column"


def run(
    cfg: DictConfig, start: StartingPoint, device: torch.device, validate: Callable[..., Any]
) -> None:
    """Choose the samples to score, and run mode=predict on them. All ranks must call it."""
    typed = set(cfg.given.typed) & {"data.val_split", "data.val_labels"}
    if typed == {"data.val_split"} and cfg.data.get("val_labels"):
        cfg = updated(cfg, {"data.val_labels": None})  # the run's labels may be another folder's
    sources, saved = open_data(cfg, start), start.trained
    if saved and not saved["classes"]:
        check_order(saved["config"]["data"].get("label_column"), cfg.data.get("label_column"))
    role = sources.scored  # None if the data names no parts
    if names := sources.parts.get(role or ""):
        log.info(f"Scoring the split {few(names)}. data.val_split=NAME scores another.")
    if "val_split" in cfg.data:  # for summary.json and the report
        cfg = updated(cfg, {"data.val_split": names[0] if names and not names[1:] else names})
    files: Any = sources["val"]
    is_chosen = bool(typed or role in ("val", "test") or role_of(Path(cfg.data.root).name))
    is_chosen |= "val_split" not in cfg.data  # Such a source returns its own validation split.
    if saved and files.folder:
        if saved["data"]:
            sources["val"] = without_training_files(files, saved, is_chosen)
        elif files.folder == cfg.data.root:
            sources["val"] = held_out_in_format_1(files, saved)
    predict.run(cfg, start, device, validate, sources)


def open_data(cfg: DictConfig, start: StartingPoint) -> Splits:
    """Open the data by the run's names for its splits if it has those, as a moved copy does."""
    saved = start.trained
    then = saved["config"]["data"] if saved else {}
    keys = {f"data.{k}": then[k] for k in SPLIT_KEYS if k in cfg.data and then.get(k) is not None}
    keys = {key: value for key, value in keys.items() if key not in cfg.given.typed}
    if saved and keys:
        with suppress(UserError):
            sources = open_labelled(updated(cfg, keys), start)
            is_stated = sources.scored in ("val", "test")
            if is_stated or not saved["data"] or Finder(sources["val"]).is_the_runs(saved["data"]):
                return sources
    return open_labelled(updated(cfg, dict.fromkeys(keys)), start)


def open_labelled(cfg: DictConfig, start: StartingPoint) -> Splits:
    """Open the data, and pass over a test split that has no labels, unless it was asked for."""
    try:
        return make_sources(cfg, start)
    except NoLabels as error:
        if cfg.data.get("test_split", False) is not None:
            raise
        try:
            sources = make_sources(updated(cfg, {"data.test_split": False}), start)
        except UserError:
            raise error from None
        log.info(f"The test split cannot be scored. {error}")
        return sources


def check_order(trained_on: Any, given: Any) -> None:
    """Refuse a regression's columns in another order: outputs meet them by position alone."""
    if trained_on is None or given is None:
        return
    then, now = (
        [str(name).strip().casefold() for name in np.ravel(each)] for each in (trained_on, given)
    )
    both = f"model was trained on {trained_on}, and data.label_column is {given}"
    if any(name in then and name != old for old, name in zip(then, now)):
        raise UserError(f"The {both}. List the columns in the order that it was trained on.")
    if then != now:
        log.info(f"Warning: the {both}.")


class Finder:
    """Finds a run's samples by their content and the ends of their paths: they may have moved."""

    def __init__(self, files: Any) -> None:
        self.files, self.by_name = files, defaultdict(list)
        for index in range(len(files)):
            name = censored(relative_name(files, index, files.folder))  # as they are saved
            self.by_name[name.rpartition("/")[2]].append((f"/{name}", index))

    def places(self, name: str) -> list[int]:
        """Return the indices of the samples that may be the one of this name."""
        name = censored(name)  # an earlier release saved it whole
        alike = self.by_name.get(name.rpartition("/")[2], [])
        exact = [index for own, index in alike if own == f"/{name}"]
        return exact or [
            k for own, k in alike if own.endswith(f"/{name}") or f"/{name}".endswith(own)
        ]

    def count(self, probes: list[tuple[str, dict[str, int]]]) -> int:
        """Count the probes whose images are found among the samples."""
        found = 0
        for name, fields in probes:
            with suppress(OSError, ValueError):
                here = (checksums(self.files, k)[0] for k in self.places(name))
                found += any(each["image"] == fields.get("image") for each in here)
        return found

    def is_the_runs(self, data: dict[str, Any]) -> bool:
        """Return whether the run trained on these. A random source is known by its size."""
        train = data["train"]
        if train["is_random"]:
            return len(self.files) == train["size"] + data["val"]["size"]
        return self.count(train["probes"]) > len(train["probes"]) / 2


def without_training_files(files: Files, saved: Checkpoint, is_chosen: bool) -> Files:
    """Leave out or refuse the model's training files. With `is_chosen`, warn of them instead."""
    finder, data = Finder(files), saved["data"]
    held_out, probes = data["held_out"], data["train"]["probes"]
    if finder.count(data["val"]["probes"]) > len(data["val"]["probes"]) / 2:
        log.info("The run's validation samples are here. They chose best.pt, so are no fair test.")
    if held_out and finder.is_the_runs(data):
        names = held_out.split("\0")
        if not (present := [each[0] for each in map(finder.places, names) if len(each) == 1]):
            raise UserError(
                f"{files.folder} has the run's training files, but none that it held out."
            )
        log.info(
            f"The model was trained on this data, so only the {len(present):,} samples of the "
            f"{len(names):,} that its run held out are scored."
        )
        return files.subset(np.isin(np.arange(len(files)), present))
    if found := finder.count(probes):
        seen = f"{found} of the {len(probes)} training files that were tried are in {files.folder}"
        if not is_chosen:
            raise UserError(
                f"{seen}, so its scores would flatter the model. Give data that the model has not "
                f"seen, or add data.val_split={WHOLE} to score all of this."
            )
        log.info(f"Warning: the model has seen this data, so these scores flatter it. {seen}.")
    return files
