"""Hands a finished job to the report, which the results never depend on."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import numpy as np
from omegaconf import DictConfig
from torch import Tensor

from feedline import world
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.errors import message_of
from feedline.logs import log

SHOWN = 24  # images of a batch


@dataclass
class Outcome:
    cfg: DictConfig
    dataset: Dataset
    rows: dict[str, np.ndarray]  # what the task kept for each validation sample
    images: Tensor | None  # a batch, as the model saw it
    advice: list[str]


def shown(batch: Batch) -> Tensor | None:
    """Some of its images, or of its first view's, on the host. It may have none."""
    images = batch.images[0] if isinstance(batch.images, list) else batch.images
    return images[:SHOWN].cpu() if images is not None and images.ndim == 4 else None


def write_report(outcome: Outcome) -> None:
    """A fork may have deleted feedline/report/."""
    if outcome.cfg.report and world.rank() == 0 and find_spec("feedline.report"):
        try:
            log.info(f"Open {import_module('feedline.report.page').write(outcome)} in a browser.")
        except Exception as error:
            log.warning(f"There is no report, but the results are whole. {message_of(error)}")
