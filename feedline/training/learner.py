"""The things that a training step works on. setup.py builds them."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from omegaconf import DictConfig
from torch import Tensor, nn

from feedline import world
from feedline.augment.stages import Augment
from feedline.data.batch import Batch
from feedline.data.plan import random_bits
from feedline.training.ema import ModelEma
from feedline.training.network import set_training
from feedline.training.optimizer import changed_settings, restore_optimizer, set_learning_rate
from feedline.training.schedule import Schedule
from feedline.training.tasks import Task


@dataclass
class Learner:
    cfg: DictConfig
    device: torch.device
    shape: tuple[int, ...]  # of an image, as the loader gives it
    augment: Augment
    module: nn.Module  # the bare network: what is saved
    model: Any  # the same network, once train.py has wrapped it in DDP: what is trained
    ema: ModelEma | None
    task: Task
    optimizer: torch.optim.Optimizer
    schedule: Schedule
    scaler: torch.amp.GradScaler
    precision: str
    autocast: Callable[[], torch.autocast]
    layout: torch.memory_format
    graphed: bool = False  # whether the step has been recorded as a CUDA graph

    @property
    def scored(self) -> nn.Module:
        """What is validated: the moving average, if there is one."""
        return self.ema.module if self.ema else self.module

    def begin_step(self, step: int) -> None:
        """Set the learning rate, and seed dropout and its like. All follow from the step."""
        if self.graphed and torch.cuda.is_current_stream_capturing():
            return  # it is called before each replay instead
        set_learning_rate(self.optimizer, self.schedule(step))
        if self.ema:
            self.ema.begin_step(step)
        seed = random_bits(np.array([step]), "model", self.cfg.seed, world.rank()).item()
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """For `predict`. Every rank gets rank 0's batch norm statistics, which are those saved."""
        for buffer in self.scored.buffers() if dist.is_initialized() else ():
            dist.broadcast(buffer, src=0)
        self.scored.eval()
        with torch.no_grad():
            yield
        set_training(self.module, self.cfg.freeze_backbone)

    def predict(self, images: Tensor) -> Tensor:
        """float32 outputs. DDP takes no part, so ranks may have unequal shares."""
        chunks = images.contiguous(memory_format=self.layout).chunk(self.cfg.accumulate)
        with self.autocast():
            return torch.cat([self.scored(chunk) for chunk in chunks]).float()

    def state_dict(self) -> dict[str, Any]:
        """A copy, on the CPU, of everything that training changes."""
        return {
            "model": to_cpu(self.module.state_dict()),
            "ema": to_cpu(self.scored.state_dict()) if self.ema else None,
            "optimizer": to_cpu(self.optimizer.state_dict()["state"]),
            "param_groups": to_cpu(changed_settings(self.optimizer)),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """In place, since a CUDA graph holds the tensors' addresses."""
        self.module.load_state_dict(state["model"])
        if self.ema:
            self.scored.load_state_dict(state["ema"] or state["model"])
        restore_optimizer(self.optimizer, state["optimizer"], state.get("param_groups", []))
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


Step = Callable[[Learner, Batch, int], Tensor]  # train_step, in train.py


def to_cpu(state: Any) -> Any:
    """A copy that shares nothing with `state`."""
    if isinstance(state, Tensor):
        return state.detach().to("cpu", copy=True)
    if isinstance(state, dict):
        state = copy.copy(state)  # keeps the version numbers that a module's state dict carries
        state.update({name: to_cpu(value) for name, value in state.items()})
        return state
    if type(state) in (list, tuple):
        return type(state)(map(to_cpu, state))
    return state.item() if isinstance(state, np.generic) else copy.deepcopy(state)
