"""A run's totals, and summary.json, which is made from them."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
    best: float | None = None  # the highest merit,
    best_val: dict[str, float] = field(default_factory=dict)  # the scores that had it,
    best_step: int = 0  # and their step
    improved_step: int | None = None  # when the merit last rose; best.pt also follows a tie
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

    def note_validation(self, val: dict[str, float], step: int, merit: float) -> bool:
        """Whether it is the best so far."""
        self.val, self.val_step = val, step
        if self.best is None or merit > self.best or self.improved_step is None:
            self.improved_step = step
        if is_best := self.best is None or merit >= self.best:
            self.best, self.best_val, self.best_step = merit, val, step
        return is_best

    def about_best(self, monitor: str | None) -> dict[str, Any]:
        """The monitored score and its name. A task's merit is usually a score, or its negative."""
        same = (name for name, value in self.best_val.items() if self.best in (value, -value))
        name = monitor or next(same, "merit")
        score = self.best_val.get(name, self.best)
        return {"monitor": name, "score": score, "merit": self.best, "step": self.best_step}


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
        **({"best": totals.about_best(cfg.monitor)} if totals.best_val else {}),
    }
    if world.rank() == 0:
        write_atomically(Path(cfg.run_dir, "summary.json"), json.dumps(summary, indent=2).encode())
    if totals.skipped:
        log.info(f"{len(totals.skipped)} unreadable file(s) were skipped: see summary.json.")
    log.info(f"Results are in {cfg.run_dir}")
