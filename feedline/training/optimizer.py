"""The optimiser: building it, setting its rates, and putting its state back."""

import copy
from collections import defaultdict
from itertools import chain, repeat
from typing import Any
from weakref import WeakKeyDictionary

import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.optim import Optimizer

from feedline.config.nodes import instantiate
from feedline.errors import UserError
from feedline.logs import log
from feedline.training.network import head_of

Settings = list[dict[str, Any]]  # for each group of parameters
CONFIGURED: WeakKeyDictionary[Optimizer, Settings] = WeakKeyDictionary()


def make_optimizer(cfg: DictConfig, module: nn.Module) -> Optimizer:
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    if not weights:
        raise UserError(f"{cfg.model._target_} has no weights to train. Check the keys of model.")
    scales, members = rate_scales(cfg, module), defaultdict(list)
    for weight in weights:  # norms and biases are the parameters that have one dimension
        members[weight.ndim <= 1 and not cfg.decay_norms_and_biases, scales[weight]].append(weight)
    groups = [
        {"params": params, "lr_scale": scale} | ({"weight_decay": 0.0} if spared else {})
        for (spared, scale), params in sorted(members.items())
    ]
    try:
        optimizer: Optimizer = instantiate(cfg.optim, groups)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"Check the keys of optim: {error}") from error
    for group in optimizer.param_groups:  # a group's rate keeps its ratio to optim.lr
        group["lr_scale"] = group.get("lr_scale", 1) * (
            group["lr"] / cfg.optim.lr if cfg.optim.lr else 1
        )
    if weights[0].is_cuda and cfg.optim.get("fused"):
        # A CUDA graph would record a float. An eager step gets a tensor too, so as to round alike.
        for group in optimizer.param_groups:
            group["lr"], group["capturable"] = torch.zeros((), device=weights[0].device), True
    if cfg.optim.get("fused"):
        create_state(optimizer, weights)
    CONFIGURED[optimizer] = copy.deepcopy(settings_of(optimizer))
    return optimizer


def rate_scales(cfg: DictConfig, module: nn.Module) -> dict[nn.Parameter, float]:
    """Each parameter's learning rate, as a multiple of optim.lr."""
    scales = dict.fromkeys(module.parameters(), 1.0)
    if cfg.layer_decay != 1:
        for depth, layer in enumerate(reversed(layers_of(module))):
            scales |= dict.fromkeys(layer, cfg.layer_decay**depth)
    if cfg.head_lr_scale != 1 and hasattr(module, "get_classifier"):
        scales |= dict.fromkeys(head_of(module).parameters(), cfg.head_lr_scale)
    elif cfg.head_lr_scale != 1:
        log.info(f"{type(module).__name__} has no get_classifier(), so head_lr_scale is not used.")
    return scales


def layers_of(module: nn.Module) -> list[list[nn.Parameter]]:
    """From the input to the output: a timm model's blocks, or any other's modules."""
    if not callable(matcher := getattr(module, "group_matcher", None)):
        return [own for part in module.modules() if (own := list(part.parameters(False)))]
    from timm.models import group_parameters  # here: timm is slow to import

    return list(group_parameters(module, matcher(coarse=False), return_values=True).values())


def create_state(optimizer: Optimizer, weights: list[nn.Parameter]) -> None:
    """Optimisers create their state in their first step, so take one that changes nothing.

    A checkpoint can then be copied into it, and a CUDA graph can rely on it. It also spares fused
    SGD a fault: its momentum stays uninitialised if fp16's scaler skips the first step.
    """
    decays = [group.get("weight_decay", 0) for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["weight_decay"] = 0
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    set_learning_rate(optimizer, 0.0)
    optimizer.step()
    optimizer.zero_grad()
    for group, decay in zip(optimizer.param_groups, decays):
        group["weight_decay"] = decay
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] *= 0


def set_learning_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate * group["lr_scale"])
        else:
            group["lr"] = rate * group["lr_scale"]


def settings_of(optimizer: Optimizer) -> Settings:
    groups = optimizer.param_groups
    return [{k: v for k, v in group.items() if k not in ("params", "lr")} for group in groups]


def changed_settings(optimizer: Optimizer) -> Settings:
    """Some optimisers keep a part of their state among their groups' settings."""
    return [
        {k: v for k, v in now.items() if isinstance(v, Tensor) or k not in first or v != first[k]}
        for first, now in zip(CONFIGURED[optimizer], settings_of(optimizer))
    ]


def restore_optimizer(optimizer: Optimizer, state: dict[int, Any], changed: Settings) -> None:
    """The other settings stay as they are configured now."""
    present = optimizer.state_dict()
    if optimizer.defaults.get("fused"):
        for number, values in present["state"].items():
            for name, value in values.items():
                saved = state.get(number, {}).get(name)
                if not isinstance(value, Tensor):
                    values[name] = saved
                elif saved is None:
                    value.zero_()
                else:
                    value.copy_(saved)
        return
    groups = [
        {"params": group["params"], "lr": group["lr"]} | first | changes
        for group, first, changes in zip(
            present["param_groups"], CONFIGURED[optimizer], chain(changed, repeat({}))
        )
    ]
    optimizer.load_state_dict(copy.deepcopy({"state": state, "param_groups": groups}))
