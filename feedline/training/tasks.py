"""How the loop builds and calls a task, and how its scores add up. tasks/ says what one is."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from feedline import keys, world
from feedline.checkpoints.state import Attributes, saved_entry
from feedline.config.nodes import instantiate
from feedline.config.start import StartingPoint
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.loader import Loader, check_skipped
from feedline.errors import UserError
from feedline.keys import Share
from feedline.tasks import Scalars, Task, as_task, forward
from feedline.training.inventory import labels_of, not_validated

LOWER_IS_BETTER = "loss", "mae", "mse"


def step(task: Task, model: nn.Module, batch: Batch) -> Scalars:
    """Run the task's step, and check that it gives a loss."""
    is_method = callable(task.step)  # a task may keep a counter under that name
    scalars = task.step(model, batch) if is_method else Task.step(task, model, batch)
    if not isinstance(scalars, dict) or "loss" not in scalars:
        raise UserError(f'{type(task).__name__}.step must return a dict that has "loss".')
    return scalars


def predict(task: Task, network: nn.Module, batch: Batch, passes: int = 1) -> Tensor:
    """Return float32 outputs for a batch, made in `passes` parts."""
    return torch.cat([forward(task, network, part) for part in batch.chunks(passes)]).float()


def averaged(passes: list[Scalars]) -> Scalars:
    """Return each scalar's mean over a step's passes, as a tensor that holds no autograd graph."""
    values: dict[str, list[Tensor]] = {}
    for scalars in passes:
        for name, value in scalars.items():
            values.setdefault(name, []).append(torch.as_tensor(value).detach())
    return {name: torch.stack(each).float().mean() for name, each in values.items()}


def make_task(cfg: DictConfig, start: StartingPoint, loader: Loader) -> Task:
    """Build the task for the loader's data, on its device, and check the keys that depend on it."""
    dataset, device = loader.feed.dataset, loader.device
    torch.default_generator.manual_seed(cfg.seed ^ 1)  # any weights are the same on every rank
    task = as_task(instantiate(cfg.task, dataset))
    Task.to(task, device)
    task.to(device)  # one of its own may move other tensors too
    if start.trained and "task" in start.trained:
        Attributes(task).load_state_dict(saved_entry(start.trained, "task", device))
    if cfg.mode != "train":
        return task

    if cfg.monitor == "auroc" and (absent := not_validated(dataset)):
        raise UserError(f"monitor=auroc needs both classes, and validation has no {absent[0]}.")
    if cfg.patience and not cfg.monitor and not task.has_merit:
        raise UserError("Without labels, patience has no score to follow. Add monitor=loss.")
    if task.score_names:  # or a mistake would show only at the first validation
        check_monitor(cfg.monitor, task.score_names)
    if cfg.balance == "loss":
        task.balance(labels_of(dataset), device)
    return task


def check_monitor(monitor: str | None, names: Sequence[str]) -> None:
    """Refuse a `monitor` that is not among the scores' names."""
    if monitor and monitor not in names:
        why = " It needs two classes, and samples of both in validation." * (monitor == "auroc")
        raise UserError(
            f"monitor={monitor} is not one of this run's scores: {', '.join(names)}.{why}"
        )


class Scores:
    """Exact figures for a split: sums on each rank's device, which are joined once at the end."""

    def __init__(self, task: Task, cfg: DictConfig) -> None:
        self.task, self.monitor, self.max_skipped = task, cfg.monitor, cfg.data.max_skipped
        self.sums: dict[str, Tensor] = {}
        self.count, self.skipped = 0, set[str]()
        self.kept: dict[str, list[Tensor]] = {}  # for `totals`, and the report
        self.counted: list[bool] = []  # for each row of those
        self.means: dict[str, float] = {}  # these two are set by `join_ranks`
        self.rows: dict[str, np.ndarray] = {}  # all ranks' `kept`

    def add(self, outputs: Tensor, batch: Batch, **further: Tensor) -> None:
        """Add the task's scores for a batch, and any further figures per sample."""
        self.add_figures(self.task.scores(outputs, batch.targets) | further, batch)

    def add_figures(self, per_sample: dict[str, Tensor], batch: Batch) -> None:
        for name, values in per_sample.items():
            if name.startswith("_"):
                self.kept.setdefault(name, []).append(values)
                continue
            values = values.double()
            for row in batch.skipped:  # a fallback is some other sample, and must not count twice
                values[row].zero_()
            self.sums[name] = values.sum() + self.sums.get(name, 0)
        if self.kept:
            self.counted += [row not in batch.skipped for row in range(batch.size)]
        self.count += batch.size - len(batch.skipped)
        self.skipped.update(batch.skipped.values())

    def join_ranks(self) -> None:
        """Add up all ranks' figures into `means`. Every rank calls it, even one with no samples."""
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
        if self.rows:
            self.means |= self.task.totals(self.rows)
        if (self.means or self.rows) and "loss" not in self.means:
            raise UserError(f'The scores of {type(self.task).__name__} must include "loss".')
        self.means["count"] = count

    def joined(self) -> dict[str, np.ndarray]:
        """Gather what all ranks have kept, with each row's "_index" in the split."""
        own = {name: torch.cat(each).cpu().numpy() for name, each in self.kept.items()}
        if own:
            own["_index"] = world.rank() + world.size() * np.arange(len(self.counted))
        shares = world.gather({name: values[self.counted] for name, values in own.items()})
        shares = [share for share in shares if share] or [{}]  # a rank may have had no samples
        return {name: np.concatenate([each[name] for each in shares]) for name in shares[0]}

    @property
    def merit(self) -> float:
        """The number that picks best.pt: the higher, the better."""
        if self.monitor is None:
            return self.task.merit(self.means)
        check_monitor(self.monitor, [name for name in self.means if name != "count"])
        return self.means[self.monitor] * (-1 if self.monitor in LOWER_IS_BETTER else 1)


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
