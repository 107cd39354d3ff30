"""The optimiser: building it, and reading its rate and its other settings."""

from collections import defaultdict
from itertools import chain, repeat
from typing import Annotated, Any

import torch
from omegaconf import DictConfig
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from feedline import keys
from feedline.config.nodes import instantiate, plain
from feedline.errors import UserError
from feedline.keys import Amount, ShareBelow1
from feedline.logs import log
from feedline.training.network import head_of
from feedline.training.state import module_of
from feedline.training.tasks import Task

Settings = list[dict[str, Any]]  # for each group of parameters


class TorchKeys(keys.Keys):
    """PyTorch's optimisers take some wrong values, and fail only in their first step."""

    momentum: Amount = 0
    nesterov: bool = False
    weight_decay: Amount = 0
    betas: Annotated[list[ShareBelow1], Field(min_length=2, max_length=2)] | None = None
    fused: bool | None = None


def make_optimizer(cfg: DictConfig, network: nn.Module, task: Task) -> Optimizer:
    """For the weights of both that need gradients."""
    scales = dict.fromkeys(module_of(task).parameters(), 1.0)
    members = defaultdict(list)
    for weight, scale in (rate_scales(cfg, network) | scales).items():
        if weight.requires_grad:  # norms and biases are the parameters that have one dimension
            members[weight.ndim <= 1 and not cfg.decay_norms_and_biases, scale].append(weight)
    groups = [
        {"params": params, "lr_scale": scale} | ({"weight_decay": 0.0} if spared else {})
        for (spared, scale), params in sorted(members.items())
    ]
    if cfg.optim._target_.startswith("torch.optim."):
        keys.check(TorchKeys, plain(cfg.optim), "optim")
    try:
        optimizer: Optimizer = instantiate(cfg.optim, groups)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"Check the keys of optim: {error}") from error
    for group in optimizer.param_groups:
        group["lr"] *= group.setdefault("lr_scale", 1.0)
        # Fused SGD would leave its momentum uninitialised, if fp16's scaler skips the first step.
        if isinstance(optimizer, torch.optim.SGD) and group["fused"] and group["momentum"]:
            for weight in group["params"]:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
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


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def learning_rate(optimizer: Optimizer) -> float:
    """Where the groups' rates differ, that of the group which is nearest to optim.lr."""
    group = min(optimizer.param_groups, key=lambda group: abs(group.get("lr_scale", 1) - 1))
    return float(group["lr"])


def settings_of(optimizer: Optimizer) -> Settings:
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


def changed_settings(optimizer: Optimizer, configured: Settings) -> Settings:
    """Schedulers, and some optimisers, keep a part of their state among the groups' settings."""
    return [
        {k: v for k, v in now.items() if isinstance(v, Tensor) or k not in first or v != first[k]}
        for first, now in zip(chain(configured, repeat({})), settings_of(optimizer))
    ]
