"""mode=check: decodes every sample, and reports. It writes nothing."""

from collections import Counter
from functools import partial

import numpy as np
import torch
from omegaconf import DictConfig

from feedline import world
from feedline.config.nodes import updated
from feedline.data.background import thread_pool
from feedline.data.dataset import Dataset
from feedline.data.plan import Job
from feedline.errors import UserError
from feedline.logs import log
from feedline.training.inputs import make_dataset, workers_of


def run(cfg: DictConfig, device: torch.device) -> None:
    dataset = make_dataset(
        updated(cfg, {"data.index_dir": None} if "index_dir" in cfg.data else {})
    )
    counts: dict[str, Counter[str]] = {}
    faults = []
    with thread_pool(workers_of(cfg.loader)) as pool:
        for split, source in dataset.sources.items():
            log.info(f"Reading the {len(source):,} samples of {split}.")
            share = Job(split, 0, np.arange(world.rank(), len(source), world.size()))
            counts[split] = Counter()
            mine = list(pool.map(partial(inspect, dataset), share.parts(256)))
            for results in world.gather(mine):
                for good, bad in results:
                    counts[split].update(good)
                    faults += bad

    names = dataset.classes or ["(regression)"]
    width = max(map(len, ["class", *names]))
    log.info("class".ljust(width) + "".join(f"{split:>10}" for split in counts))
    for name in names:
        log.info(name.ljust(width) + "".join(f"{count[name]:>10,}" for count in counts.values()))
    for fault in sorted(faults):
        log.info(f"Bad: {fault}")
    world.gather(None)  # rank 0 has printed it all
    if faults:
        raise UserError(
            f"{len(faults):,} bad file(s), listed above. Mend or remove them, or, for those that "
            "cannot be read, pass data.on_error=skip."
        )
    log.info("Every sample can be read.")


def inspect(dataset: Dataset, job: Job) -> tuple[Counter[str], list[str]]:
    """The count of good samples by class, and a line for each bad one."""
    good, bad = Counter[str](), []
    for index in job.indices.tolist():
        try:
            target = dataset.read(job.split, index).target
            good[dataset.classes[target] if dataset.classes else "(regression)"] += 1
        except UserError as error:  # it names the file itself
            bad.append(str(error).splitlines()[0])
        except Exception as error:
            bad.append(f"{dataset.sources[job.split].name(index)}: {error}")
    return good, bad
