"""mode=predict: runs the model over the images, and writes down what it says, as it goes."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

from feedline import keys, world
from feedline.config.nodes import plain
from feedline.config.start import StartingPoint
from feedline.data.batch import Batch
from feedline.data.sources import Source, unlabelled
from feedline.data.tiles import Tiles
from feedline.errors import UserError
from feedline.logger import Logger, describe, progress_bar
from feedline.logs import log
from feedline.run import folder
from feedline.run.folder import claim_for_results
from feedline.run.summary import write_report, write_summary
from feedline.run.tables import Tables, as_png
from feedline.tasks import defines, head_inputs
from feedline.training.inputs import make_dataset, make_feed, with_inferred_keys
from feedline.training.scores import Scores, on_host
from feedline.training.trained import Trained, placeholder
from feedline.training.whole_images import final_batches, takes_whole_images

AT_ONCE = 16  # batches that stay on the device, so that the host seldom waits for it
FILES = (
    "predictions.csv",
    "per_class.csv",
    "confusion.csv",
    "embeddings.npy",
    "masks",
    "report.html",
)
RECORDS = "metrics.jsonl", "summary.json", "command.txt"


class PredictKeys(keys.Keys):
    top_k: keys.Count
    probabilities: bool
    embeddings: bool
    flip: bool


def run(
    cfg: DictConfig,
    start: StartingPoint,
    device: torch.device,
    validate: Callable[..., Any],
    sources: dict[str, Source] | None = None,
) -> None:
    """Write the predictions for the files, or for `sources`. All ranks must call it."""
    keys.check(PredictKeys, plain(cfg)["predict"], "predict")
    dataset = make_dataset(cfg, start, sources or {"val": files_to_label(cfg, start)})
    trained = Trained(cfg, start, make_feed(cfg, dataset, device))
    cfg, loader = with_inferred_keys(cfg, trained.loader), trained.loader
    needs_classes = cfg.predict.top_k > 1 or cfg.predict.probabilities
    if needs_classes and isinstance(dataset.example_target, Tensor | None):
        raise UserError("predict.top_k and predict.probabilities are for classification only.")
    if cfg.mode == "eval" and trained.task.per_pixel and not dataset.has_mask:
        raise UserError("This model is scored on masks, and the data has none: see data=masks.")

    with claim_for_results(cfg, *FILES, *RECORDS) as run_dir:
        writer = Tables(run_dir, dataset, cfg.data.root) if world.rank() == 0 else nullcontext()
        with loader, writer as tables, closing(Predictions(cfg, trained, tables)) as scores:
            batches = final_batches(trained.task, loader)
            validate(trained.network, trained.task, trained.amp, batches, scores, cfg)

        if cfg.mode == "eval" and world.rank() == 0:
            log.info(f"Validation: {describe(scores.means)}")
            folder.write_command(run_dir, keep=False)
            with Logger(run_dir, start=0, stop=0, steps_per_epoch=1) as logger:
                logger.write(0, "val", scores.means)
                for name, images in scores.pictures.items():
                    logger.add_images(0, name, images, "val")
        split = {"split": plain(cfg.data).get("val_split")} if cfg.mode == "eval" else {}
        write_summary(
            cfg, dataset.classes, skipped=sorted(scores.skipped), val=scores.means, **split
        )
        if cfg.mode == "eval":
            write_report(cfg, loader, scores.rows, advice=[])
        else:
            log.info("predictions.csv there has a row for each image.")


def files_to_label(cfg: DictConfig, start: StartingPoint) -> Source:
    """Return a source of the files under data.root, which need no labels."""
    if "://" in cfg.data.root:
        raise UserError("For mode=predict, data.root must be a folder or a file, not a URL.")
    tensors, key = "image_key" in cfg.data, cfg.data.get("image_key")
    try:
        root = Path(cfg.data.root)
        return unlabelled.in_folder(root, placeholder(start), start.classes or [], tensors, key)
    except OSError as error:
        raise UserError(f"Cannot open the data: {error}") from error


class Predictions(Scores):
    """Scores that also write each sample's row to the tables, which only rank 0 has."""

    def __init__(self, cfg: DictConfig, trained: Trained, tables: Tables | None) -> None:
        super().__init__(trained.task, cfg)
        self.trained, self.tables, self.wanted = trained, tables, cfg.predict
        self.has_targets = cfg.mode == "eval"
        plan, dataset = trained.loader.feed.plan, trained.loader.feed.dataset
        self.jobs, self.done = plan.val_jobs(), 0
        self.most_batches = math.ceil(plan.val_size / plan.batch_size)  # of any rank
        if takes_whole_images(self.task, dataset):  # which come one by one
            self.jobs = [image for job in self.jobs for image in job.parts(1)]
            self.most_batches = math.ceil(plan.val_size / plan.world_size)
        self.unwritten: dict[str, list[Any]] = defaultdict(list)  # columns, on the device
        self.readable: list[bool] = []  # for each of those rows
        self.by_evaluate &= self.has_targets
        if self.by_evaluate and (typed := [k for k in cfg.given.typed if k.startswith("predict.")]):
            raise UserError(f"This task has `evaluate`, so {typed[0]} needs mode=predict.")
        if self.wanted.flip and (defines(self.task, "evaluate") or dataset.fields.points):
            raise UserError("predict.flip averages two outputs, which does not suit this task.")
        self.held = ExitStack()
        self.bar = self.held.enter_context(progress_bar(0, len(self.jobs)))
        if self.wanted.embeddings:
            self.head_inputs = self.held.enter_context(head_inputs(trained.network))

    def add(self, outputs: Tensor, batch: Batch, **further: Tensor) -> None:
        if self.wanted.flip:
            mirrored = self.trained(replace(batch, images=batch.images.flip(3)))
            outputs = (outputs + (mirrored.flip(3) if mirrored.ndim == 4 else mirrored)) / 2
        if not isinstance(batch, Tiles):
            figures = self.task.scores(outputs, batch.targets) | further if self.has_targets else {}
            predicts = defines(self.task, "predictions") or not self.has_targets
            found = self.task.predictions(outputs) if predicts else {}
        elif batch.whole.add(outputs, **further):
            figures, found, batch = batch.whole.results(batch)
        else:
            return
        self.add_figures(figures, batch, self.columns(found, outputs, batch, figures))

    def add_figures(self, figures: dict[str, Any], batch: Batch, columns: Any = None) -> None:
        """Add a batch's scores, and its rows: these `columns`, or else the scores themselves."""
        super().add_figures(figures, batch)
        if columns is None:
            columns = {
                name: torch.as_tensor(figures[name]) for name in self.sums if name in figures
            }
        indices = torch.from_numpy(self.jobs[self.done].indices)
        for name, values in ({"index": indices} | columns).items():
            values = values.float() if values.is_floating_point() else values
            self.unwritten[name].append([*map(as_png, values)] if name == "mask" else values)
        self.readable += [row not in batch.skipped for row in range(batch.size)]
        self.done += 1
        self.bar.update()
        # Only in the last two batches do the ranks differ in how far they have come.
        if self.done % AT_ONCE == 0 and self.done <= self.most_batches - 2:
            self.write_rows()

    def columns(
        self, found: dict[str, Tensor], outputs: Tensor, batch: Batch, figures: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Return the task's predictions, `found`, with the other columns that are wanted."""
        wanted = self.wanted
        if deep := [name for name, values in found.items() if values.ndim > 2 and name != "mask"]:
            raise UserError(f'The prediction "{deep[0]}" must be [N] or [N, K]. Use flatten(1).')
        if figures and batch.targets is not None and batch.targets.ndim <= 2:  # and so not a mask
            found["target"] = batch.targets
        if "loss" in figures:
            found["loss"] = figures["loss"]
        if (wanted.top_k > 1 or wanted.probabilities) and "predicted" not in found:
            raise UserError("predict.top_k and predict.probabilities are for classification only.")
        if wanted.top_k > 1:
            chances, classes = outputs.softmax(dim=1).topk(min(wanted.top_k, self.task.outputs))
            for place in range(1, classes.shape[1]):
                found[f"predicted_{place + 1}"] = classes[:, place]
                found[f"confidence_{place + 1}"] = chances[:, place]
        if wanted.probabilities:
            found["probability"] = outputs.softmax(dim=1)
        if wanted.embeddings:
            found.setdefault("embedding", self.embeddings(outputs))  # unless the task has its own
        return found

    def embeddings(self, outputs: Tensor) -> Tensor:
        """Return what the head got for this batch, averaged over the times that it saw it."""
        seen = self.head_inputs.copy()
        self.head_inputs.clear()
        if outputs.ndim == 4:
            raise UserError(
                "predict.embeddings needs a model that gives one vector for each image."
            )
        if not seen:
            raise UserError("This model never calls its get_classifier(), so it has no embeddings.")
        return torch.cat(seen).float().flatten(1).unflatten(0, (-1, len(outputs))).mean(dim=0)

    def write_rows(self) -> None:
        """Gather the rows so far, and write them in the source's order. All ranks must call it."""
        own = {name: on_host(each)[self.readable] for name, each in self.unwritten.items()}
        self.unwritten.clear()
        self.readable.clear()
        shares = [share for share in world.gather(own) if share]  # a rank may have had none
        if self.tables:
            order = np.concatenate([share["index"] for share in shares]).argsort()
            self.tables.add({k: np.concatenate([s[k] for s in shares])[order] for k in shares[0]})

    def join_ranks(self) -> None:
        self.write_rows()
        super().join_ranks()

    def close(self) -> None:
        self.held.close()
