"""How the loop builds, calls and checks a task. tasks/ says what one is."""

from collections.abc import Iterator
from io import IOBase
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from feedline import keys
from feedline.checkpoints.state import module_of
from feedline.config.nodes import instantiate
from feedline.config.resolve import BUILT_IN_SCORES
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.loader import Loader
from feedline.errors import UserError
from feedline.keys import Share
from feedline.logger import is_pictures
from feedline.tasks import Scalars, Task, as_task, forward
from feedline.training.inventory import class_pixels, labels_of, not_validated
from feedline.training.optim import weights_of
from feedline.training.scores import check_monitor


def step(task: Task, model: nn.Module, batch: Batch) -> Scalars:
    """Run the task's step, and check that it gives a loss."""
    is_method = callable(task.step)  # a task may keep a counter under that name
    scalars = task.step(model, batch) if is_method else Task.step(task, model, batch)
    if not isinstance(scalars, dict) or "loss" not in scalars:
        raise UserError(f'{type(task).__name__}.step must return a dict that has "loss".')
    return scalars


def predict(task: Task, network: nn.Module, batch: Batch, passes: int = 1) -> Tensor:
    """Return float32 outputs for a batch, made in `passes` parts."""
    parts = [forward(task, network, part) for part in batch.chunks(passes)]
    if not isinstance(parts[0], Tensor):
        raise UserError(
            f"The model returns a {type(parts[0]).__name__}, and `scores` and `predictions` take "
            f"one tensor. Give {type(task).__name__} a forward(model, batch) that returns that."
        )
    return torch.cat(parts).float()


def averaged(passes: list[Scalars]) -> Scalars:
    """Return each scalar's mean over a step's passes, and the first's pictures, all detached."""
    values: dict[str, list[Tensor]] = {}
    for scalars in passes:
        for name, value in scalars.items():
            values.setdefault(name, []).append(torch.as_tensor(value).detach())
    return {
        name: each[0] if is_pictures(each[0]) else torch.stack(each).float().mean()
        for name, each in values.items()
    }


def make_task(cfg: DictConfig, loader: Loader) -> Task:
    """Build the task for the loader's data, on its device, and check the keys that depend on it."""
    dataset, device = loader.feed.dataset, loader.device
    torch.default_generator.manual_seed(cfg.seed ^ 1)  # any weights are the same on every rank
    task = as_task(instantiate(cfg.task, dataset))
    Task.to(task, device)
    task.to(device)  # one of its own may move other tensors too
    if cfg.mode != "train":
        return task

    if cfg.monitor == "auroc" and (absent := not_validated(dataset)):
        raise UserError(f"monitor=auroc needs both classes, and validation has no {absent[0]}.")
    if cfg.patience and not cfg.monitor and not task.has_merit:
        raise UserError("Without labels, patience has no score to follow. Add monitor=loss.")
    if cfg.monitor in BUILT_IN_SCORES and "score_names" in vars(type(task)):
        check_monitor(cfg.monitor, task.score_names or ())  # now, and not at the first validation
    if cfg.balance == "loss":
        labels = np.array(class_pixels(dataset)) if task.per_pixel else labels_of(dataset)
        task.balance(labels, device)
    return task


def set_up(task: Task, network: nn.Module) -> None:
    """Call the task's `setup`, and move what it has made to the network's device."""
    task.setup(network)
    Task.to(task, next(network.parameters()).device)


def after_step(task: Task, network: nn.Module, step: int) -> None:
    """Call the task's `after_step`, without gradients."""
    with torch.no_grad():
        task.after_step(network, step)


def check_task(task: Task, optimizer: Optimizer) -> None:
    """Refuse a task that holds something which the loop would not train, or could not resume."""
    held, trained = vars(task), set(weights_of(optimizer))
    has_loader = any(isinstance(value, Loader) for value in held.values())
    for name, value in held.items():
        for part in tree_leaves(value):
            if isinstance(part, Optimizer):
                raise UserError(
                    f"The task's {name} is an optimiser, but the loop trains all of a task's "
                    "weights with its own. A method that needs two has a loop of its own: see "
                    "examples/gan.py."
                )
            weights = part.parameters() if isinstance(part, nn.Module) else [part]
            if any(is_learning(weight) and weight not in trained for weight in weights):
                raise UserError(
                    f"The task's {name.lstrip('_')} has weights that get gradients, but are not in "
                    "the optimiser. Make them in __init__ or in setup(network), as an "
                    "nn.Parameter, a module or an nn.ModuleList; or freeze them with "
                    "requires_grad_(False)."
                )
        if isinstance(value, Iterator) and not (has_loader or isinstance(value, IOBase)):
            raise UserError(
                f"The task's {name} is an iterator, whose place a checkpoint cannot hold. For more "
                "data, keep a feedline.Loader in the task: see examples/fixmatch.py."
            )
    for name, part in module_of(task).named_children():
        if not part.training and any(optimizer.state.get(each) for each in part.parameters()):
            raise UserError(
                f"The task's {name} is being trained in eval mode, as transformers' models arrive. "
                f"In the constructor, call self.{name}.train(), or its requires_grad_(False)."
            )


def is_learning(value: Any) -> bool:
    """Return whether it is a weight that has a gradient. The optimiser clears those of its own."""
    return isinstance(value, Tensor) and value.is_leaf and value.grad is not None


# The `_target_`s of conf/task/. Each checks that the targets suit its task, and imports only that.


@keys.checked
def from_targets(dataset: Dataset, label_smoothing: Share) -> Task:
    """Choose classification or regression by the targets, for task=auto."""
    if not isinstance(dataset.example_target, Tensor):
        return classification(dataset, label_smoothing)
    labels = dataset.info.source.labels
    if labels is not None and labels.dtype == np.uint8:
        raise UserError(f"The images have {labels.shape[1]} yes-or-no labels. Add task=multilabel.")
    return regression(dataset)


@keys.checked
def classification(dataset: Dataset, label_smoothing: Share) -> Task:
    from feedline.tasks.classification import Classification

    if dataset.example_target is None:
        raise UserError(
            f"The samples have no targets, only: {', '.join(dataset.names)}.\n"
            "Put each file in a folder CLASS/, or name the target with data.target_key or "
            "data.target_field. For masks use experiment=segmentation, and for no labels "
            "experiment=simclr."
        )
    if isinstance(dataset.example_target, Tensor):
        raise UserError("task=classification needs class numbers, and these targets are floats.")
    if not dataset.classes:
        raise UserError("The source's targets are class numbers, so its `classes` must name them.")
    return Classification(len(dataset.classes), label_smoothing)


@keys.checked
def multilabel(dataset: Dataset, label_smoothing: Share) -> Task:
    from feedline.tasks.multilabel import MultiLabel

    target = dataset.example_target
    if not isinstance(target, Tensor) or not ((target >= 0) & (target <= 1)).all():
        raise UserError("task=multilabel needs a row of 0s and 1s for each image: see data=table.")
    return MultiLabel(len(target), label_smoothing)


def regression(dataset: Dataset) -> Task:
    from feedline.tasks.regression import Regression

    if not isinstance(dataset.example_target, Tensor):
        raise UserError("task=regression needs float targets, and these are classes.")
    scale = torch.tensor(dataset.target_scale) if dataset.target_scale else None
    return Regression(len(dataset.example_target), scale)
