"""From the `augment` keys to the stages that follow the loader."""

import inspect
from collections.abc import Callable
from pathlib import Path

import torch
from omegaconf import DictConfig

from feedline.augment.erase import Erase
from feedline.augment.frozen import Frozen
from feedline.augment.mix import Mix
from feedline.augment.pad import PadAndCrop
from feedline.augment.stages import Augment, Stage
from feedline.augment.trivial import TrivialAugment
from feedline.data.dataset import Dataset
from feedline.errors import UserError
from feedline.runtime import checkpoint
from feedline.runtime.config import build, check_number

Autocast = Callable[[], torch.autocast]


def make_augment(
    cfg: DictConfig, dataset: Dataset, device: torch.device, autocast: Autocast
) -> Augment:
    keys, affine = cfg.augment, dataset.affine.to(device)[:, :, None, None]
    stages: dict[str, Stage] = {}
    if keys.pad:
        stages["pad"] = PadAndCrop(keys.pad, black=affine[1])
    if keys.trivial:
        if dataset.dtype != torch.uint8 or dataset.shape[0] not in (1, 3):
            raise UserError(
                f"augment.trivial needs uint8 gray or RGB. The data has {dataset.kind}."
            )
        stages["trivial"] = TrivialAugment(scale=affine[0], shift=affine[1])
    if keys.erase:
        stages["erase"] = Erase(keys.erase)
    if keys.mixup or keys.cutmix:
        stages["mix"] = Mix(keys.mixup, keys.cutmix, len(dataset.classes))
    if keys.model:
        stages["model"] = frozen(keys.model, dataset.shape[0], device, autocast)
    return Augment(stages, cfg.seed)


def frozen(node: DictConfig, channels: int, device: torch.device, autocast: Autocast) -> Frozen:
    check_number("augment.model.draws", draws := node.get("draws", 0), int, 0, 1_000_000)
    torch.manual_seed(0)  # without weights, it is then the same network on every rank and run
    network = build(node, channels=channels, without=("weights", "draws", "validate"))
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
