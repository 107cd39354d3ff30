"""A run's totals, and summary.json, which is made from them."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from omegaconf import DictConfig

from feedline import world
from feedline.notes import log
from feedline.runtime import shortfall
from feedline.runtime.folder import write_atomically


@dataclass
class Record:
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


def write_summary(cfg: DictConfig, classes: list[str], step: int, record: Record) -> None:
    summary = {
        "steps": step,
        "loader": cfg.loader.name,
        "world_size": world.size(),
        "classes": classes,
        "images_per_s": record.images / record.seconds if record.seconds else None,
        "data_wait": record.waited / record.seconds if record.seconds else None,
        **(shortfall.shares(record.spent) if record.spent else {}),
        "skipped": record.skipped,
        "val": record.val,
    }
    if world.rank() == 0:
        write_atomically(Path(cfg.run_dir, "summary.json"), json.dumps(summary, indent=2).encode())
    if record.skipped:
        log.info(f"{len(record.skipped)} unreadable file(s) were skipped: see summary.json.")
    log.info(f"Results are in {cfg.run_dir}")
