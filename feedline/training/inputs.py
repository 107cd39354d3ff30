"""From the `data`, `augment` and `loader` keys to the loaders."""

import inspect
import math
import traceback
from dataclasses import replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from omegaconf import DictConfig
from pydantic import Field
from torch import nn

from feedline import keys, machine, world
from feedline.checkpoints import storage
from feedline.config.nodes import instantiate, loader_named, plain, target_of, updated
from feedline.config.schema import INFERENCE
from feedline.config.start import StartingPoint
from feedline.data.augment import AugmentOptions, Stage
from feedline.data.batch import Batch
from feedline.data.cache import HostMemory
from feedline.data.choice import cache_repays, cache_room, choose_strategy
from feedline.data.dataset import Dataset
from feedline.data.feed import Feed, Load
from feedline.data.loader import Loader
from feedline.data.plan import Plan
from feedline.data.samplers import BalancedSampler, Orders
from feedline.data.seeding import seeded
from feedline.data.sources import Source
from feedline.data.sources.classes import read_classes
from feedline.data.sources.index import few
from feedline.data.sources.splits import Splits, as_splits
from feedline.data.workers import MOST_WORKERS
from feedline.errors import UserError, message_of
from feedline.training import inventory
from feedline.training.acceleration import MixedPrecision

NOT_FOR_THE_SOURCE = "on_error", "image_size", "max_side", "background", "max_value", "max_skipped"


def make_loaders(
    cfg: DictConfig, start: StartingPoint, device: torch.device
) -> tuple[Loader, Loader]:
    """Make the training and the validation loader, which share their workers and any cache.

    All ranks call this together. The loaders themselves never wait for another rank.
    """
    feed = make_feed(cfg, make_dataset(cfg, start), device)
    feed.step = start.resumed["step"] if start.resumed else 0
    return Loader.from_feed(feed, "train"), Loader.from_feed(feed, "val")


def choose_loader(cfg: DictConfig, loader: Loader, network: nn.Module) -> DictConfig:
    """Make loader=auto a strategy that suits the network, in the loader and in the settings.

    All ranks call this together.
    """
    if cfg.loader._target_:
        return cfg
    feed = loader.feed
    chosen = loader_keys(cfg, cfg.loader, feed.dataset, feed.device, network)
    feed.close()  # a task may have taken batches already
    feed.strategy, feed.name = make_strategy(chosen), chosen.name
    return updated(cfg, {"loader": plain(chosen)})


def make_feed(cfg: DictConfig, dataset: Dataset, device: torch.device) -> Feed:
    """Make the feed for a data set, on all ranks together."""
    loader = loader_keys(cfg, cfg.loader, dataset, device)
    return replace(
        augmented(cfg, dataset, device),
        rank_plan=make_plan(cfg, dataset),
        strategy=make_strategy(loader),
        name=loader.name,
        workers=workers_of(loader),
        stall_timeout=cfg.stall_timeout,
        max_skipped=cfg.data.max_skipped,
    )


def make_dataset(
    cfg: DictConfig, start: StartingPoint, sources: dict[str, Source] | None = None
) -> Dataset:
    """Open the data, or take these sources, with the crops and the decoding of the keys."""
    augment, sources = cfg.augment, sources or make_sources(cfg, start)
    dataset = Dataset(
        sources,
        crops={"train": instantiate(augment.train), "val": instantiate(augment.val)},
        image_size=cfg.image_size,
        val_image_size=cfg.val_image_size,
        interpolation=augment.interpolation,
        seed=cfg.seed,
        on_error=cfg.data.on_error,
        mean=plain(augment)["mean"],
        std=plain(augment)["std"],
        rgb_statistics=start.statistics,
        max_side=cfg.data.max_side,
        background=plain(cfg.data)["background"],
        max_value=cfg.data.max_value,
        transform=instantiate(augment.transform)
        if augment.transform and cfg.mode == "train"
        else None,
        views=plain(augment).get("views") if cfg.mode == "train" else None,
        size_schedule=plain(cfg)["image_size_schedule"] if cfg.mode == "train" else None,
        target_scale=start.target_scale or target_scale(sources.get("train")),
        strict_scale=not (start.trained or start.resumed),  # those keep what they had
        scoring=cfg.mode != "train",
        preprocessed=bool(augment.model and augment.model.get("validate")),
        dependencies=start.dependencies,
    )
    if cfg.mode != "export":
        inventory.compare_ranks(dataset, cfg.data.root)
        inventory.announce(dataset, is_balanced=bool(cfg.balance or cfg.sampler))
    if cfg.mode != "export" and not (start.resumed or start.any_range):
        inventory.check_range(dataset)
    return dataset


