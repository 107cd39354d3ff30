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
from feedline.errors import UserError, message_of
from feedline.graphs import own_code_in
from feedline.logs import log, without_gpu
from feedline.tasks import Task, has_forward
from feedline.training.acceleration import MixedPrecision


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
        load_weights(network, saved, cfg.weights, new_head=cfg.mode == "train")
    if cfg.freeze_backbone:  # in eval mode, or its batch norm statistics would still change
        network.requires_grad_(False).eval()
        head_of(network).requires_grad_(True).train()
    if not any(weight.requires_grad for weight in network.parameters()):
        raise UserError(f"{cfg.model._target_} has no weights to train. Check the keys of model.")
    network.to(amp.device, memory_format=augment.layout)  # type: ignore[call-overload]
    if images is None and not has_forward(task):
        raise UserError(
            "The samples have no image, so the task needs a forward(model, batch) that gives the "
            "model their fields. See docs/fields.md."
        )
    if not has_forward(task):
        with amp.autocast():
            check_fit(cfg, network, task, images)
    if cfg.sync_batchnorm and world.size() > 1:
        from timm.layers import convert_sync_batchnorm  # here: timm is slow to import

        if not without_gpu(amp.device, "sync_batchnorm has no effect"):
            network = convert_sync_batchnorm(network)
    return network


@torch.no_grad()
def check_fit(cfg: DictConfig, network: nn.Module, task: Task, images: Tensor) -> None:
    """Try the model on two blank validation images, so that a misfit shows now, not in an epoch."""
    attempt = f"validate on images of {list(images.shape[1:])}"
    try:
        with evaluating(network):
            outputs = network(images)
        alone = cfg.batch_size == world.size() * cfg.accumulate and not cfg.sync_batchnorm
        if alone and cfg.mode == "train" and not own_code_in(network):
            attempt = "train on one image at a time"
            copy.deepcopy(network)(images[:1])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        advice = f"The model cannot {attempt}. {keys_to_check(cfg, network)}"
        if own_code_in(network):  # it may be a bug there, so the traceback stays
            error.add_note(advice)
            raise
        raise UserError(f"{advice}\n{message_of(error).splitlines()[0]}") from error
    shape = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
    if task.score_names and shape != [2, task.outputs]:  # other tasks may want others
        raise UserError(
            f"For two images, the model gives {shape}, and the task needs {[2, task.outputs]}. "
            "Check the keys of model: it must use `outputs`."
        )


def keys_to_check(cfg: DictConfig, network: nn.Module) -> str:
    """Return advice on which keys may have made the model fail."""
    if getattr(network, "pretrained_cfg", {}).get("fixed_input_size"):
        size = str(cfg.image_size).replace(" ", "")
        return f"It takes one size only: add '+model.img_size={size}', and give no val_image_size."
    keys = "image_size", "val_image_size", "batch_size", "accumulate", "precision"
    return f"Check model and task against {', '.join(f'{key}={cfg[key]}' for key in keys)}."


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


def head_of(module: nn.Module) -> nn.Module:
    """Return the model's classifier, or refuse if it does not say which part that is."""
    if not callable(find := getattr(module, "get_classifier", None)):
        if isinstance(head := getattr(module, "classifier", None), nn.Module):  # torchvision's name
            return head
        raise UserError(
            f"To train or replace only the head, {type(module).__name__} needs a method "
            "get_classifier() that returns it. models/small.py has one."
        )
    return nn.ModuleList(head) if isinstance(head := find(), tuple) else head


def load_weights(module: nn.Module, saved: Checkpoint, path: str, new_head: bool) -> None:
    """Load the weights that were scored. With `new_head`, a head of another size stays new."""
    state, own = copy.copy(saved.get("ema") or saved["model"]), module.state_dict(keep_vars=True)
    unfit = [name for name in own if name in state and state[name].shape != own[name].shape]
    if new_head and unfit and state.keys() == own.keys():
        head = list(head_of(module).parameters())
        if all(any(own[name] is weight for weight in head) for name in unfit):
            log.info(f"The head in {path} has another number of outputs, so it is replaced.")
            state.update({name: own[name] for name in unfit})
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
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
