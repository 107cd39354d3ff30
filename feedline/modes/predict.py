"""mode=predict: runs the model over the images, and writes down what it says, as it goes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from itertools import islice

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

from feedline import world
from feedline.data.batch import Batch
from feedline.data.plan import Job, Plan
from feedline.data.sources import Source
from feedline.errors import UserError
from feedline.logs import log
from feedline.report.tables import Columns, Tables
from feedline.run import folder
from feedline.run.metrics import MetricsWriter
from feedline.run.outcome import SHOWN, Outcome, write_report
from feedline.run.progress import Progress
from feedline.run.summary import Totals, write_summary
from feedline.speed import auto
from feedline.training.inputs import make_dataset, make_plan, start_loader
from feedline.training.learner import Learner
from feedline.training.network import head_of
from feedline.training.scores import Scores, in_words
from feedline.training.setup import make_learner
from feedline.training.tasks import Classification

AT_ONCE = 16  # batches that stay on the device, so that the host seldom waits for it
FILES = "predictions.csv", "per_class.csv", "confusion.csv", "embeddings.npy", "report.html"


def run(cfg: DictConfig, device: torch.device, sources: dict[str, Source] | None = None) -> None:
    dataset = make_dataset(cfg, sources)
    plan = make_plan(cfg, dataset, world.rank(), world.size())
    learner = make_learner(cfg, dataset, plan, device)
    needs_classes = cfg.predict.top_k > 1 or cfg.predict.probabilities
    if needs_classes and not isinstance(learner.task, Classification):
        raise UserError("predict.top_k and predict.probabilities are for classification only.")
    cfg = folder.as_used(cfg, dataset, auto.choose(cfg.loader, dataset, plan, learner, None))

    with folder.claim_for_results(cfg, *FILES, "metrics.jsonl", "summary.json") as run_dir:
        scores, shown = Scores(), list[Tensor]()
        writer = Tables(run_dir, dataset, cfg.data.root) if world.rank() == 0 else nullcontext()
        with (
            start_loader(cfg.loader, dataset, iter(plan.val_jobs()), learner) as batches,
            writer as tables,
        ):
            for columns in run_over(learner, plan, batches, scores, shown):
                if tables:
                    tables.add(columns)
            val = scores.means(cfg.data.max_skipped, learner.task)
        skipped = sorted(set().union(*world.gather(scores.skipped)))

        if cfg.mode == "eval" and world.rank() == 0:
            log.info(f"Validation: {in_words(val)}")
            folder.write_command(run_dir, keep=False)
            with closing(MetricsWriter(run_dir, 0, validated=False)) as metrics:
                metrics.write(0, 0, {f"val/{name}": value for name, value in val.items()})
        write_summary(cfg, dataset.classes, 0, Totals(val, skipped=skipped))
        if cfg.mode == "eval":
            write_report(Outcome(cfg, dataset, scores.rows, shown[0] if shown else None, []))
        else:
            log.info("predictions.csv there has a row for each image.")


def run_over(
    learner: Learner, plan: Plan, batches: Iterator[Batch], scores: Scores, shown: list[Tensor]
) -> Iterator[Columns]:
    """The rows of all ranks, a few batches at a time, in the source's order."""
    work = zip(jobs := plan.val_jobs(), batches)
    with learner.evaluating(), Progress(0, len(jobs)).bar as bar:
        for _ in range(0, plan.val_size, AT_ONCE * plan.batch_size):
            pieces, kept = defaultdict[str, list[Tensor]](list), []
            for job, batch in islice(work, AT_ONCE):
                for name, values in rows_of(learner, job, batch, scores).items():
                    pieces[name].append(values)
                kept += [row not in batch.skipped for row in range(len(job.indices))]
                shown[:] = shown or [batch.images[:SHOWN].cpu()]
                bar.update()
            mine = {name: torch.cat(each).cpu().numpy()[kept] for name, each in pieces.items()}
            shares = [share for share in world.gather(mine) if share]  # a rank may have had none
            order = np.concatenate([share["index"] for share in shares]).argsort()
            yield {name: np.concatenate([s[name] for s in shares])[order] for name in shares[0]}


def rows_of(learner: Learner, job: Job, batch: Batch, scores: Scores) -> dict[str, Tensor]:
    keys, task = learner.cfg.predict, learner.task
    outputs, embeddings = forward(learner, batch.images)
    found = {"index": torch.from_numpy(job.indices), **task.predictions(outputs)}
    each = task.scores(outputs, batch.targets) if learner.cfg.mode == "eval" else {}
    scores.add(each, batch)
    if each:
        found |= {"target": batch.targets, "loss": each["loss"]}
    if keys.top_k > 1:
        chances, classes = outputs.softmax(dim=1).topk(min(keys.top_k, task.outputs))
        for place in range(1, classes.shape[1]):
            found[f"predicted_{place + 1}"] = classes[:, place]
            found[f"confidence_{place + 1}"] = chances[:, place]
    if keys.probabilities:
        found["probability"] = outputs.softmax(dim=1)
    return found | ({"embedding": embeddings} if embeddings is not None else {})


def forward(learner: Learner, images: Tensor) -> tuple[Tensor, Tensor | None]:
    """The outputs and, if they are wanted, the head's inputs."""
    keys, seen = learner.cfg.predict, list[Tensor]()
    views = [images, images.flip(3)] if keys.flip else [images]
    with ExitStack() as stack:
        if keys.embeddings:
            head = head_of(learner.scored)
            first = head[0] if isinstance(head, torch.nn.ModuleList) else head
            hook = first.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
            stack.callback(hook.remove)
        outputs = torch.stack([learner.predict(view) for view in views]).mean(dim=0)
    if not keys.embeddings:
        return outputs, None
    if not seen:
        raise UserError("This model never calls its get_classifier(), so it has no embeddings.")
    return outputs, torch.cat(seen).float().reshape(len(views), len(images), -1).mean(dim=0)
