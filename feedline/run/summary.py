"""A run's totals, and summary.json, which is made from them."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from omegaconf import DictConfig

from feedline import world
from feedline.files import write_atomically
from feedline.logs import log
from feedline.speed import shortfall


@dataclass
class Totals:
    """What a run has seen so far. Checkpoints carry it."""

    val: dict[str, float] = field(default_factory=dict)  # the latest validation,
    val_step: int | None = None  # and the step that it followed
    best: float | None = None
    skipped: list[str] = field(default_factory=list)
    images: int = 0  # trained on in
    seconds: float = 0.0  # this much time, of which the worst rank
    waited: float = 0.0  # waited this much for data
    spent: dict[str, float] = field(default_factory=dict)  # seconds by cause: see shortfall.py

    def add(self, images: int, seconds: float, wait: float, spent: dict[str, float]) -> None:
        self.images += images
        self.seconds += seconds
        self.waited += wait * seconds
        self.spent = shortfall.total([self.spent, spent])


def write_summary(cfg: DictConfig, classes: list[str], step: int, totals: Totals) -> None:
    summary = {
        "steps": step,
        "loader": cfg.loader.name,
        "world_size": world.size(),
        "classes": classes,
        "images_per_s": totals.images / totals.seconds if totals.seconds else None,
        "data_wait": totals.waited / totals.seconds if totals.seconds else None,
        **(shortfall.shares(totals.spent) if totals.spent else {}),
        "skipped": totals.skipped,
        "val": totals.val,
    }
    if world.rank() == 0:
        write_atomically(Path(cfg.run_dir, "summary.json"), json.dumps(summary, indent=2).encode())
    if totals.skipped:
        log.info(f"{len(totals.skipped)} unreadable file(s) were skipped: see summary.json.")
    log.info(f"Results are in {cfg.run_dir}")
