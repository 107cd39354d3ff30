"""mode=eval and mode=predict: run the model over the images, and write down what it says."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

from feedline import world
from feedline.data.batch import Batch
from feedline.data.plan import Job
from feedline.data.sources import Source
from feedline.logs import log
from feedline.report import tables
from feedline.report.tables import Columns
from feedline.run import folder
from feedline.run.metrics import MetricsWriter
from feedline.run.progress import Progress
from feedline.run.summary import Totals, write_summary
from feedline.speed import auto
from feedline.training.inputs import make_dataset, make_plan, start_loader
from feedline.training.learner import Learner
from feedline.training.scores import Scores, in_words
from feedline.training.setup import make_learner


def run(cfg: DictConfig, device: torch.device, sources: dict[str, Source] | None = None) -> None:
    dataset = make_dataset(cfg, sources)
    plan = make_plan(cfg, dataset, world.rank(), world.size())
    learner = make_learner(cfg, dataset, plan, device)
    cfg = folder.as_used(cfg, dataset, auto.choose(cfg.loader, dataset, plan, learner, None))
    names = "predictions.csv", "per_class.csv", "metrics.jsonl", "summary.json"
    with folder.claim_for_results(cfg, *names) as run_dir:
        jobs = plan.val_jobs()
        with start_loader(cfg.loader, dataset, iter(jobs), learner) as batches:
            mine, scores = run_over(learner, jobs, batches, labelled=cfg.mode == "eval")
        val, columns = scores.means(cfg.data.max_skipped, learner.task), join(world.gather(mine))
        skipped = sorted(set().union(*world.gather(scores.skipped)))

        if world.rank() == 0:
            tables.write_predictions(run_dir, columns, dataset, cfg.data.root)
            if cfg.mode == "eval":
                log.info(f"Validation: {in_words(val)}")
                tables.write_per_class(run_dir, columns, dataset.classes)
                with closing(MetricsWriter(run_dir, 0, validated=False)) as metrics:
                    metrics.write(0, 0, {f"val/{name}": value for name, value in val.items()})
        write_summary(cfg, dataset.classes, 0, Totals(val, skipped=skipped))


def run_over(
    learner: Learner, jobs: list[Job], batches: Iterator[Batch], labelled: bool
) -> tuple[Columns, Scores]:
    """A row for each of this rank's samples that could be read, and their totals."""
    pieces, scores, kept = defaultdict[str, list[Tensor]](list), Scores(), []
    with learner.evaluating(), Progress(0, len(jobs)).bar as bar:
        for job, batch in zip(jobs, batches):
            outputs = learner.predict(batch.images)
            found = {"index": torch.from_numpy(job.indices), **learner.task.predictions(outputs)}
            each = learner.task.scores(outputs, batch.targets) if labelled else {}
            scores.add(each, batch)
            if labelled:
                found |= {"target": batch.targets, "loss": each["loss"]}
            for name, values in found.items():
                pieces[name].append(values)  # still on the device, so the host does not wait
            kept += [row not in batch.skipped for row in range(len(job.indices))]
            bar.update()
    return {name: torch.cat(each).cpu().numpy()[kept] for name, each in pieces.items()}, scores


def join(shares: list[Columns]) -> Columns:
    """The ranks' rows, in the source's order. A rank may have had none."""
    columns = {name: np.concatenate([each[name] for each in shares if each]) for name in shares[0]}
    order = np.argsort(columns["index"])
    return {name: values[order] for name, values in columns.items()}
