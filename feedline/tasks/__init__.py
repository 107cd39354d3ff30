"""What a task is. The methods of learning are in this folder, one to a file."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feedline.checkpoints.state import SavesAttributes, module_of
from feedline.data.batch import Batch
from feedline.errors import UserError

Scalars = dict[str, Tensor]
BUILT_IN_FORWARDS: set[Callable[..., Tensor]] = set()  # a task's file adds its own


class Task(SavesAttributes):
    """A method of learning: all that Feedline may ask of one, with the defaults.

    A task of your own need not inherit from this. It needs `outputs`, `scores`, `predictions`,
    `merit`, and either `loss` or `step`. Its parameters are trained, and its state is saved.
    """

    outputs: int  # the size of the model's head
    # Given these, `monitor` and the model's outputs are checked before the first step.
    score_names: Sequence[str] | None = None
    output_ndim: int | None = None  # 2 for [N, outputs], or 4 for [N, outputs, H, W]
    has_merit = True  # false if `merit` cannot tell two checkpoints apart

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Call the model, in training, validation and scoring alike."""
        if isinstance(batch.images, list):
            raise UserError(
                "With several views, the task needs a `step` or a `forward`: see simclr.py."
            )
        return model(batch.images)

    def step(self, model: nn.Module, batch: Batch) -> Scalars:
        """Make a step's forward passes, and return scalars: "loss", and any others to log."""
        return {"loss": self.loss(forward(self, model, batch), batch.targets)}

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss over the batch."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `loss` or `step`.")

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return figures per sample, [N] each, whose means validation reports. One must be "loss".

        A name that begins with _ is not averaged. Its values are kept for `totals`.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method `scores`.")

    def totals(self, kept: dict[str, np.ndarray]) -> dict[str, float]:
        """Return scores of the whole split, from the values that `scores` kept."""
        return {}

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return columns for predictions.csv, [N] or [N, K] each. One must be "predicted"."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `predictions`.")

    def merit(self, scores: dict[str, float]) -> float:
        """Return the number that picks best.pt: the higher, the better."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `merit`.")

    def balance(self, labels: np.ndarray, device: torch.device) -> None:
        """Weight the loss for balance=loss, given all the training targets."""
        raise UserError(f"balance=loss does not apply to the task {type(self).__name__}.")

    def output_scale(self) -> Tensor | None:
        """Return [2, outputs], a shift and a scale, if an export must give the outputs units."""
        return None

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Move the task's parameters and modules, as nn.Module.to does."""
        nn.Module.to(module_of(self), *args, **kwargs)
        return self


def as_task(own: Any) -> Task:
    """Give an object the defaults of `Task`, by making it an instance of a subclass of both."""
    if not isinstance(own, Task):
        kind = type(own)
        completed = type(kind.__name__, (kind, Task), {"__module__": kind.__module__})
        object.__setattr__(own, "__class__", completed)
    return own


def has_forward(task: Task) -> bool:
    """Return whether the task has a `forward` of its own. That of nn.Module only raises."""
    return type(task).forward not in (Task.forward, nn.Module.forward)


def takes_blanks(task: Task) -> bool:
    """Return whether the task's `forward` is one of Feedline's, and so may get made-up images."""
    return not has_forward(task) or type(task).forward in BUILT_IN_FORWARDS


def forward(task: Task, model: nn.Module, batch: Batch) -> Tensor:
    """Call the model through the task's `forward`, or through the default one."""
    return task.forward(model, batch) if has_forward(task) else Task.forward(task, model, batch)
