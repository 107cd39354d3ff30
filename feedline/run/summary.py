"""A job's closing results: summary.json, and the report, which nothing else depends on."""

import json
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig
from torch import Tensor

from feedline import world
from feedline.censor import censored
from feedline.data.dataset import Dataset
from feedline.data.loader import Loader
from feedline.errors import message_of
from feedline.files import write_atomically
from feedline.logger import BY_CLASS, GRID, for_grid
from feedline.logs import log
from feedline.run.tables import write_csv


@dataclass
class Outcome:
    """What the report is made from, beside the files in the run folder."""

    cfg: DictConfig
    dataset: Dataset
    rows: dict[str, np.ndarray]  # what the task kept for each validation sample
    images: Tensor | None  # a batch, as the model saw it
    advice: list[str]


def write_summary(cfg: DictConfig, classes: list[str], **results: Any) -> None:
    """Write summary.json, with these results beside the facts that every job has."""
    summary = {"steps": 0, "loader": cfg.loader.name, "world_size": world.size()}
    summary |= {"classes": classes, "images_per_s": None, "data_wait": None} | results
    if world.rank() == 0:
        write_atomically(
            Path(cfg.run_dir, "summary.json"), json.dumps(censored(summary), indent=2).encode()
        )
        if table := scores_by_class(summary):
            write_csv(Path(cfg.run_dir, "per_class.csv"), table)
            width = max(len(name) for name, *_ in table)
            for name, *cells in table:
                log.info(f"{name:{width}}" + "".join(f"{cell:>11}" for cell in cells))
    if skipped := results["skipped"]:
        log.info(f"{len(skipped)} unreadable file(s) were skipped: see summary.json.")
    log.info(f"Results are in {cfg.run_dir}")


def scores_by_class(summary: dict[str, Any]) -> list[list[Any]]:
    """Tabulate scores such as iou/road, under a header. With none, there are no rows."""
    columns = {
        f"{prefix}{kind[:-1]}": [summary[split].get(kind + name) for name in summary["classes"]]
        for split, prefix in (("val", ""), ("test", "test_"))
        for kind in BY_CLASS
        if any(name.startswith(kind) for name in summary.get(split, ()))
    }
    rows = [
        [name, *("" if value is None else f"{value:.2f}" for value in values)]
        for name, *values in zip(summary["classes"], *columns.values())
    ]
    return [["class", *columns], *rows] if columns else []


def write_report(
    cfg: DictConfig, loader: Loader, rows: dict[str, np.ndarray], advice: list[str]
) -> None:
    """Write report.html, unless it is switched off, or a fork has deleted feedline/report/."""
    if cfg.report and world.rank() == 0 and find_spec("feedline.report"):
        try:
            outcome = Outcome(cfg, loader.feed.dataset, rows, first_images(loader), advice)
            log.info(f"Open {import_module('feedline.report.page').write(outcome)} in a browser.")
        except Exception as error:
            log.warning(f"There is no report, but the results are whole. {message_of(error)}")


def first_images(loader: Loader) -> Tensor | None:
    """Make a few images of the loader's first batch again, as the model saw them."""
    feed = loader.feed
    jobs = feed.plan.train_jobs(0, 1) if loader.split == "train" else iter(feed.plan.val_jobs())
    job = next(jobs).parts(GRID)[0]
    return for_grid(feed.make_augment()(feed.dataset.make_on_cpu(job).to(feed.device), job).images)
