"""From the configuration to the data, the plan, the learner and the loader."""

import gc
import multiprocessing
import traceback
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import tee

import torch
from omegaconf import DictConfig

from feedline import machine, world
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.plan import Job, Plan
from feedline.data.workers import end_workers
from feedline.errors import UserError
from feedline.notes import log
from feedline.runtime import graph, resume
from feedline.runtime.config import build
from feedline.runtime.inputs import make_dataset
from feedline.runtime.learner import Learner, Step
from feedline.runtime.origin import find_origin
from feedline.runtime.schedule import Schedule

MOST_WORKERS = 16  # by default. More would rarely help, and each holds batches in memory


def assemble(cfg: DictConfig, device: torch.device) -> tuple[Dataset, Plan, Learner]:
    origin = find_origin(cfg)
    resume.keep_max_side(cfg)
    dataset = make_dataset(cfg, origin)
    plan = make_plan(cfg, dataset)
    schedule = Schedule(cfg.optim.lr, plan.steps_per_epoch, cfg.epochs, **cfg.schedule)
    learner = Learner(cfg, dataset, origin, schedule, device)
    if cfg.mode != "export":
        sizes = " and ".join(f"{len(each):,} {split}" for split, each in dataset.sources.items())
        task = f"{len(dataset.classes)} classes" if dataset.classes else "float targets"
        log.info(f"{sizes if plan.train_size else sizes.removesuffix(' val')} samples; {task}.")
        log.info(f"{world.size()} rank(s) on {machine.name_of(device)}, in {learner.precision}.")
        if dataset.max_side and dataset.decoded_bytes < dataset.full_bytes:
            log.info(f"Larger images are shrunk to data.max_side={dataset.max_side} pixels.")
    if cfg.compile and cfg.mode == "train":
        log.info("The model will be compiled, which can take a minute or two.")
    return dataset, plan, learner


def make_plan(cfg: DictConfig, dataset: Dataset) -> Plan:
    sizes = {split: len(source) for split, source in dataset.sources.items()}
    if cfg.batch_size % (parts := world.size() * cfg.accumulate):
        raise UserError(
            f"batch_size={cfg.batch_size} cannot be shared equally by {world.size()} rank(s) with "
            f"accumulate={cfg.accumulate}. Use a multiple of {parts}."
        )
    if "train" in sizes and sizes["train"] < cfg.batch_size:
        raise UserError(
            f"There are {sizes['train']} training samples, fewer than one batch of "
            f"{cfg.batch_size}. Lower batch_size."
        )
    ranks = world.rank(), world.size()
    return Plan(sizes.get("train", 0), sizes["val"], cfg.batch_size, cfg.seed, *ranks)


def prepare_step(learner: Learner, train_step: Step) -> Step:
    """`train_step`, warmed up; or, with cuda_graph, a replay of it."""
    warm_up(learner, train_step)
    return graph.record_if_safe(learner, train_step)


def warm_up(learner: Learner, train_step: Step) -> None:
    """Take a few steps on random data, and undo them.

    Compilation, cuDNN's search for kernels and any lack of memory then come before the clock and
    the loader start. And DDP settles its buckets, which it regroups after its first step: a resumed
    run would otherwise add up its first gradients in another order than an unbroken one.
    """
    with learner.rehearsal() as batch:
        for _ in range(3 if learner.device.type == "cuda" else min(world.size(), 2)):
            train_step(learner, batch, 1)


def last_step(cfg: DictConfig, plan: Plan) -> int:
    steps = cfg.epochs * plan.steps_per_epoch
    return min(steps, cfg.max_steps or steps)


def workers_of(loader: DictConfig) -> int:
    return min(machine.cores_per_rank(), MOST_WORKERS) if loader.workers is None else loader.workers


def start_loader(
    loader: DictConfig, dataset: Dataset, jobs: Iterator[Job], learner: Learner
) -> closing[Generator[Batch, None, None]]:
    """The loader's batches, augmented, for a `with` block whose end stops threads and workers."""

    # A DataLoader stops its workers once nothing refers to it. So no variable holds the loader's
    # generator (on Python 3.12.3, closing one frees nothing), and the frames that an error passed
    # through are emptied.
    def batches() -> Generator[Batch, None, None]:
        workers, others = workers_of(loader), multiprocessing.active_children()
        gc.freeze()  # a full collection would walk all of PyTorch's objects, and stall the loop
        ahead, behind = tee(jobs)  # the loader takes a job some time before its batch arrives
        try:
            load = partial(build, loader, workers=workers, without=("name",))
            yield from map(learner.augment, load(dataset, ahead, learner.device), behind)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            gc.unfreeze()
            end_workers(spare=others)

    return closing(batches())
