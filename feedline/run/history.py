"""What a run's validations have shown so far. It decides best.pt, patience and the test score."""

from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

from omegaconf import DictConfig

from feedline import world
from feedline.censor import censored
from feedline.data.loader import Loader
from feedline.training.scores import Scores


@dataclass(init=False)
class History:
    """The fields are saved in checkpoints. They are the same on every rank."""

    val: dict[str, float]  # the latest validation's scores
    val_step: int | None
    best: float | None  # the highest merit
    best_val: dict[str, float]  # the scores that had that merit
    best_step: int
    improved_step: int | None  # when the merit last rose; best.pt also follows a tie
    test: dict[str, float] | None  # best.pt's scores on the test split; None while those are due
    skipped: list[str]  # the files that could not be read

    def __init__(self, cfg: DictConfig, train_loader: Loader) -> None:
        self.val, self.val_step, self.test, self.skipped = {}, None, None, []
        self.best, self.best_val, self.best_step, self.improved_step = None, {}, 0, None
        self.rows: dict[str, Any] = {}  # of the latest validation, for the report
        self.patience = cfg.patience and cfg.patience * len(train_loader)  # in steps
        self.all_steps = cfg.epochs * len(train_loader)
        self.has_test = all(world.gather(has_test_split(train_loader.feed.dataset.sources)))

    def add_validation(self, step: int, scores: Scores) -> bool:
        """Note a validation, and return whether it is the best so far."""
        self.val, self.val_step, self.rows, self.test = scores.means, step, scores.rows, None
        merit = scores.merit
        if self.best is None or merit > self.best or self.improved_step is None:
            self.improved_step = step
        if is_best := self.best is None or merit >= self.best:
            self.best, self.best_val, self.best_step = merit, scores.means, step
        return is_best

    def add_skipped(self, names: set[str]) -> None:
        """Note the files that each rank could not read."""
        self.skipped = sorted(set(map(censored, chain(self.skipped, *world.gather(names)))))

    def out_of_patience(self, step: int) -> bool:
        """Return whether this step's validation is `patience` epochs past the last improvement."""
        if not self.patience or self.improved_step is None or self.val_step != step:
            return False
        return step - self.improved_step >= self.patience

    def test_is_due(self, step: int) -> bool:
        """Return whether training is complete, and there is a test split still to score."""
        is_complete = step >= self.all_steps or self.out_of_patience(step)
        return is_complete and self.has_test and self.test is None

    def is_finished(self, step: int, last_step: int) -> bool:
        """Return whether nothing is left to train, validate or test."""
        has_ended = (self.val_step == step and step >= last_step) or self.out_of_patience(step)
        return has_ended and not self.test_is_due(step)

    def about_best(self, monitor: str | None) -> dict[str, Any]:
        """Describe best.pt by its monitored score. A merit is usually a score, or its negative."""
        same = (name for name, value in self.best_val.items() if self.best in (value, -value))
        name = monitor or next(same, "merit")
        score = self.best_val.get(name, self.best)
        return {"monitor": name, "score": score, "merit": self.best, "step": self.best_step}

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def has_test_split(sources: Any) -> bool:
    return "test" in sources or "test" in sources.parts
