"""From the `scheduler` keys to one of PyTorch's schedulers."""

import inspect
from typing import Any

from omegaconf import DictConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from feedline.config.nodes import instantiate, target_of
from feedline.errors import UserError, message_of

RATES = "max_lr", "base_lr", "min_lr"  # arguments that may have a value for each group


def configured(cfg: DictConfig, optimizer: Optimizer, steps: int) -> LRScheduler:
    try:
        scheduler = from_keys(cfg.scheduler, optimizer, steps)
    except (TypeError, ValueError, KeyError) as error:
        raise UserError(f"Check the keys of scheduler. {message_of(error)}") from error
    if (total := getattr(scheduler, "total_steps", steps)) < min(steps, cfg.max_steps or steps):
        raise UserError(f"The scheduler ends after {total} steps, and the run takes {steps}.")
    return scheduler


def from_keys(node: DictConfig, optimizer: Optimizer, steps: int) -> LRScheduler:
    given: dict[str, Any] = {}
    if "schedulers" in node:  # of a SequentialLR or a ChainedScheduler
        given["schedulers"] = [from_keys(each, optimizer, steps) for each in node.schedulers]
    if isinstance(node.get("lr_lambda"), DictConfig):
        given["lr_lambda"] = target_of(node.lr_lambda)
    takes_total = "total_steps" in inspect.signature(target_of(node)).parameters
    if takes_total and not {"total_steps", "epochs"} & set(node):
        given["total_steps"] = steps
    scales = [group["lr_scale"] for group in optimizer.param_groups]
    for name in RATES:  # one rate for all groups would undo head_lr_scale and layer_decay
        if isinstance(node.get(name), int | float) and set(scales) != {1}:
            given[name] = [node[name] * scale for scale in scales]
    return instantiate(node, optimizer=optimizer, **given)
