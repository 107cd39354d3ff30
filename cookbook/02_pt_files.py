"""One .pt file per example: CUDA tensors and no workers, or CPU tensors and workers?

Each way feeds the same ResNet-18 step, with small examples and with large ones.
"""

import io
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler

from cookbook import lab, rig
from feedline import machine
from feedline.data.batch import Batch

WORKERS = lab.size(min(machine.cores(), 12), 1)


class Files(Dataset):
    def __init__(self, root: Path) -> None:
        self.paths = sorted(root.glob("train/*.pt"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return torch.load(self.paths[index])


def batches(root: Path, batch_size: int, workers: int) -> Iterator[Batch]:
    sampler = RandomSampler(files := Files(root), num_samples=sys.maxsize)
    loader = DataLoader(
        files, batch_size, sampler=sampler, num_workers=workers, pin_memory=workers > 0
    )
    for images, targets in loader:  # .to() does nothing to a tensor that is already there
        yield Batch(
            images.to(lab.DEVICE, non_blocking=True), targets.to(lab.DEVICE, non_blocking=True), {}
        )


def race(folder: Path, shape: tuple[int, ...], batch_size: int) -> None:
    count = batch_size * lab.size(16, 2)
    rig.write_examples(folder / "cuda", count, shape, lab.DEVICE)
    keys = rig.write_examples(folder / "cpu", count, shape)
    bench = rig.Rig(*keys, "model=resnet18", "optim.lr=0", f"batch_size={batch_size}")
    lab.table(f"Examples of {list(shape)} in batches of {batch_size}", "", "Examples/s")
    for saved_on, workers in ("cuda", 0), ("cpu", 0), ("cpu", WORKERS):
        with bench.fed_by(batches(folder / saved_on, batch_size, workers)) as watch:
            lab.row(
                f"{saved_on.upper()} files, {workers} workers", rig.speed(watch, 2 * workers or 8)
            )
        del watch  # and with it the workers
    for name in "pinned", "resident":
        with bench.loader(name, workers=WORKERS) as watch:
            lab.row(f"`loader={name}`", rig.speed(watch, 2 * WORKERS))
    lab.row("The ceiling", bench.ceiling())


def saved(tensor: Tensor) -> io.BytesIO:
    torch.save(tensor, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


if __name__ == "__main__":
    lab.introduce(__doc__)
    lab.table("Saving one example of 1,000", "Saved", "Bytes")
    everything = torch.rand(1000, 3, 32, 32)
    lab.row("`examples[0]`", f"{len(saved(everything[0]).getvalue()):,}")
    lab.row("`examples[0].clone()`", f"{len(saved(everything[0].clone()).getvalue()):,}")

    if lab.has_gpu_for("where a CUDA file loads, and the races"):
        last = torch.ones(1, device=f"cuda:{torch.cuda.device_count() - 1}")
        lab.table(f"Loading a tensor saved on {last.device}", "`map_location`", "It arrives on")
        for place in None, "cpu":
            lab.row(f"`{place!r}`", torch.load(saved(last), map_location=place).device)

        with tempfile.TemporaryDirectory() as scratch:
            race(Path(scratch, "small"), (3, 32, 32), lab.size(128, 8))
            race(Path(scratch, "large"), (1, 512, 512), lab.size(16, 2))
