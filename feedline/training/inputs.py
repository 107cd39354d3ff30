"""From the configuration to the data set, its augmentation and the plan."""

import inspect
import traceback
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from omegaconf import DictConfig
from pydantic import Field

from feedline import keys, world
from feedline.checkpoints import storage
from feedline.config.nodes import instantiate, plain, target_of, updated
from feedline.config.start import INFERENCE, StartingPoint
from feedline.data.augment import Augment, AugmentOptions
from feedline.data.augment.frozen import Frozen
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.plan import Plan
from feedline.data.sources import Source, as_source
from feedline.data.sources.index import few
from feedline.errors import UserError, message_of
from feedline.logs import log
from feedline.training import inventory
from feedline.training.acceleration import MixedPrecision

NOT_FOR_THE_SOURCE = "on_error", "image_size", "max_side", "background", "max_value", "max_skipped"


def make_dataset(
    cfg: DictConfig, start: StartingPoint, sources: dict[str, Source] | None = None
) -> Dataset:
    keys, sources = cfg.augment, sources or make_sources(cfg, start)
    dataset = Dataset(
        sources,
        crops={"train": instantiate(keys.train), "val": instantiate(keys.val)},
        image_size=cfg.image_size,
        val_image_size=cfg.val_image_size,
        interpolation=keys.interpolation,
        seed=cfg.seed,
        on_error=cfg.data.on_error,
        mean=plain(keys)["mean"],
        std=plain(keys)["std"],
        rgb_statistics=start.statistics,
        max_side=cfg.data.max_side,
        background=plain(cfg.data)["background"],
        max_value=cfg.data.max_value,
        transform=instantiate(keys.transform) if keys.transform and cfg.mode == "train" else None,
        views=plain(keys).get("views") if cfg.mode == "train" else None,
        target_scale=start.target_scale or target_scale(sources.get("train")),
        strict_scale=not (start.trained or start.resumed),  # those keep what they had
        scoring=cfg.mode != "train",
    )
    if cfg.mode != "export":
        inventory.compare_ranks(dataset, cfg.data.root)
        inventory.announce(dataset, cfg.balance)
    if cfg.mode != "export" and not start.settles_range:
        inventory.check_range(dataset)
    return dataset


def with_data_defaults(cfg: DictConfig, dataset: Dataset, device: torch.device) -> DictConfig:
    """The keys that only the data can settle: how it is read, its normalisation, loader=auto."""
    inferred = getattr(dataset.info.source, "inferred", {})
    changes = {f"data.{key}": value for key, value in inferred.items() if key in cfg.data}
    changes |= {"augment.mean": dataset.mean, "augment.std": dataset.std}
    return updated(
        cfg, changes | {"loader": plain(chosen_loader(cfg, cfg.loader, dataset, device))}
    )


def chosen_loader(
    cfg: DictConfig, loader: DictConfig, dataset: Dataset, device: torch.device
) -> DictConfig:
    if loader.get("_target_"):
        return loader
    from feedline.config.nodes import loader_named
    from feedline.data import stream

    room = stream.cache_room(world.local_size()) if cfg.mode == "train" else 0  # a single pass
    name = world.from_rank_zero(lambda: stream.suited(dataset, device, room))
    log.info(f"Chose loader={name}.")
    keys = {key: value for key, value in plain(loader).items() if key != "_target_"} | {
        "name": name
    }
    return loader_named(DictConfig(keys), cfg)


def make_augment(cfg: DictConfig, dataset: Dataset, amp: MixedPrecision) -> Augment:
    keys = plain(cfg.augment)
    options = AugmentOptions(
        **{name: keys[name] for name in keys.keys() & AugmentOptions.model_fields}
    )
    layout = torch.channels_last if cfg.channels_last else torch.contiguous_format
    frozen = cfg.augment.model
    last_stages = {"model": make_frozen(frozen, dataset.shape, amp)} if frozen else {}
    return Augment(dataset, amp.device, options, layout, last_stages)


def target_scale(source: Source | None) -> tuple[list[float], list[float]] | None:
    """The mean and the standard deviation of a table's numbers, which may be in any unit."""
    values = getattr(source, "labels", None)
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
        return None
    deviations = values.std(axis=0, dtype=float)
    return values.mean(axis=0, dtype=float).tolist(), np.where(deviations, deviations, 1).tolist()


