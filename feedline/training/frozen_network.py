"""From the `augment.model` keys to the frozen network that follows the loader."""

import inspect
import traceback
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from omegaconf import DictConfig
from pydantic import Field

from feedline import keys
from feedline.checkpoint import reading
from feedline.config.nodes import instantiate, plain
from feedline.data.augment.frozen import Frozen
from feedline.data.batch import Batch
from feedline.errors import UserError, message_of
from feedline.training.precision import MixedPrecision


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
            network.load_state_dict(reading.read(Path(path)))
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
