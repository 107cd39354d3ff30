"""The learning rate as a function of the step, so that there is no scheduler state to save."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    peak: float
    steps_per_epoch: int
    epochs: int
    warmup_epochs: float
    decay: str
    step_epochs: float
    step_factor: float

    def __call__(self, step: int) -> float:
        """The rate for a step. The first is step 1."""
        warmup = round(self.warmup_epochs * self.steps_per_epoch)
        if step <= warmup:
            return self.peak * step / warmup
        if self.decay == "step":
            drops = (step - 1) // (self.step_epochs * self.steps_per_epoch)
            return self.peak * self.step_factor**drops
        done = (step - 1 - warmup) / max(self.epochs * self.steps_per_epoch - warmup, 1)
        return self.peak * (1 + math.cos(math.pi * done)) / 2
