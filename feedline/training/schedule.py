"""The learning rate: the built-in `schedule`, or any of PyTorch's schedulers as `scheduler`."""

import math
from typing import Any

from omegaconf import DictConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


def make_scheduler(cfg: DictConfig, optimizer: Optimizer, steps_per_epoch: int) -> LRScheduler:
    if cfg.scheduler is None:
        return WarmupThenDecay(optimizer, cfg.schedule, cfg.epochs, steps_per_epoch)
    from feedline.training.torch_schedulers import configured

    return configured(cfg, optimizer, cfg.epochs * steps_per_epoch)


class WarmupThenDecay(LRScheduler):
    """The rate is a function of the step, so a resumed run follows changed keys at once."""

    def __init__(
        self, optimizer: Optimizer, keys: DictConfig, epochs: int, steps_per_epoch: int
    ) -> None:
        self.steps = epochs * steps_per_epoch
        self.warmup = round(keys.warmup_epochs * steps_per_epoch)
        self.decay, self.step_factor = keys.decay, keys.step_factor
        self.steps_per_drop = keys.step_epochs * steps_per_epoch
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        """A step's share of the peak rate. The first is step 1."""
        if step <= self.warmup:
            return step / self.warmup
        if self.decay == "step":
            return self.step_factor ** ((step - 1) // self.steps_per_drop)
        done = (step - 1 - self.warmup) / max(self.steps - self.warmup, 1)
        return 1 - done if self.decay == "linear" else (1 + math.cos(math.pi * done)) / 2

    def get_lr(self) -> list[Any]:
        return [peak * self.factor(self.last_epoch + 1) for peak in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}  # PyTorch's name for the steps taken

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr()):
            group["lr"] = rate
