"""From the configuration to the data set, the plan and a running loader."""

import gc
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from omegaconf import DictConfig

from feedline import heartbeat, machine
from feedline.config.nodes import instantiate, plain
from feedline.config.pretrained import INFERENCE, checkpoint_in_use, pretrained_cfg, run_in_progress
from feedline.data.balance import BalancedPlan, labels_of
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.feed import feed
from feedline.data.images.normalise import check_scale
from feedline.data.plan import Job, Plan
from feedline.data.sources import Source, unlabelled
from feedline.data.sources.layout import few, read_classes
from feedline.data.workers import MOST_WORKERS
from feedline.errors import UserError
from feedline.training import inventory
from feedline.training.learner import Learner

NOT_FOR_THE_SOURCE = "on_error", "image_size", "max_side", "background", "max_value", "max_skipped"


def make_dataset(cfg: DictConfig, sources: dict[str, Source] | None = None) -> Dataset:
    keys, sources, expected = cfg.augment, sources or make_sources(cfg), pretrained_cfg(cfg)
    dataset = Dataset(
        sources,
        crops={"train": instantiate(keys.train), "val": instantiate(keys.val)},
        image_size=cfg.image_size,
        val_image_size=cfg.val_image_size,
        interpolation=keys.interpolation,
        seed=cfg.seed,
        skip_bad=cfg.data.on_error == "skip",
        mean=plain(keys)["mean"],
        std=plain(keys)["std"],
        rgb_statistics=expected.statistics,
        max_side=cfg.data.max_side,
        background=plain(cfg.data)["background"],
        max_value=cfg.data.max_value,
        transform=instantiate(keys.transform) if keys.transform and cfg.mode == "train" else None,
        target_scale=expected.target_scale or target_scale(sources.get("train")),
    )
    if not checkpoint_in_use(cfg) and not run_in_progress(cfg):  # those keep what they had
        check_scale(dataset.dtype, dataset.mean, dataset.std)
    if cfg.mode != "export":
        inventory.compare_ranks(dataset, cfg.data.root)
        inventory.announce(dataset, cfg.balance)
    return dataset


def target_scale(source: Source | None) -> tuple[list[float], list[float]] | None:
    """The mean and the standard deviation of a table's numbers, which may be in any unit."""
    values = getattr(source, "labels", None)
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
        return None
    deviations = values.std(axis=0, dtype=float)
    return values.mean(axis=0, dtype=float).tolist(), np.where(deviations, deviations, 1).tolist()


def make_sources(cfg: DictConfig) -> dict[str, Source]:
    expected = pretrained_cfg(cfg)
    root, classes = Path(cfg.data.root), expected.classes
    if classes is None and cfg.data.classes:
        classes = read_classes(Path(cfg.data.classes))
    is_url = "://" in cfg.data.root and cfg.mode != "export"
    if is_url and ("cache_dir" not in cfg.data or cfg.mode == "predict"):
        raise UserError("data.root may be a URL only for data=shards and data=parquet.")
    no_target = torch.zeros(expected.float_targets) if expected.float_targets else 0
    try:
        if cfg.mode == "export":
            image = torch.zeros(expected.shape or (3, 1, 1), dtype=getattr(torch, expected.dtype))
            return {"val": unlabelled.Blank(image, no_target, classes or [])}
        if cfg.mode == "predict":
            tensors, key = "image_key" in cfg.data, cfg.data.get("image_key")
            return {"val": unlabelled.in_folder(root, no_target, classes or [], tensors, key)}
        options = {
            "root": cfg.data.root if is_url else root,
            "classes": classes,
            "training": cfg.mode not in INFERENCE,
        }
        sources = instantiate(cfg.data, without=NOT_FOR_THE_SOURCE, **options)
    except OSError as error:
        raise UserError(f"Cannot open the data: {error}") from error
    for split, source in sources.items():  # a source of the user's own may have overlooked these
        classes = classes or source.classes
        if not len(source):
            raise UserError(f"{cfg.data._target_} found no {split} samples in {root}.")
        if source.classes != classes:
            raise UserError(
                f"The {split} source has the classes [{few(source.classes)}], and must have "
                f"[{few(classes)}], in that order. {cfg.data._target_} should follow `classes`."
            )
    return sources


def make_plan(cfg: DictConfig, dataset: Dataset, rank: int, world_size: int) -> Plan:
    sizes = {split: len(source) for split, source in dataset.sources.items()}
    if cfg.batch_size % (parts := world_size * cfg.accumulate):
        raise UserError(
            f"batch_size={cfg.batch_size} cannot be shared equally by {world_size} rank(s) with "
            f"accumulate={cfg.accumulate}. Use a multiple of {parts}."
        )
    if "train" in sizes and sizes["train"] < cfg.batch_size:
        raise UserError(
            f"There are {sizes['train']} training samples, fewer than one batch of "
            f"{cfg.batch_size}. Lower batch_size."
        )
    fields = sizes.get("train", 0), sizes["val"], cfg.batch_size, cfg.seed, rank, world_size
    if cfg.balance == "sampling" and "train" in sizes:
        return BalancedPlan(*fields, labels_of(dataset))
    return Plan(*fields)


def last_step(cfg: DictConfig, plan: Plan) -> int:
    steps = cfg.epochs * plan.steps_per_epoch
    return min(steps, cfg.max_steps or steps)


def workers_of(loader: DictConfig) -> int:
    return min(machine.cores_per_rank(), MOST_WORKERS) if loader.workers is None else loader.workers


@contextmanager
def start_loader(
    loader: DictConfig, dataset: Dataset, jobs: Iterator[Job], learner: Learner
) -> Iterator[Iterator[Batch]]:
    """The loader's batches, augmented. The end of the block stops its threads and workers."""
    load = partial(instantiate, loader, workers=workers_of(loader), without=("name",))
    gc.freeze()  # a full collection would walk all of PyTorch's objects, and stall the loop
    try:
        batches = feed(load, dataset, jobs, learner.device, learner.augment)
        with closing(batches), heartbeat.expecting_beats():
            yield batches
    finally:
        gc.unfreeze()
