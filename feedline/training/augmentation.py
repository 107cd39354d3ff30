"""From the `augment` keys to the stages that follow the loader."""

import inspect
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from omegaconf import DictConfig

from feedline import checkpoint
from feedline.augment.frozen import Frozen
from feedline.augment.options import AugmentOptions
from feedline.augment.stages import Augment, Stage
from feedline.config.nodes import instantiate, plain
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.errors import UserError, message_of

Autocast = Callable[[], torch.autocast]


def make_augment(
    cfg: DictConfig, dataset: Dataset, device: torch.device, autocast: Autocast
) -> Augment:
    keys = cfg.augment
    options = AugmentOptions(**{name: plain(keys)[name] for name in AugmentOptions.model_fields})
    stages = options.stages(dataset, device)
    if keys.model:
        stages["model"] = frozen(keys.model, dataset.shape[0], device, autocast)
        try_out(stages["model"], dataset.shape, device)
    return Augment(stages, cfg.seed)


def try_out(stage: Stage, shape: tuple[int, ...], device: torch.device) -> None:
    images = torch.zeros(2, *shape, device=device)
    try:
        stage(Batch(images, images.new_zeros(2), {}), np.zeros((2, stage.draws)))
    except RuntimeError as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"augment.model fails on images of {list(shape)} with draws={stage.draws}. Check its "
            f"keys, and image_size.\n{message_of(error)} ({place.filename}:{place.lineno})"
        ) from error


def frozen(node: DictConfig, channels: int, device: torch.device, autocast: Autocast) -> Frozen:
    draws = node.get("draws", 0)
    torch.default_generator.manual_seed(0)  # so that, without weights, it is the same in every run
    network = instantiate(node, channels=channels, without=("weights", "draws", "validate"))
    try:
        inspect.signature(network.forward).bind("images", *["draws"] * bool(draws))
    except TypeError:
        raise UserError(
            f"With augment.model.draws={draws}, {node._target_} needs "
            f"forward(images{', draws' * bool(draws)})."
        ) from None
    if path := node.get("weights"):
        try:
            network.load_state_dict(checkpoint.read(Path(path)))
        except (RuntimeError, TypeError) as error:
            raise UserError(f"{path} is not a state dict of {node._target_}.\n{error}") from error
    return Frozen(network.to(device), autocast, draws, bool(node.get("validate")))
