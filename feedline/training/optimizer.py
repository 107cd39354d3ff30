"""The optimiser, with all its state in place before the first step."""

from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.optim import Optimizer

from feedline.config.nodes import instantiate
from feedline.errors import UserError


def make_optimizer(cfg: DictConfig, module: nn.Module) -> Optimizer:
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    groups: list[dict[str, Any]] = [{"params": weights}]
    if not cfg.decay_norms_and_biases:  # they are the parameters that have one dimension
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1]},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
    try:
        optimizer: Optimizer = instantiate(cfg.optim, groups)
    except (TypeError, ValueError) as error:
        raise UserError(f"Check the keys of optim: {error}") from error
    if weights[0].is_cuda and cfg.optim.get("fused"):
        # A CUDA graph would record a float. An eager step gets a tensor too, so as to round alike.
        for group in optimizer.param_groups:
            group["lr"], group["capturable"] = torch.zeros((), device=weights[0].device), True
    create_state(optimizer, weights)
    return optimizer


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
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate
