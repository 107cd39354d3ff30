"""Races the loaders through the training step of train.py.

    python bench.py data=folder data.root=PATH model=resnet50 'loaders=[pinned,gpu_decode]'

conf/bench.yaml lists the keys that it adds to those of train.py.
"""

from statistics import harmonic_mean
from typing import Any

import torch
from omegaconf import DictConfig

from feedline import machine, world
from feedline.benchmark import race, report
from feedline.benchmark.handicaps import restart_with_slow_open
from feedline.benchmark.timing import Workload
from feedline.commands import run_command
from feedline.config.start import StartingPoint
from feedline.graphs import GRAPHS
from feedline.logs import log
from feedline.run.folder import claim_for_results
from train import train_step, wrap


def bench(cfg: DictConfig, start: StartingPoint, device: torch.device) -> None:
    """Time the ceiling and each loader, on this rank."""
    loaders = race.entrants(cfg)
    workload = Workload(cfg, start, device, wrap, train_step)
    workload.warm_up()
    model = cfg.model.get("name", type(workload.network).__name__)
    title = (
        f"{model}{', compiled' * workload.cfg.compile}{', CUDA graph' * bool(GRAPHS)}, "
        f"batch {cfg.batch_size}, {workload.dataset.shape[1]} px, {workload.amp.name}. "
        f"{world.size()} rank(s) on {machine.name_of(device)}, {machine.cores()} cores"
        + ", no JPEG engines" * (not cfg.engines)
        + f", {cfg.latency_ms} ms to open a file" * bool(cfg.latency_ms)
    )
    results: dict[str, Any] = {"title": title, "torch": str(torch.__version__), "rows": {}}

    def record(ceilings: list[float]) -> None:
        results.update(ceiling=harmonic_mean(ceilings), ceiling_repeats=ceilings)
        if world.rank() == 0:
            report.save(results, run_dir)

    with claim_for_results(workload.cfg, "bench.json", "bench.png") as run_dir:
        log.info("Timing the ceiling.")
        ceilings = race.time_ceiling(workload)
        for name, loader in loaders.items():
            log.info(f"Timing {name}.")
            results["rows"][name] = race.row_for(workload, loader)
            record(ceilings)  # after each row, so that a crash loses only the rest
        record(ceilings + race.time_ceiling(workload))  # again: a GPU slows down as it warms up

        if world.rank() == 0:
            report.save_chart(results, run_dir / "bench.png")
            log.info(f"\n{title}\n{report.table(results)}\n\nResults are in {run_dir}")


def main() -> None:
    restart_with_slow_open()
    run_command(bench, name="bench")


if __name__ == "__main__":
    main()
