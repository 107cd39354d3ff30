"""What a run has seen so far, which checkpoints carry, and summary.json, which is made from it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from omegaconf import DictConfig

from feedline import speed, world
from feedline.config.nodes import plain
from feedline.errors import Diverged
from feedline.files import write_atomically
from feedline.logs import log
from feedline.speed import Reading


@dataclass
class History:
    UNSAVED: ClassVar = "last_step", "patience", "step"  # a checkpoint has these in other places

    last_step: int = 0
    patience: int | None = None  # in steps
    step: int = 0  # the steps that have been taken and logged
    val: dict[str, float] = field(default_factory=dict)  # the latest validation's scores
    val_step: int | None = None
    best: float | None = None  # the highest merit
    best_val: dict[str, float] = field(default_factory=dict)  # the scores that had that merit
    best_step: int = 0
    improved_step: int | None = None  # when the merit last rose; best.pt also follows a tie
    test: dict[str, float] = field(default_factory=dict)  # best.pt's scores on the test split
    test_due: int | None = None  # the step at which that is to be scored, until it has been
    skipped: list[str] = field(default_factory=list)  # the files that could not be read
    images: int = 0  # in the steps that were timed
    seconds: float = 0.0
    waited: float = 0.0  # the seconds that the worst rank waited for data
    spent: dict[str, float] = field(default_factory=dict)  # seconds by cause: see shortfall.py

    @property
    def validated(self) -> bool:
        return self.val_step == self.step

    @property
    def out_of_patience(self) -> bool:
        if not self.patience or self.improved_step is None or not self.validated:
            return False
        return self.step - self.improved_step >= self.patience

    @property
    def owes_test(self) -> bool:
        return self.test_due is not None and (self.step >= self.test_due or self.out_of_patience)

    @property
    def finished(self) -> bool:
        ended = (self.validated and self.step >= self.last_step) or self.out_of_patience
        return ended and not self.owes_test

    def add(self, reading: Reading) -> None:
        self.images += reading.images
        self.seconds += reading.seconds
        self.waited += reading.wait_share * reading.seconds
        self.spent = speed.total([self.spent, reading.spent])

    def note_validation(self, val: dict[str, float], merit: float) -> bool:
        """Whether it is the best so far."""
        self.val, self.val_step = val, self.step
        if self.best is None or merit > self.best or self.improved_step is None:
            self.improved_step = self.step
        if is_best := self.best is None or merit >= self.best:
            self.best, self.best_val, self.best_step = merit, val, self.step
        return is_best

    def about_best(self, monitor: str | None) -> dict[str, Any]:
        """The monitored score and its name. A task's merit is usually a score, or its negative."""
        same = (name for name, value in self.best_val.items() if self.best in (value, -value))
        name = monitor or next(same, "merit")
        score = self.best_val.get(name, self.best)
        return {"monitor": name, "score": score, "merit": self.best, "step": self.best_step}


def write_summary(cfg: DictConfig, classes: list[str], history: History) -> None:
    summary = {
        "steps": history.step,
        "loader": cfg.loader.name,
        "world_size": world.size(),
        "classes": classes,
        "images_per_s": history.images / history.seconds if history.seconds else None,
        "data_wait": history.waited / history.seconds if history.seconds else None,
        **(speed.shares(history.spent) if history.spent else {}),
        "skipped": history.skipped,
        "val": history.val,
        **({"best": history.about_best(cfg.monitor)} if history.best_val else {}),
        **({"test": history.test} if history.test else {}),
        **({"split": plain(cfg.data).get("val_split")} if cfg.mode == "eval" else {}),
    }
    if world.rank() == 0:
        write_atomically(Path(cfg.run_dir, "summary.json"), json.dumps(summary, indent=2).encode())
    if history.skipped:
        log.info(f"{len(history.skipped)} unreadable file(s) were skipped: see summary.json.")
    log.info(f"Results are in {cfg.run_dir}")


def diverged(what: str, step: int, folder: Path) -> Diverged:
    return Diverged(
        f"{what} by step {step}, so the run stopped. Any checkpoint in {folder} is from before "
        "that. Try a lower optim.lr, a longer warm-up, or clip_grad=1."
    )
