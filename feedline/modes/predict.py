"""mode=predict: runs the model over the images, and writes down what it says, as it goes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

from feedline import keys, world
from feedline.config.nodes import plain
from feedline.config.start import StartingPoint
from feedline.data.batch import Batch
from feedline.data.plan import Job, Plan
from feedline.data.sources import Source, unlabelled
from feedline.errors import UserError
from feedline.logger import MetricsWriter, Progress
from feedline.logs import log
from feedline.run import folder
from feedline.run.folder import claim_for_results
from feedline.run.history import History, write_summary
from feedline.run.summary import Outcome, shown, write_report
from feedline.run.tables import Columns, Tables
from feedline.training.batches import Batches
from feedline.training.inputs import make_dataset, make_plan, with_data_defaults
from feedline.training.networks import head_of
from feedline.training.tasks import Scores
from feedline.training.trained import Trained, placeholder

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
    sources: dict[str, Source] | None = None,
) -> None:
    keys.check(PredictKeys, plain(cfg)["predict"], "predict")
    dataset = make_dataset(cfg, start, sources or {"val": files_to_label(cfg, start)})
    cfg = with_data_defaults(cfg, dataset, device)
    plan, trained = make_plan(cfg, dataset), Trained(cfg, start, dataset, device)
    needs_classes = cfg.predict.top_k > 1 or cfg.predict.probabilities
    if needs_classes and isinstance(dataset.example_target, Tensor | None):
        raise UserError("predict.top_k and predict.probabilities are for classification only.")

    with claim_for_results(cfg, *FILES, *RECORDS) as run_dir:
        scores, first = Scores(trained.task, None, cfg.data.max_skipped), list[Tensor | None]()
        writer = Tables(run_dir, dataset, cfg.data.root) if world.rank() == 0 else nullcontext()
        with Batches(cfg, plan, trained.augment) as batches, writer as tables:
            for columns in run_over(cfg, trained, plan, batches.val(), scores, first):
                if tables:
                    tables.add(columns)
            scores.join_ranks()
        val = scores.means

        if cfg.mode == "eval" and world.rank() == 0:
            log.info(f"Validation: {scores}")
            folder.write_command(run_dir, keep=False)
            with closing(MetricsWriter(run_dir, 0, validated=False)) as metrics:
                metrics.write(0, 0, {f"val/{name}": value for name, value in val.items()})
        write_summary(cfg, dataset.classes, History(val=val, skipped=sorted(scores.skipped)))
        if cfg.mode == "eval":
            write_report(Outcome(cfg, dataset, scores.rows, first[0] if first else None, []))
        else:
            log.info("predictions.csv there has a row for each image.")


def files_to_label(cfg: DictConfig, start: StartingPoint) -> Source:
    if "://" in cfg.data.root:
        raise UserError("For mode=predict, data.root must be a folder or a file, not a URL.")
    tensors, key = "image_key" in cfg.data, cfg.data.get("image_key")
    try:
        root = Path(cfg.data.root)
        return unlabelled.in_folder(root, placeholder(start), start.classes or [], tensors, key)
    except OSError as error:
        raise UserError(f"Cannot open the data: {error}") from error


def run_over(
    cfg: DictConfig,
    trained: Trained,
    plan: Plan,
    batches: Iterator[Batch],
    scores: Scores,
    first: list[Tensor | None],
) -> Iterator[Columns]:
    """The rows of all ranks, a few batches at a time, in the source's order."""
    work = zip(jobs := plan.val_jobs(), batches)
    with torch.no_grad(), Progress(0, len(jobs)).bar as bar:
        for _ in range(0, plan.val_size, AT_ONCE * plan.batch_size):
            pieces, kept = defaultdict[str, list[Tensor]](list), []
            for job, batch in islice(work, AT_ONCE):
                for name, values in rows_of(cfg, trained, job, batch, scores).items():
                    pieces[name].append(values)
                kept += [row not in batch.skipped for row in range(len(job.indices))]
                first[:] = first or [shown(batch)]
                bar.update()
            mine = {name: torch.cat(each).cpu().numpy()[kept] for name, each in pieces.items()}
            shares = [share for share in world.gather(mine) if share]  # a rank may have had none
            order = np.concatenate([share["index"] for share in shares]).argsort()
            yield {name: np.concatenate([s[name] for s in shares])[order] for name in shares[0]}


def rows_of(
    cfg: DictConfig, trained: Trained, job: Job, batch: Batch, scores: Scores
) -> dict[str, Tensor]:
    wanted, task = cfg.predict, trained.task
    outputs, embeddings = forward(trained, batch, wanted)
    found = {"index": torch.from_numpy(job.indices), **task.predictions(outputs)}
    each = task.scores(outputs, batch.targets) if cfg.mode == "eval" else {}
    scores.add(each, batch)
    if each and batch.targets is not None and batch.targets.ndim <= 2:  # and so not a mask
        found["target"] = batch.targets
    if "loss" in each:
        found["loss"] = each["loss"]
    if (wanted.top_k > 1 or wanted.probabilities) and "predicted" not in found:
        raise UserError("predict.top_k and predict.probabilities are for classification only.")
    if wanted.top_k > 1:
        chances, classes = outputs.softmax(dim=1).topk(min(wanted.top_k, task.outputs))
        for place in range(1, classes.shape[1]):
            found[f"predicted_{place + 1}"] = classes[:, place]
            found[f"confidence_{place + 1}"] = chances[:, place]
    if wanted.probabilities:
        found["probability"] = outputs.softmax(dim=1)
    if embeddings is not None:
        found.setdefault("embedding", embeddings)  # unless the task predicts its own
    return found


def forward(trained: Trained, batch: Batch, wanted: DictConfig) -> tuple[Tensor, Tensor | None]:
    """The outputs and, if they are wanted, the head's inputs."""
    images, seen = batch.images, list[Tensor]()
    views = [images, images.flip(3)] if wanted.flip else [images]
    with ExitStack() as stack:
        if wanted.embeddings:
            head = head_of(trained.network)
            first = head[0] if isinstance(head, torch.nn.ModuleList) else head
            hook = first.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
            stack.callback(hook.remove)
        each = [trained(replace(batch, images=view)) for view in views]
    if wanted.flip and each[1].ndim == 4:  # a map of the mirror image is mirrored too
        each[1] = each[1].flip(3)
    outputs = torch.stack(each).mean(dim=0)
    if not wanted.embeddings:
        return outputs, None
    if outputs.ndim == 4:
        raise UserError("predict.embeddings needs a model that gives one vector for each image.")
    if not seen:
        raise UserError("This model never calls its get_classifier(), so it has no embeddings.")
    return outputs, torch.cat(seen).float().reshape(len(views), batch.size, -1).mean(dim=0)
