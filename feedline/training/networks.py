"""From the `model` keys to a module that has its first weights, on the device."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from feedline import machine, world
from feedline.checkpoints.state import module_of
from feedline.checkpoints.storage import Checkpoint
from feedline.config.nodes import instantiate
from feedline.config.start import StartingPoint
from feedline.data.loader import Loader
from feedline.errors import UserError
from feedline.logs import log, without_gpu
from feedline.tasks import Task, defines, head_of
from feedline.training.acceleration import MixedPrecision
from feedline.training.misfits import check_network, check_optimizer


def make_network(cfg: DictConfig, start: StartingPoint, task: Task, loader: Loader) -> nn.Module:
    """Build the model for the loader's images and the task's outputs, with its first weights."""
    amp, augment = MixedPrecision(cfg.precision, loader.device), loader.feed.make_augment()
    log.info(f"{world.size()} rank(s) on {machine.name_of(amp.device)}, in {amp.name}.")
    images = augment.blank()  # not the data set's shape, since augment.model may change that
    saved = start.initial or start.trained
    options = {"channels": 0 if images is None else images.shape[1], "outputs": task.outputs}
    if (saved or start.resumed) and cfg.model.get("pretrained"):
        options["pretrained"] = False  # the download would only be overwritten
    torch.default_generator.manual_seed(cfg.seed)
    network: nn.Module = instantiate(cfg.model, without=("static",), **options)
    if saved:
        state = copy.copy(saved.get("ema") or saved["model"])  # the weights that were scored
        if cfg.mode == "train":
            state.update(head_for(network, state, saved["classes"], loader.classes, task.outputs))
        load_weights(network, state, saved, cfg.weights)
    train_unless_frozen(network)
    if cfg.freeze_backbone:  # in eval mode, or its batch norm statistics would still change
        network.requires_grad_(False).eval()
        head_of(network).requires_grad_(True).train()
    if not any(weight.requires_grad for weight in network.parameters()):
        raise UserError(f"{cfg.model._target_} has no weights to train. Check the keys of model.")
    network.to(amp.device, memory_format=augment.layout)  # type: ignore[call-overload]
    if images is None and not (defines(task, "forward") or defines(task, "evaluate")):
        raise UserError(
            "The samples have no image, so the task needs a forward(model, batch) that gives the "
            "model their fields. See docs/fields.md."
        )
    if cfg.mode == "train" and not start.resumed:
        check_optimizer(cfg, network, start)
    with amp.autocast(), evaluating(network):
        check_network(cfg, network, task, images)
        for size in loader.feed.dataset.sizes.values():
            check_network(cfg, network, task, augment.blank(size))
    if cfg.sync_batchnorm and world.size() > 1:
        from timm.layers import convert_sync_batchnorm  # here: timm is slow to import

        if not without_gpu(amp.device, "sync_batchnorm has no effect"):
            network = convert_sync_batchnorm(network)
    return network


@contextmanager
def evaluating(*holders: Any) -> Iterator[None]:
    """Use eval mode and no gradients in the block. Each part then gets its earlier mode back."""
    modules = [module_of(holder) for holder in holders]
    modes = {part: part.training for module in modules for part in module.modules()}
    for module in modules:
        module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def train_unless_frozen(network: nn.Module) -> None:
    """Use train mode, since transformers' models arrive in eval mode.

    A part that is in eval mode with all its weights frozen is so on purpose, and stays so.
    """
    frozen = [
        part
        for part in network.modules()
        if not part.training and {weight.requires_grad for weight in part.parameters()} == {False}
    ]
    network.train()
    for part in frozen:
        part.eval()


class Modes:
    """Saves which weights have been frozen or unfrozen, and which parts have changed their mode."""

    def __init__(self, network: nn.Module, task: Task) -> None:
        self.network, self.task = network, task
        self.first = {name: getattr(*flag) for name, flag in self.flags().items()}

    def flags(self) -> dict[str, tuple[Any, str]]:
        both = nn.ModuleDict({"model": self.network, "task": module_of(self.task)})
        weights = {name: (weight, "requires_grad") for name, weight in both.named_parameters()}
        return weights | {name: (part, "training") for name, part in both.named_modules()}

    def state_dict(self) -> dict[str, bool]:
        now = {name: getattr(*flag) for name, flag in self.flags().items()}
        return {name: value for name, value in now.items() if value != self.first.get(name)}

    def load_state_dict(self, changed: dict[str, bool]) -> None:
        values = self.first | changed
        for name, flag in self.flags().items():
            setattr(*flag, values.get(name, getattr(*flag)))


def head_for(
    network: nn.Module, state: dict[str, Tensor], before: list[str], now: list[str], outputs: int
) -> dict[str, Tensor]:
    """Return the entries of a saved head that must change to suit the classes `now`.

    A class that the head had `before` keeps its weights. Any other output gets the network's own.
    """
    own = network.state_dict(keep_vars=True)
    if state.keys() != own.keys():  # another model, which `load_weights` refuses
        return {}
    unfit = {name for name in own if state[name].shape != own[name].shape}
    if not unfit and (before == now or outputs not in (len(before), len(now))):
        return {}
    head = set(head_of(network).state_dict(keep_vars=True).values())
    names = [name for name in own if own[name] in head]
    by_output = [name for name in names if own[name].shape[:1] == (outputs,)] or names
    if not unfit <= set(names):
        return {}
    entries = {name: own[name].detach().clone() for name in {*unfit, *by_output}}
    shapes = ((state[name].shape, new.shape) for name, new in entries.items())
    has_rows = all(old == (len(before), *new[1:]) and new[0] == len(now) for old, new in shapes)
    kept = [label for label in now if label in before] if has_rows else []
    rows, old_rows = [now.index(label) for label in kept], [before.index(label) for label in kept]
    for name in entries if kept else ():
        entries[name][rows] = state[name][old_rows]
    rest = f"{len(kept):,} of the {len(now):,} classes keep their weights, by name"
    log.info(f"The saved head has other outputs, so {rest if kept else 'it is replaced'}.")
    return entries


def load_weights(module: nn.Module, state: dict[str, Tensor], saved: Checkpoint, path: str) -> None:
    """Load a checkpoint's weights, or refuse and say how its model differs."""
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        own = module.state_dict()
        unfit = [name for name in own if name in state and state[name].shape != own[name].shape]
        model, (channels, height, width) = saved["config"]["model"], saved["sample"]["shape"]
        size = height if height == width else [height, width]
        amounts = saved["sample"]["float_targets"]
        outputs = f"{amounts} target(s)" if amounts else f"{len(saved['classes'])} classes"
        differences = [
            *(f"{n} is {list(state[n].shape)} there, and {list(own[n].shape)} here" for n in unfit),
            *(f"only one of them has {name}" for name in sorted(state.keys() ^ own.keys())),
        ]
        raise UserError(
            f"The weights in {path} do not fit this model. They are of "
            f"{model.get('name', model['_target_'])}, with {outputs}, for "
            f"{channels}-channel images at image_size={size}."
            f"\nThe differences: {'; '.join(differences[:3])}."
        ) from error