def with_inferred_keys(cfg: DictConfig, loader: Loader) -> DictConfig:
    """Fill in the keys that the data decided: how it is read, its normalisation and the loader."""
    dataset = loader.feed.dataset
    changes = {f"data.{k}": value for k, value in loader.dataset.inferred.items() if k in cfg.data}
    changes |= {"augment.mean": dataset.mean, "augment.std": dataset.std}
    if not cfg.loader._target_:
        changes["loader"] = plain(keys_of_strategy(cfg, cfg.loader, loader.feed.name))
    return updated(cfg, changes)


def loader_keys(
    cfg: DictConfig,
    loader: DictConfig,
    dataset: Dataset,
    device: torch.device,
    network: nn.Module | None = None,
) -> DictConfig:
    """Return the `loader` keys as they are or, for loader=auto, those of rank 0's choice.

    That has a cache only if there is a `network` to train.
    """
    if loader.get("_target_"):
        return loader
    weights = list(network.parameters()) if network else []

    def choose() -> str:
        steps = max(len(dataset.sources.get("train", ())) // cfg.batch_size, 1)
        epochs = min(cfg.epochs, (cfg.max_steps or math.inf) / steps)
        repays = weights and cache_repays(dataset, device, sum(map(torch.numel, weights)), epochs)
        return choose_strategy(dataset, device, cache_room(world.local_size()) if repays else 0)

    chosen = keys_of_strategy(cfg, loader, world.from_rank_zero(choose))
    # Each GPU would need all the images, and weights that are unfrozen later need more memory.
    if "on_gpu" in chosen and world.size() == 1 and all(each.requires_grad for each in weights):
        chosen.on_gpu = loader.get("on_gpu", "auto")
    return chosen


def keys_of_strategy(cfg: DictConfig, auto: DictConfig, name: str | None) -> DictConfig:
    """Return the keys of conf/loader/`name`.yaml, under those that loader=auto was given."""
    given = {key: value for key, value in plain(auto).items() if key != "_target_"}
    return loader_named(DictConfig(given | {"name": name}), cfg)


def make_strategy(loader: DictConfig) -> Load:
    """Bind a strategy's `load` to its keys. With a cache, all ranks must call this together."""
    shares_memory = "host_memory" in signature(target_of(loader)).parameters
    memory = {"host_memory": HostMemory.shared()} if shares_memory else {}
    return partial(instantiate, loader, without=("name",), workers=workers_of(loader), **memory)


def workers_of(loader: DictConfig) -> int:
    return min(machine.cores_per_rank(), MOST_WORKERS) if loader.workers is None else loader.workers


def augmented(cfg: DictConfig, dataset: Dataset, device: torch.device) -> Feed:
    """Make a feed that has the `augment` keys, and defaults for how it loads."""
    given = plain(cfg.augment)
    options = AugmentOptions(**{k: given[k] for k in given.keys() & AugmentOptions.model_fields})
    layout = torch.channels_last if cfg.channels_last else torch.contiguous_format
    stages = {}
    if cfg.augment.model and (dataset.preprocessed or cfg.mode not in INFERENCE):
        amp = MixedPrecision(cfg.precision, device)
        stages["model"] = make_frozen(cfg.augment.model, dataset, amp)
    plan = Plan(0, len(dataset.sources["val"]), cfg.batch_size, cfg.seed)
    return Feed(dataset, plan, options, layout, stages, given_device=device)


def target_scale(source: Source | None) -> tuple[list[float], list[float]] | None:
    """Return the mean and the standard deviation of a table's numbers, which may be in any unit."""
    values = source and source.labels
    if not isinstance(values, np.ndarray) or values.dtype.kind != "f":
        return None
    deviations = values.std(axis=0, dtype=float)
    return values.mean(axis=0, dtype=float).tolist(), np.where(deviations, deviations, 1).tolist()


def make_sources(cfg: DictConfig, start: StartingPoint) -> Splits:
    """Call data._target_, and check that each split has samples and the same classes."""
    classes = classes_of(cfg, start)
    if (is_url := "://" in cfg.data.root) and "cache_dir" not in cfg.data:
        raise UserError("data.root may be a URL only for data=shards and data=parquet.")
    root = cfg.data.root if is_url else Path(cfg.data.root)
    training = cfg.mode not in INFERENCE
    options = {"root": root, "classes": classes, "training": training}
    takes_encoding = "encoding" in signature(target_of(cfg.data)).parameters
    without = NOT_FOR_THE_SOURCE if takes_encoding else (*NOT_FOR_THE_SOURCE, "encoding")
    try:
        sources = as_splits(instantiate(cfg.data, without=without, **options), training)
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


def classes_of(cfg: DictConfig, start: StartingPoint) -> list[str] | None:
    """Return the classes that the data must follow, or None if it may choose its own."""
    if start.classes is not None or not cfg.data.classes:
        return start.classes
    return read_classes(Path(cfg.data.classes), cfg.data.get("encoding"))


def make_plan(cfg: DictConfig, dataset: Dataset) -> Plan:
    """Make the plan, with one rank's batch size. Without training samples it has no steps."""
    if cfg.batch_size % (parts := world.size() * cfg.accumulate):
        raise UserError(
            f"batch_size={cfg.batch_size} cannot be shared equally by {world.size()} rank(s) with "
            f"accumulate={cfg.accumulate}. Use a multiple of {parts}."
        )
    share, val_size = cfg.batch_size // world.size(), len(dataset.sources["val"])
    if "train" not in dataset.sources:
        return Plan(0, val_size, share, cfg.seed, last_step=0)
    orders = make_orders(cfg, dataset)
    if (train_size := orders.length if orders else len(dataset.sources["train"])) < cfg.batch_size:
        raise UserError(
            f"There are {train_size} training samples, fewer than one batch of "
            f"{cfg.batch_size}. Lower batch_size."
        )
    steps_per_epoch = train_size // cfg.batch_size
    steps = cfg.epochs * steps_per_epoch
    return Plan(
        train_size,
        val_size,
        share,
        cfg.seed,
        last_step=min(steps, cfg.max_steps or steps),
        validate_every=cfg.validate_every or steps_per_epoch,
        sizes=dataset.sizes,
        orders=orders,
        repeats_differ=cfg.balance != "sampling",  # stored runs resume with the crops that they had
    )


def make_orders(cfg: DictConfig, dataset: Dataset) -> Orders | None:
    """Build any sampler. Its constructor gets the source or the labels, if it names them."""
    source = dataset.sources["train"]
    if cfg.balance == "sampling" and cfg.sampler:
        raise UserError("balance=sampling is a sampler too. Leave it or `sampler` out.")
    if cfg.balance == "sampling":
        return Orders(BalancedSampler(inventory.labels_of(dataset), cfg.seed), cfg.seed, source)
    if not cfg.sampler:
        return None
    wanted = signature(target_of(cfg.sampler)).parameters.keys() - cfg.sampler.keys()
    given: dict[str, Any] = {name: source for name in wanted & {"data_source", "dataset"}}
    given |= {name: inventory.labels_of(dataset) for name in wanted & {"labels", "targets"}}
    with seeded(cfg.seed):
        sampler = instantiate(cfg.sampler, **given)
    return Orders(sampler, cfg.seed, source)


class FrozenKeys(keys.Keys):
    weights: keys.Text | None = None
    draws: Annotated[int, Field(ge=0, le=1_000_000)] = 0
    on_validation: bool = Field(False, alias="validate")


def make_frozen(node: DictConfig, dataset: Dataset, amp: MixedPrecision) -> Stage:
    """Build the stage that runs the frozen network of the `augment.model` keys."""
    from feedline.data.augment.frozen import Frozen  # here: a fork may have deleted it

    keys.check(FrozenKeys, plain(node), "augment.model")
    draws, shape = node.get("draws", 0), dataset.shape
    with seeded(0):  # so that, without weights, it is the same in every run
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
        except UserError as error:
            raise UserError(f"Cannot load augment.model.weights. {error}") from error
        except (RuntimeError, TypeError) as error:
            raise UserError(f"{path} is not a state dict of {node._target_}.\n{error}") from error
    stage = Frozen(network.to(amp.device), amp.autocast, draws, dataset.preprocessed)
    try_out(stage, shape, amp.device)
    dataset.depends_on("augment.model.weights", network)
    return stage


def try_out(stage: Stage, shape: tuple[int, ...], device: torch.device) -> None:
    """Run the frozen network on two blank images, so that a misfit shows now."""
    images = torch.zeros(2, *shape, device=device)
    try:
        stage(Batch(images, images.new_zeros(2), {}), np.zeros((2, stage.draws)))
    except RuntimeError as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"augment.model fails on images of {list(shape)} with draws={stage.draws}. Check its "
            f"keys, and image_size.\n{message_of(error)} ({place.filename}:{place.lineno})"
        ) from error
