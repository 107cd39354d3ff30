"""What a task is, and how the loop calls one. The tasks themselves are in feedline/tasks/."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from feedline import keys, world
from feedline.checkpoints.state import Attributes, module_of, saved_entry
from feedline.config.nodes import instantiate
from feedline.config.start import StartingPoint
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.errors import UserError
from feedline.keys import Share
from feedline.training.inventory import check_skipped, not_validated

Scalars = dict[str, Tensor]


class Task(Protocol):
    """A method of learning. Any class with these members is one, and these two are optional:

    forward(model, batch)  How the model is called, in training, validation and scoring alike.
                           Without it, the model gets batch.images.
    step(model, batch)     Returns scalar tensors: "loss", and any others, to log as train/NAME.
                           Without it, `loss` gets the outputs of `forward`.

    Parameters of its own that need gradients are trained, and its state is saved.
    """

    outputs: int  # the size of the model's head

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over the batch."""

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Figures per sample, [N] each, whose means validation reports. One must be "loss".

        A name that begins with _ is not averaged. Its values, for the whole validation set, go to
        the task's `totals` method, if it has one.
        """

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        """Columns for predictions.csv, [N] or [N, K] each. One must be "predicted"."""

    def merit(self, scores: dict[str, float]) -> float:
        """best.pt is the checkpoint for which this is highest."""


def has_forward(task: Task) -> bool:
    return getattr(type(task), "forward", nn.Module.forward) is not nn.Module.forward


def forward(task: Any, model: nn.Module, batch: Batch) -> Tensor:
    if has_forward(task):
        return task.forward(model, batch)
    if isinstance(batch.images, list):
        raise UserError(
            "With several views, the task needs a `step` or a `forward`: see simclr.py."
        )
    return model(batch.images)


def step(task: Any, model: nn.Module, batch: Batch) -> Scalars:
    if not callable(getattr(task, "step", None)):
        return {"loss": task.loss(forward(task, model, batch), batch.targets)}
    scalars = task.step(model, batch)
    if not isinstance(scalars, dict) or "loss" not in scalars:
        raise UserError(f'{type(task).__name__}.step must return a dict that has "loss".')
    return scalars


def predict(task: Task, network: nn.Module, batch: Batch, passes: int = 1) -> Tensor:
    """float32 outputs for a batch, made in `passes` parts."""
    return torch.cat([forward(task, network, part) for part in batch.chunks(passes)]).float()


def averaged(passes: list[Scalars]) -> Scalars:
    """Each scalar's mean over a step's passes, as a new tensor that holds no autograd graph."""
    values: dict[str, list[Tensor]] = {}
    for scalars in passes:
        for name, value in scalars.items():
            values.setdefault(name, []).append(torch.as_tensor(value).detach())
    return {name: torch.stack(each).float().mean() for name, each in values.items()}


def make_task(
    cfg: DictConfig, start: StartingPoint, dataset: Dataset, device: torch.device
) -> Task:
    torch.default_generator.manual_seed(cfg.seed ^ 1)  # any weights are the same on every rank
    task = instantiate(cfg.task, dataset)
    module_of(task).to(device)
    if hasattr(task, "to"):
        task.to(device)
    if start.trained:
        Attributes(task).load_state_dict(saved_entry(start.trained, "task", device))
    if cfg.mode != "train":
        return task

    if cfg.monitor == "auroc" and (absent := not_validated(dataset)):
        raise UserError(f"monitor=auroc needs both classes, and validation has no {absent[0]}.")
    if cfg.patience and not cfg.monitor and not getattr(task, "has_merit", True):
        raise UserError("Without labels, patience has no score to follow. Add monitor=loss.")
    if hasattr(task, "score_names"):  # or a mistake would show only at the first validation
        check_monitor(cfg.monitor, task.score_names)
    if cfg.balance == "loss":
        from feedline.data.balance import labels_of

        if not hasattr(task, "balance"):
            raise UserError(f"balance=loss does not apply to the task {type(task).__name__}.")
        task.balance(labels_of(dataset), device)
    return task


def check_monitor(monitor: str | None, names: Sequence[str]) -> None:
    if monitor and monitor not in names:
        why = " It needs two classes, and samples of both in validation." * (monitor == "auroc")
        raise UserError(
            f"monitor={monitor} is not one of this run's scores: {', '.join(names)}.{why}"
        )


# The `_target_`s of conf/task/. Each checks that the targets suit its task, and imports only that.


@keys.checked
def from_targets(dataset: Dataset, label_smoothing: Share) -> Task:
    """task=auto."""
    if not isinstance(dataset.example_target, Tensor):
        return classification(dataset, label_smoothing)
    labels: Any = getattr(dataset.info.source, "labels", None)
    if getattr(labels, "dtype", None) == np.uint8:
        raise UserError(f"The images have {labels.shape[1]} yes-or-no labels. Add task=multilabel.")
    return regression(dataset)


@keys.checked
def classification(dataset: Dataset, label_smoothing: Share) -> Task:
    from feedline.tasks.classification import Classification

    if dataset.example_target is None:
        raise UserError(
            f"The samples have no targets, only: {', '.join(getattr(dataset, 'names', ()))}.\n"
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


LOWER_IS_BETTER = "loss", "mae", "mse"


@dataclass
class Scores:
    task: Any
    monitor: str | None = None
    max_skipped: float = 1.0
    sums: dict[str, Tensor] = field(default_factory=dict)
    count: int = 0
    skipped: set[str] = field(default_factory=set)
    kept: dict[str, list[Tensor]] = field(default_factory=dict)  # for `totals`, and the report
    counted: list[bool] = field(default_factory=list)  # for each row of those
    means: dict[str, float] = field(default_factory=dict)  # these two are set by `join_ranks`
    rows: dict[str, np.ndarray] = field(default_factory=dict)  # all ranks' `kept`

    def add(self, per_sample: dict[str, Tensor], batch: Batch) -> None:
        for name, values in per_sample.items():
            if name.startswith("_"):
                self.kept.setdefault(name, []).append(values)
                continue
            values = values.double()
            for row in batch.skipped:  # a stand-in is some other sample, and must not count twice
                values[row].zero_()
            self.sums[name] = values.sum() + self.sums.get(name, 0)
        if self.kept:
            self.counted += [row not in batch.skipped for row in range(batch.size)]
        self.count += batch.size - len(batch.skipped)
        self.skipped.update(batch.skipped.values())

    def join_ranks(self) -> None:
        """Every rank must call it, even one that had no samples."""
        mine = {name: total.item() for name, total in self.sums.items()} | {"count": self.count}
        self.skipped = set().union(*world.gather(self.skipped))
        totals: Counter[str] = Counter()
        for sums in world.gather(mine):
            totals.update(sums)
        if not (count := totals.pop("count")):
            raise UserError("No file could be read. Try data.on_error=raise to see why.")
        check_skipped(len(self.skipped), count + len(self.skipped), "val", self.max_skipped)
        self.means = {name: total / count for name, total in totals.items()}
        self.rows = self.joined()
        if self.rows and hasattr(self.task, "totals"):
            self.means |= self.task.totals(self.rows)
        if (self.means or self.rows) and "loss" not in self.means:
            raise UserError(f'The scores of {type(self.task).__name__} must include "loss".')
        self.means["count"] = count

    def joined(self) -> dict[str, np.ndarray]:
        """What all ranks have kept, with each row's "_index" in the validation set."""
        own = {name: torch.cat(each).cpu().numpy() for name, each in self.kept.items()}
        if own:
            own["_index"] = world.rank() + world.size() * np.arange(len(self.counted))
        shares = world.gather({name: values[self.counted] for name, values in own.items()})
        shares = [share for share in shares if share] or [{}]  # a rank may have had no samples
        return {name: np.concatenate([each[name] for each in shares]) for name in shares[0]}

    @property
    def merit(self) -> float:
        """best.pt is the checkpoint for which this is highest."""
        if self.monitor is None:
            return self.task.merit(self.means)
        check_monitor(self.monitor, [name for name in self.means if name != "count"])
        return self.means[self.monitor] * (-1 if self.monitor in LOWER_IS_BETTER else 1)

    def __str__(self) -> str:
        figures = (f"{name} {value:.4g}" for name, value in self.means.items() if name != "count")
        return f"{', '.join(figures)}, on {self.means['count']:,} samples"
