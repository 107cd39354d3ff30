"""The check of a run's networks, for every task: a misfit is refused before any weight moves.

`check_network` tries the model on blank images. A forker's `step` and `forward` never get those,
and only they know what a task's own networks take. So `explained` gives the same refusals for any
network that fails in its first real pass.
"""

import random
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from omegaconf import DictConfig
from torch import Tensor, nn

from feedline import world
from feedline.checkpoints.state import module_of, to_cpu
from feedline.config.start import StartingPoint
from feedline.data.batch import Batch
from feedline.errors import UserError, message_of
from feedline.graphs import hooked, own_code_in
from feedline.logs import log
from feedline.tasks import Task, defines, forward, takes_blanks

KEYS = "image_size", "val_image_size", "batch_size", "accumulate", "precision"
ONE_VALUE = "Expected more than 1 value per channel when training"  # batch norm's words
NO_SECOND_DERIVATIVE = "does not currently support double backward"  # the compiler's words
MUON = "feedline.training.muon.Muon"
NO_MISFITS = UserError, torch.OutOfMemoryError, torch.AcceleratorError, dist.DistError


def check_network(cfg: DictConfig, network: nn.Module, task: Task, images: Tensor | None) -> None:
    """Try the model, in eval mode, on two blank validation images, and check its outputs."""
    if images is None or not takes_blanks(task):
        return
    with explained(cfg, network, task), undone(network, images.device):
        outputs = forward(task, network, Batch(images, None, {}))
    if task.output_ndim:
        needed = [2, task.outputs, *images.shape[2 : task.output_ndim]]
        shape = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        if shape != needed:
            raise UserError(
                f"For two images, the model gives {shape}, and the task needs {needed}. "
                "Check the keys of model: it must use `outputs`."
            )


def check_optimizer(cfg: DictConfig, network: nn.Module, start: StartingPoint) -> None:
    """Refuse a recipe's Muon for a model that it does not suit. If it was typed, only warn."""
    if cfg.optim._target_ != MUON or cfg.freeze_backbone:
        return
    trained_by = start.initial["config"]["optim"]["_target_"] if start.initial else None
    if share_of_normed_convolutions(network) < 0.5:
        why = "most of this model's weights are not in convolutions that a norm follows"
    elif (trained_by or cfg.model.get("pretrained")) and trained_by != MUON:
        why = "it would rescale these trained weights"
    else:
        return
    if "optim" not in cfg.given.typed and "optim._target_" not in cfg.given.typed:
        raise UserError(
            f"This recipe trains with Muon, which learns badly here: {why}.\n"
            f"Add optim=adamw, or to keep Muon, optim={cfg.choices.optim}"
        )
    log.info(f"Warning: Muon may learn badly here, since {why}. optim=adamw suits any model.")


def share_of_normed_convolutions(network: nn.Module) -> float:
    """Return the share of the weights before the last layer that are in normed convolutions."""
    layers = [own for part in network.modules() if (own := list(part.parameters(recurse=False)))]
    normed = total = 0
    for layer, following in pairwise(layers):
        size = sum(weight.numel() for weight in layer)
        total += size
        if layer[0].ndim == 4 and all(weight.ndim == 1 for weight in following):
            normed += size
    return normed / max(total, 1)


@contextmanager
def undone(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Put back the network's state, and that of the random generators, after the block."""
    state = to_cpu(network.state_dict())
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] * (device.type == "cuda")):
        yield
    network.load_state_dict(state)
    random.setstate(python_state)
    np.random.set_state(numpy_state)


@contextmanager
def explained(cfg: DictConfig, network: nn.Module, task: Task) -> Iterator[None]:
    """Refuse in words if the model, or a network of the task's, cannot take its images."""
    try:
        yield
    except NO_MISFITS:
        raise
    except Exception as error:
        if NO_SECOND_DERIVATIVE in str(error) and cfg.compile:
            raise UserError(
                "The step takes a second derivative, which a compiled model does not have. Add "
                "compile=false."
            ) from error
        held = {f"The task's {name}": part for name, part in module_of(task).named_children()}
        if not (call := failed_call(error, {"The model": network} | held)):
            raise
        name, failed, shape = call
        if ONE_VALUE in str(error) and cfg.batch_size == world.size() * cfg.accumulate:
            fix = f"accumulate={cfg.accumulate // 2}" if cfg.accumulate % 2 == 0 else None
            raise UserError(
                f"{name} has a batch norm that cannot train on one image at a time, which is what "
                f"batch_size={cfg.batch_size}, accumulate={cfg.accumulate} and {world.size()} "
                f"rank(s) give it. Use {fix or f'batch_size={2 * cfg.batch_size}'}"
            ) from error
        advice = f"{name} cannot take inputs of {shape}. {keys_to_check(cfg, failed, network)}"
        is_own = own_code_in(failed) or hooked(failed)
        is_from_loader = not any(defines(task, name) for name in ("forward", "step", "evaluate"))
        if is_own or not (is_from_loader or len(shape) == 3):  # it may be a bug in a forker's code
            error.add_note(advice)
            raise
        raise UserError(f"{advice}\n{message_of(error).splitlines()[0]}") from error


def failed_call(
    error: Exception, networks: dict[str, nn.Module]
) -> tuple[str, nn.Module, list[int]] | None:
    """Return the network in which the error arose: its name, itself, and one input's shape."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is nn.Module._call_impl.__code__:
            called, inputs = frame.f_locals["self"], frame.f_locals["args"]
            for name, network in networks.items():
                if network is called:
                    first: Any = inputs[0] if inputs else None
                    return name, network, list(getattr(first, "shape", ()))[1:]
    return None


def keys_to_check(cfg: DictConfig, failed: nn.Module, model: nn.Module) -> str:
    """Return advice on which keys may have made a network fail."""
    about = getattr(failed, "pretrained_cfg", {})
    if about.get("fixed_input_size") and failed is model:
        if cfg.mode == "train" and cfg.image_size_schedule:
            return (
                "It takes one size only, and image_size_schedule has others. For a ViT, use "
                "multiples of its patch size, and add ++model.dynamic_img_size=true"
            )
        size = str(cfg.image_size).replace(" ", "")
        return f"It takes one size only. Add '++model.img_size={size}' 'val_image_size={size}'"
    return f"Check model and task against {', '.join(f'{key}={cfg[key]}' for key in KEYS)}."
