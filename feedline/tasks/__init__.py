"""What a task is. The methods of learning are in this folder, one to a file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from feedline.checkpoints.state import SavesAttributes, module_of
from feedline.data.batch import Batch
from feedline.errors import UserError

Scalars = dict[str, Tensor]
BUILT_IN_FORWARDS: set[Callable[..., Tensor]] = set()  # a task's file adds its own


class Task(SavesAttributes):
    """A method of learning: all that Feedline may ask of one, with the defaults.

    A task of your own need not inherit from this. It needs `outputs`, either `loss` or `step`,
    and either `scores` or `evaluate`. Its parameters are trained, and its state is saved.
    """

    outputs: int  # the size of the model's head
    # Given these, `monitor` and the model's outputs are checked before the first step.
    score_names: Sequence[str] | None = None  # a subclass may add scores, so only its own count
    output_ndim: int | None = None  # 2 for [N, outputs], or 4 for [N, outputs, H, W]
    per_pixel = False  # true for a Segmentation, whose final scores are at each image's own size
    has_merit = True  # false if `merit` cannot tell two checkpoints apart

    def setup(self, network: nn.Module) -> None:
        """Make what needs the network, such as a teacher. No state has been restored yet."""

    def after_step(self, network: nn.Module, step: int) -> None:
        """Follow the optimiser's step, as a moving teacher does. It runs without gradients."""

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Call the model, in training, validation and scoring alike."""
        if isinstance(batch.images, list):
            raise UserError(
                "With several views, the task needs a `step` or a `forward`: see simclr.py."
            )
        return model(batch.images)

    def step(self, model: nn.Module, batch: Batch) -> Scalars:
        """Make a step's forward passes, and return "loss", and other scalars or pictures to log."""
        return {"loss": self.loss(forward(self, model, batch), batch.targets)}

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss over the batch."""
        raise UserError(f"{type(self).__name__} needs a method `loss` or `step`.")

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return figures per sample, [N] each, whose means validation reports.

        A name that begins with _ is not averaged. Its values are kept for `totals`.
        """
        raise UserError(f"{type(self).__name__} needs a method `scores` or `evaluate`.")

    def evaluate(self, model: nn.Module, batch: Batch) -> dict[str, Any]:
        """Return what `scores` does, in place of `forward` and `scores`, from the whole batch."""
        return self.scores(forward(self, model, batch).float(), batch.targets)

    def totals(self, kept: dict[str, Any]) -> dict[str, float]:
        """Return scores of the whole split, from the arrays or lists that were kept."""
        return {}

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return columns for predictions.csv, [N] or [N, K] each, such as "predicted"."""
        raise UserError(f"To predict, {type(self).__name__} needs a method `predictions`.")

    def merit(self, scores: dict[str, float]) -> float:
        """Return the number that picks best.pt if no `monitor` does: the higher, the better."""
        if "loss" not in scores:
            raise UserError(
                'No score is named "loss", so say which picks best.pt: add monitor=NAME, and '
                "monitor_mode=max or monitor_mode=min."
            )
        return -scores["loss"]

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


def defines(task: Task, method: str) -> bool:
    """Return whether the task has this method of its own. nn.Module's `forward` only raises."""
    return getattr(type(task), method) not in (getattr(Task, method), nn.Module.forward)


def takes_blanks(task: Task) -> bool:
    """Return whether only Feedline's code calls the model to score, so that blanks can try it."""
    is_built_in = not defines(task, "forward") or type(task).forward in BUILT_IN_FORWARDS
    return is_built_in and not defines(task, "evaluate")


def forward(task: Task, model: nn.Module, batch: Batch) -> Tensor:
    """Call the model through the task's `forward`, or through the default one."""
    if defines(task, "forward"):
        return task.forward(model, batch)
    return Task.forward(task, model, batch)


def head_of(model: nn.Module) -> nn.Module:
    """Return the model's classifier, or refuse if it does not say which part that is."""
    network = model.module if isinstance(model, DistributedDataParallel) else model
    if not callable(find := getattr(network, "get_classifier", None)):
        if isinstance(head := getattr(network, "classifier", None), nn.Module):  # torchvision's
            return head
        raise UserError(
            f"To find its head, {type(network).__name__} needs a method get_classifier() that "
            "returns it. models/small.py has one."
        )
    return nn.ModuleList(head) if isinstance(head := find(), tuple) else head


@contextmanager
def head_inputs(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that gets the features, which the head takes, from each call in the block."""
    head, features = head_of(model), list[Tensor]()
    first = head[0] if isinstance(head, nn.ModuleList) else head
    with first.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
        yield features
