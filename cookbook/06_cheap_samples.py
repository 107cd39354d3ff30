"""Why does my pinned copy wait for the last step, and why are no workers faster than twelve?

Two causes, one at a time: first the stream, with batches that are ready; then the workers.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cookbook import lab, rig
from feedline.data.batch import Batch

BATCH, SHAPE, WORKERS = lab.size((16, (1, 512, 512), 12), (4, (1, 32, 32), 1))
COSTS_MS: list[float] = lab.size([0, 0.25, 0.5, 1, 4], [0])
Example = dict[str, Tensor]


def to_device(batch: Example) -> Batch:
    images, targets = (batch[key].to(lab.DEVICE, non_blocking=True) for key in ("image", "target"))
    return Batch(images, targets, {})


def on_compute_stream(batch: Example) -> Iterator[Batch]:
    while True:
        yield to_device(batch)


def on_side_stream(batch: Example) -> Iterator[Batch]:
    compute, side = torch.cuda.current_stream(), torch.cuda.Stream()
    while True:
        with torch.cuda.stream(side):
            moved = to_device(batch)
        compute.wait_stream(side)
        moved.images.record_stream(compute)
        moved.targets.record_stream(compute)
        yield moved


def streams(bench: rig.Rig) -> None:
    pinned = {"image": torch.rand(BATCH, *SHAPE), "target": torch.rand(BATCH, 1)}
    pinned = {key: tensor.pin_memory() for key, tensor in pinned.items()}
    lab.table("Cause 1: the stream", "The copy is", "Samples/s", "GPU's wait per step, ms")
    for copies in on_compute_stream, on_side_stream:
        with bench.fed_by(copies(pinned)) as watch:
            speed, (rate, wait) = rig.speed(watch), watch.run(64)
        lab.row(f"`{copies.__name__}`", speed, f"{1000 * wait * BATCH / rate:.2f}")
    lab.row("The ceiling", bench.ceiling(), "")


class Examples(Dataset):
    """Images that are already in memory, and take `cost_ms` of CPU time each to prepare."""

    def __init__(self, cost_ms: float, device: torch.device | str) -> None:
        self.images, self.cost_ms, self.device = torch.rand(4 * BATCH, *SHAPE), cost_ms, device

    def __getitem__(self, index: int) -> Example:
        done = time.perf_counter() + self.cost_ms / 1000
        while time.perf_counter() < done:
            pass
        image = self.images[index % len(self.images)]
        return {"image": image.to(self.device), "target": torch.ones(1).to(self.device)}


def speeds(bench: rig.Rig, examples: Examples, workers: int) -> list[lab.Speed]:
    """In training, and alone."""
    options = {"sampler": range(sys.maxsize), "num_workers": workers, "pin_memory": workers > 0}
    loader = DataLoader(examples, BATCH, **options)  # type: ignore[arg-type]
    with bench.fed_by(map(to_device, loader)) as watch:
        return [rig.speed(watch, 2 * workers or 8, train) for train in (True, False)]


def crossover(bench: rig.Rig) -> None:
    headings = "`.to` in `__getitem__`", "Alone", f"{WORKERS} workers, pinned", "Alone"
    lab.table("Cause 2: the workers, in samples/s", "CPU ms per sample", *headings)
    for cost in COSTS_MS:
        without = speeds(bench, Examples(cost, lab.DEVICE), workers=0)
        lab.row(cost, *without, *speeds(bench, Examples(cost, "cpu"), WORKERS))


if __name__ == "__main__":
    lab.introduce(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        keys = rig.write_examples(Path(scratch), 4 * BATCH, SHAPE)
        bench = rig.Rig(*keys, "model=resnet18", "optim.lr=0", f"batch_size={BATCH}")
        if lab.has_gpu_for("both causes, since each is about the copy to the GPU"):
            streams(bench)
            crossover(bench)
        else:
            speeds(bench, Examples(0, "cpu"), WORKERS)
            print("The dict batches feed the training step on the CPU too.")
