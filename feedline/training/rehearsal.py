"""Training steps on random data, which are undone afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from feedline import world
from feedline.augment.stages import Augment
from feedline.data.batch import Batch
from feedline.data.plan import Job
from feedline.training.learner import Learner, Step
from feedline.training.tasks import Task


@contextmanager
def rehearsal(learner: Learner) -> Iterator[Batch]:
    """Steps taken in this block are undone at its end. It gives a random batch for them."""
    before = learner.state_dict()
    size = learner.cfg.batch_size // world.size(), *learner.shape
    batch = random_batch(size, learner.task, learner.augment, learner.device)
    try:
        yield batch._replace(images=batch.images.contiguous(memory_format=learner.layout))
    finally:
        learner.load_state_dict(before)


def random_batch(
    size: tuple[int, ...], task: Task, augment: Augment, device: torch.device
) -> Batch:
    batch = Batch(torch.randn(size, device=device), task.random_targets(size[0]).to(device), {})
    return augment(batch, Job("train", 0, np.arange(size[0])))


def warm_up(learner: Learner, train_step: Step) -> None:
    """Take a few steps, and undo them.

    Compilation, cuDNN's search for kernels and any lack of memory then come before the clock and
    the loader start. And DDP settles its buckets, which it regroups after its first step: a resumed
    run would otherwise add up its first gradients in another order than an unbroken one.
    """
    with rehearsal(learner) as batch:
        for _ in range(3 if learner.device.type == "cuda" else min(world.size(), 2)):
            train_step(learner, batch, 1)
