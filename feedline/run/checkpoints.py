"""Saves train.py's `state` to last.pt and best.pt, and restores it. See docs/scale.md."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor

from feedline import world
from feedline.checkpoints import state as entries
from feedline.checkpoints import storage
from feedline.checkpoints.state import SHARED, to_cpu
from feedline.config.secrets import for_saving
from feedline.config.start import StartingPoint
from feedline.data.dataset import Dataset
from feedline.data.fingerprint import describe_data
from feedline.data.plan import Plan
from feedline.distributed import signals
from feedline.errors import UserError
from feedline.logs import log
from feedline.run import folder
from feedline.run.history import History, diverged, write_summary
from feedline.training.optim import changed_settings, settings_of
from feedline.training.tasks import Scores


class Checkpoints(ExitStack):
    """Every rank calls each method at the same step. Only rank 0 writes.

    The `with` block locks the run folder. Inside it, SIGTERM and Ctrl-C lead to a checkpoint.
    """

    def __init__(
        self, cfg: DictConfig, dataset: Dataset, plan: Plan, state: dict[str, Any]
    ) -> None:
        super().__init__()
        if taken := state.keys() & storage.RESERVED:
            raise UserError(f'A checkpoint has its own "{min(taken)}". Rename that entry of state.')
        self.cfg, self.dataset, self.state, self.folder = cfg, dataset, state, Path(cfg.run_dir)
        self.stand_ins = {
            name: entries.saveable(state[name]) for name in state.keys() - set(SHARED)
        }
        self.configured = settings_of(state["optimizer"])
        self.data = describe_data(dataset, cfg.data.root) if world.rank() == 0 else {}
        patience = cfg.patience and cfg.patience * plan.steps_per_epoch
        self.history, self.saved_step = History(plan.last_step, patience), 0

    def __enter__(self) -> "Checkpoints":
        self.own_entries()  # one that cannot be saved is refused now, and not after an epoch
        self.enter_context(folder.claim(self.cfg))
        self.enter_context(signals.deferred())
        self.push(self.save_at_the_end)
        return self

    def restore(self, start: StartingPoint) -> History:
        """The state is restored in place, but for plain values, which are replaced in the dict."""
        saved = start.resumed
        world.from_rank_zero(lambda: folder.check_unchanged(self.folder, saved))
        if saved:
            from feedline.run import resume

            world.from_rank_zero(lambda: resume.check(self.cfg, self.dataset, self.data, saved))
            resume.restore(self.state, self.entry, saved)
            vars(self.history).update(saved["record"], step=saved["step"])
            self.saved_step = self.history.step
        return self.history

    def save(self, scores: Scores | None = None) -> None:
        """Write last.pt; and best.pt too, if these are the best scores so far."""
        names = ["last.pt"]
        if scores and not self.saved_step:  # so that a kill never leaves best.pt without last.pt
            self.save()
        if scores and self.history.note_validation(scores.means, scores.merit):
            names = ["best.pt", "last.pt"]  # if we die between them, the next run redoes best.pt
        ranks = entries.differences_by_rank(own := self.own_entries())
        if not world.from_rank_zero(lambda: self.write(own, ranks, names)):
            raise diverged("The weights became NaN", self.history.step, self.folder)
        self.saved_step = self.history.step

    def entry(self, name: str) -> Any:
        stand_in = self.stand_ins.get(name)
        return (
            stand_in if getattr(stand_in, "holder", self) is self.state[name] else self.state[name]
        )

    def own_entries(self) -> dict[str, tuple[Any, list[bool]]]:
        names = (name for name in self.state if name not in SHARED)
        return {
            name: entries.with_devices(entries.state_of(name, self.entry(name))) for name in names
        }

    def write(self, own: dict[str, Any], ranks: list[dict[str, Any]], names: list[str]) -> bool:
        """Whether the weights were fit to be saved."""
        model, ema, optimizer = (self.state.get(name) for name in SHARED)
        assert model and optimizer
        if not torch.stack([weight.isfinite().all() for weight in model.parameters()]).all():
            return False
        content = {
            **{name: state for name, (state, _) in own.items()},
            "on_gpu": {name: flags for name, (_, flags) in own.items()},
            "ranks": ranks,
            "model": to_cpu(model.state_dict()),
            "ema": ema and to_cpu(ema.state_dict()),
            "optimizer": to_cpu(optimizer.state_dict()["state"]),
            "param_groups": to_cpu(changed_settings(optimizer, self.configured)),
            "scheduler_class": type(self.state.get("scheduler")).__name__,
            "step": self.history.step,
            "record": {k: v for k, v in asdict(self.history).items() if k not in History.UNSAVED},
            "config": for_saving(self.cfg),
            "data": self.data,
            **describe_samples(self.dataset),
        }
        storage.save(content, *(self.folder / name for name in names))
        return True

    def save_at_the_end(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        stopped = isinstance(error, signals.Stopped)
        if (stopped or not error) and self.saved_step != self.history.step:
            self.save()
        if stopped:
            log.info(f"Stopped at step {self.history.step}. To continue, add run_dir={self.folder}")

    def report_finished(self) -> None:
        limit = "patience" if self.history.out_of_patience else "epochs or max_steps"
        log.info(f"This run is finished, at step {self.history.step}. Raise {limit} to go on.")
        if not (self.folder / "summary.json").exists():  # killed just after its last checkpoint
            write_summary(self.cfg, self.dataset.classes, self.history)


def describe_samples(dataset: Dataset) -> dict[str, Any]:
    """So that the model can be built again without the data."""
    target = dataset.example_target
    sample = {
        "shape": dataset.shapes["val"] if getattr(dataset, "has_image", True) else (),
        "dtype": str(dataset.dtype).removeprefix("torch."),
        "float_targets": len(target) if isinstance(target, Tensor) and target.ndim == 1 else 0,
        "target_scale": dataset.target_scale,
    }
    return {
        "classes": dataset.classes,
        "train_size": len(dataset.sources["train"]),
        "sample": sample,
    }