def make_sources(cfg: DictConfig, start: StartingPoint) -> dict[str, Source]:
    classes = classes_of(cfg, start)
    if (is_url := "://" in cfg.data.root) and "cache_dir" not in cfg.data:
        raise UserError("data.root may be a URL only for data=shards and data=parquet.")
    root = cfg.data.root if is_url else Path(cfg.data.root)
    options = {"root": root, "classes": classes, "training": cfg.mode not in INFERENCE}
    takes_encoding = "encoding" in signature(target_of(cfg.data)).parameters
    without = NOT_FOR_THE_SOURCE if takes_encoding else (*NOT_FOR_THE_SOURCE, "encoding")
    try:
        sources = instantiate(cfg.data, without=without, **options)
    except OSError as error:
        raise UserError(f"Cannot open the data: {error}") from error
    for split, source in sources.items():  # a source of the user's own may have overlooked these
        sources[split] = source = as_source(source)
        classes = classes or source.classes
        if not len(source):
            raise UserError(f"{cfg.data._target_} found no {split} samples in {root}.")
        if source.classes != classes:
            raise UserError(
                f"The {split} source has the classes [{few(source.classes)}], and must have "
                f"[{few(classes)}], in that order. {cfg.data._target_} should follow `classes`."
            )
    return sources


def classes_of(cfg: DictConfig, start: StartingPoint) -> list[str] | None:
    """Those that the data must follow, if any."""
    if start.classes is not None or not cfg.data.classes:
        return start.classes
    from feedline.data.sources.classes import read_classes

    return read_classes(Path(cfg.data.classes), cfg.data.get("encoding"))


def make_plan(cfg: DictConfig, dataset: Dataset) -> Plan:
    world_size = world.size()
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
    fields = sizes.get("train", 0), sizes["val"], cfg.batch_size, cfg.seed, world.rank(), world_size
    plan = Plan(*fields)
    if cfg.balance == "sampling" and "train" in sizes:
        from feedline.data.balance import BalancedPlan, labels_of

        plan = BalancedPlan(*fields, labels=labels_of(dataset))
    steps = cfg.epochs * plan.steps_per_epoch
    every = cfg.validate_every or max(plan.steps_per_epoch, 1)
    return replace(plan, last_step=min(steps, cfg.max_steps or steps), validate_every=every)


class FrozenKeys(keys.Keys):
    weights: keys.Text | None = None
    draws: Annotated[int, Field(ge=0, le=1_000_000)] = 0
    on_validation: bool = Field(False, alias="validate")


def make_frozen(node: DictConfig, shape: tuple[int, ...], amp: MixedPrecision) -> Frozen:
    keys.check(FrozenKeys, plain(node), "augment.model")
    draws = node.get("draws", 0)
    torch.default_generator.manual_seed(0)  # so that, without weights, it is the same in every run
    network = instantiate(node, channels=shape[0], without=("weights", "draws", "validate"))
    try:
        inspect.signature(network.forward).bind("images", *["draws"] * bool(draws))
    except TypeError:
        raise UserError(
            f"With augment.model.draws={draws}, {node._target_} needs "
            f"forward(images{', draws' * bool(draws)})."
        ) from None
    if path := node.get("weights"):
        try:
            network.load_state_dict(storage.read(Path(path)))
        except (RuntimeError, TypeError) as error:
            raise UserError(f"{path} is not a state dict of {node._target_}.\n{error}") from error
    stage = Frozen(network.to(amp.device), amp.autocast, draws, bool(node.get("validate")))
    try_out(stage, shape, amp.device)
    return stage


def try_out(stage: Frozen, shape: tuple[int, ...], device: torch.device) -> None:
    images = torch.zeros(2, *shape, device=device)
    try:
        stage(Batch(images, images.new_zeros(2), {}), np.zeros((2, stage.draws)))
    except RuntimeError as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"augment.model fails on images of {list(shape)} with draws={stage.draws}. Check its "
            f"keys, and image_size.\n{message_of(error)} ({place.filename}:{place.lineno})"
        ) from error
