"""Races the loaders through the training step of train.py.

    python bench.py data=folder data.root=PATH model=resnet50 'loaders=[pinned,gpu_decode]'

conf/bench.yaml lists the keys that it adds to those of train.py.
"""

from statistics import harmonic_mean
from typing import Any

import torch
from omegaconf import DictConfig

from feedline import machine, world
from feedline.benchmark import report
from feedline.benchmark.race import Race, entrants
from feedline.errors import UserError
from feedline.notes import log
from feedline.runtime import config, folder, setup
from feedline.runtime.launch import launch
from train import train_step


def bench(cfg: DictConfig, device: torch.device) -> None:
    """What each rank runs."""
    for key, least in {"steps": 1, "repeats": 1, "warmup_steps": 1, "alone_steps": 0}.items():
        config.check_number(key, cfg[key], int, least)
    if cfg.mode != "train":
        raise UserError(f"bench.py times training. For mode={cfg.mode}, use train.py.")
    loaders = entrants(cfg)
    dataset, plan, learner = setup.assemble(cfg, device)
    take_step = setup.prepare_step(learner, train_step)
    title = (
        f"{cfg.model.get('name', 'small')}{', compiled' * cfg.compile}"
        f"{', CUDA graph' * learner.graphed}, batch "
        f"{cfg.batch_size}, {dataset.shape[1]} px, {learner.precision}. {world.size()} rank(s) on "
        f"{machine.name_of(device)}, {machine.cores()} cores"
    )
    results: dict[str, Any] = {"title": title, "torch": str(torch.__version__), "rows": {}}

    def record(ceilings: list[float]) -> None:
        results.update(ceiling=harmonic_mean(ceilings), ceiling_repeats=ceilings)
        if world.rank() == 0:
            report.save(results, run_dir)

    with folder.claim_for_results(cfg) as run_dir:
        race = Race(cfg, dataset, plan, learner, take_step)
        ceilings = race.ceiling()
        for name, loader in loaders.items():
            log.info(f"Timing {name}.")
            results["rows"][name] = race.row(loader)
            record(ceilings)  # after each row, so that a crash loses only the rest
        record(ceilings + race.ceiling())  # again: a GPU slows down as it warms up

        if world.rank() == 0:
            report.chart(results, run_dir / "bench.png")
            log.info(f"\n{title}\n{report.table(results)}\n\nResults are in {run_dir}")


def main() -> None:
    launch(bench, "bench")


if __name__ == "__main__":
    main()
