"""Models, sources and loaders that report on, or upset, the run that they are in."""

import multiprocessing
import os
import random
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from feedline import world
from feedline.data.sources.folder import splits
from feedline.data.sources.index import Files
from feedline.processes import Worker
from models.small import SmallNet


class FailsOnRankOne(SmallNet):
    calls = 0

    def forward(self, images):
        self.calls += 1
        if os.environ["RANK"] == "1" and self.calls == 6:
            raise ZeroDivisionError("the first cause")
        return super().forward(images)


class CountsAllReduces(SmallNet):
    """Writes a line per forward pass in training: the collectives that came before it."""

    def forward(self, images):
        if self.training and dist.get_rank() == 0:
            with open("collectives.txt", "a") as file:
                print(dist.group.WORLD._get_sequence_number_for_group(), file=file)
        return super().forward(images)


class ReadsALoss(SmallNet):
    def forward(self, images):
        return super().forward(images) + 0 * images.sum().item()


class NanFromCall(SmallNet):
    def __init__(self, call, **options):
        super().__init__(**options)
        self.left = call

    def forward(self, images):
        self.left -= self.training
        return super().forward(images) * (float("nan") if self.left <= 0 else 1)


class Slow(SmallNet):
    """Each forward pass takes long enough for a test to act in the middle of a run."""

    def forward(self, images):
        if Path("run/metrics.jsonl").exists():  # and so not while the model is tried out
            Path("training" if self.training else "validating").touch()
        time.sleep(0.1)
        return super().forward(images)


class Heavy(SmallNet):
    """Its checkpoints take a while to write."""

    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("ballast", torch.zeros(2_000_000))


class CountingFiles(Files):
    """Logs every read by a worker, and so none of those that a rank makes to survey the data."""

    def read(self, index):
        if isinstance(multiprocessing.current_process(), Worker):
            with open("reads.txt", "a") as file:
                print(self.name(index), file=file)
        return super().read(index)


def counting_splits(**options):
    return {split: CountingFiles(**vars(files)) for split, files in splits(**options).items()}


def fails_on_last_rank(dataset, jobs, device, workers, **_):
    """A loader."""
    for number, job in enumerate(jobs):
        if number == 2 and world.rank() == world.size() - 1:
            raise ZeroDivisionError("a broken loader")
        yield dataset.make_on_cpu(job)


def dawdles(dataset, jobs, device, workers, **_):
    """A loader."""
    for job in jobs:
        time.sleep(0.6)
        yield dataset.make_on_cpu(job)


def dawdles_on_last_rank(dataset, jobs, device, workers, **_):
    """A loader."""
    for job in jobs:
        time.sleep(0.2 * (world.rank() == world.size() - 1))
        yield dataset.make_on_cpu(job)


def hangs_on_rank_zero(dataset, jobs, device, workers, **_):
    """A loader. It hangs once the run is past its warm-up."""
    for job in jobs:
        if job.split == "val" and Path("run/best.pt").exists() and world.rank() == 0:
            Path("hanging").touch()
            time.sleep(600)
        yield dataset.make_on_cpu(job).to(device)


class SlowBesideTheLoader(SmallNet):
    """It slows down after the warm-up and the steps that give the ceiling."""

    steps = 0

    def forward(self, images):
        self.steps += self.training
        time.sleep(0.8 if self.steps > 3 else 0.02)  # far more than a busy machine adds
        return super().forward(images)


class ReadsOnRankOne(SmallNet):
    def forward(self, images):
        return super().forward(images) + (0 * images.sum().item() if world.rank() else 0)


class DrawsInPython(SmallNet):
    def forward(self, images):
        return super().forward(images * random.random())


class DrawsOnTheCpu(SmallNet):
    def forward(self, images):
        return super().forward(images * torch.rand(()).item())


class CountsSteps(SmallNet):
    steps = 0

    def forward(self, images):
        self.steps += 1
        return super().forward(images) * min(self.steps / 1000, 1)


class RebindsABuffer(SmallNet):
    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("level", torch.zeros(()))

    def forward(self, images):
        self.level = 0.9 * self.level + 0.1 * images.mean()
        return super().forward(images - self.level)


def dawdles_at_first(dataset, jobs, device, workers, **_):
    """A loader that, like a cache, is slow only early on."""
    for number, batch in enumerate(list(map(dataset.make_on_cpu, jobs))):
        time.sleep(number == 3)
        yield batch


class AddsItsDraw(torch.nn.Module):
    """For augment=model. Its batch norm would change the images in training mode."""

    def __init__(self, channels):
        super().__init__()
        self.norm = torch.nn.BatchNorm2d(channels, eps=1e-12)

    def forward(self, images, draws):
        return self.norm(images) + draws[:, 0, None, None, None]


def to_features(channels):
    """For augment=model."""
    return torch.nn.Conv2d(channels, 5, 2, stride=2)


def flattens(channels):
    return torch.nn.Flatten()


class Noisy(SmallNet):
    def forward(self, images):
        return super().forward(images + torch.randn_like(images))


class Branches(SmallNet):
    def forward(self, images):
        return super().forward(images if images.mean() > 0 else -images)


class NeverReturns(Files):
    def read(self, index):
        if Path("run/metrics.jsonl").exists() and self.name(index).endswith("train/bee/004.jpg"):
            time.sleep(600)
        return super().read(index)


def splits_that_hang(**options):
    return {split: NeverReturns(**vars(files)) for split, files in splits(**options).items()}


def slow_to_index(**options):
    time.sleep(5)
    return splits(**options)


def fewer_on_rank_one(**options):
    sources = splits(**options)
    train = sources["train"]
    return sources | {"train": train.subset(np.arange(len(train)) >= world.rank())}


class RandomFiles(Files):
    def read(self, index):
        return torch.randint(256, (3, 20, 20), dtype=torch.uint8), 0


def random_splits(**options):
    return {split: RandomFiles(**vars(files)) for split, files in splits(**options).items()}


def ignores_classes(classes, **options):
    return splits(classes=None, **options)


class HangsOnRankOne(SmallNet):
    def forward(self, images):
        while world.rank() == 1 and Path("hang").exists():
            time.sleep(1)
        return super().forward(images)


class Buggy(SmallNet):
    def forward(self, images):
        return super().forward(images[[][0]])


def for_one_size(channels, outputs, **_):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(channels * 16 * 16, outputs))


def ignores_outputs(channels, **_):
    return SmallNet(channels, 7)


class Homemade(torch.optim.Optimizer):
    """It keeps Python numbers for its state, in both of the usual places, and has two rates."""

    def __init__(self, groups, lr, **_):
        first, *rest = groups[0]["params"]
        super().__init__([{"params": [first], "lr": 0.0}, {"params": rest}], {"lr": lr, "k": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            for weight in group["params"]:
                norms = self.state[weight].setdefault("norms", [])
                norms.append(weight.grad.norm().item())
                weight -= group["lr"] * weight.grad / (1 + sum(norms) + group["k"])


def albumentations():
    import albumentations as A

    return A.Compose([A.RandomBrightnessContrast(p=1), A.CoarseDropout(p=1)])


def hugging_face(folder):
    import datasets

    return datasets.load_from_disk(folder)


def leave_all_to_the_gpu(_bulk, _job, files, _due):
    """In place of Bulk.offer_to_cores, whose answer depends on timing."""
    return [], files.rows["index"].tolist()
