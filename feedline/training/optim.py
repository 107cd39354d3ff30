"""What moves the weights: the optimiser, its learning rate's schedule, and their moving average."""

import copy
import inspect
import math
from collections import defaultdict
from typing import Annotated, Any

import torch
from omegaconf import DictConfig
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from feedline import keys
from feedline.checkpoints.state import module_of
from feedline.config.nodes import instantiate, plain, target_of
from feedline.errors import UserError, message_of
from feedline.keys import Amount, ShareBelow1
from feedline.logs import log
from feedline.tasks import Task, head_of


class TorchKeys(keys.Keys):
    """Checks the keys that PyTorch's optimisers would take, and fail on in their first step."""

    momentum: Amount = 0
    nesterov: bool = False
    weight_decay: Amount = 0
    betas: Annotated[list[ShareBelow1], Field(min_length=2, max_length=2)] | None = None
    fused: bool | None = None


def make_optimizer(cfg: DictConfig, network: nn.Module, task: Task) -> Optimizer:
    """Build the optimiser for the weights of the network and the task.

    It has the frozen ones too, and passes over them until they are unfrozen. Each group has an
    `lr_scale`, its share of the rate, which `scale_rates` applies.
    """
    scales = dict.fromkeys(module_of(task).parameters(), 1.0)
    members = defaultdict(list)
    for weight, scale in (rate_scales(cfg, network) | scales).items():
        if weight.requires_grad or cfg.get("optimise_frozen", True):  # see migrations.py
            is_norm_or_bias = weight.ndim <= 1
            members[is_norm_or_bias and not cfg.decay_norms_and_biases, scale].append(weight)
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
    if isinstance(optimizer, torch.optim.SGD) and cfg.optim.get("fused"):
        optimizer.register_step_pre_hook(start_momentum)
    return optimizer


def start_momentum(optimizer: Optimizer, *_: Any) -> None:
    """Give each weight a momentum of zero before its first step.

    Fused SGD fails on a weight that joins late, and leaves its momentum uninitialised if fp16's
    scaler skips the first step.
    """
    for group in optimizer.param_groups:
        for weight in group["params"] if group["momentum"] else ():
            if weight.grad is not None and not optimizer.state[weight]:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


def rate_scales(cfg: DictConfig, module: nn.Module) -> dict[nn.Parameter, float]:
    """Return each parameter's learning rate, as a multiple of optim.lr."""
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
    """List the parameters by layer from the input on: timm's blocks, or any other's modules."""
    if not callable(matcher := getattr(module, "group_matcher", None)):
        return [own for part in module.modules() if (own := list(part.parameters(False)))]
    from timm.models import group_parameters  # here: timm is slow to import

    return list(group_parameters(module, matcher(coarse=False), return_values=True).values())


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters of all its groups."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def learning_rate(optimizer: Optimizer) -> float:
    """Return the current rate, of the group whose rate is nearest to optim.lr."""
    group = min(optimizer.param_groups, key=lambda group: abs(group.get("lr_scale", 1) - 1))
    return float(group["lr"])


def make_scheduler(cfg: DictConfig, optimizer: Optimizer, steps_per_epoch: int) -> LRScheduler:
    """Build the built-in `schedule`, or the one of PyTorch's schedulers that `scheduler` names."""
    if cfg.scheduler is None:
        return WarmupThenDecay(optimizer, cfg.schedule, cfg.epochs, steps_per_epoch)

    return torch_scheduler(cfg, optimizer, cfg.epochs * steps_per_epoch)


class WarmupThenDecay(LRScheduler):
    """The built-in schedule: a function of the step, so a resumed run follows changed keys."""

    def __init__(
        self, optimizer: Optimizer, keys: DictConfig, epochs: int, steps_per_epoch: int
    ) -> None:
        self.steps = epochs * steps_per_epoch
        self.warmup = round(keys.warmup_epochs * steps_per_epoch)
        self.decay, self.step_factor = keys.decay, keys.step_factor
        self.steps_per_drop = keys.step_epochs * steps_per_epoch
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        """Return a step's share of the peak rate. The first is step 1."""
        if step <= self.warmup:
            return step / self.warmup
        if self.decay == "step":
            return self.step_factor ** ((step - 1) // self.steps_per_drop)
        done = (step - 1 - self.warmup) / max(self.steps - self.warmup, 1)
        return 1 - done if self.decay == "linear" else (1 + math.cos(math.pi * done)) / 2

    def get_lr(self) -> list[Any]:
        return [peak * self.factor(self.last_epoch + 1) for peak in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}  # PyTorch's name for the steps taken

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr()):
            group["lr"] = rate * group.get("lr_scale", 1)


def torch_scheduler(cfg: DictConfig, optimizer: Optimizer, steps: int) -> LRScheduler:
    """Build the scheduler of the `scheduler` keys, and check that it lasts for the run."""
    try:
        scheduler = from_keys(cfg.scheduler, optimizer, steps)
    except (TypeError, ValueError, KeyError) as error:
        raise UserError(f"Check the keys of scheduler. {message_of(error)}") from error
    if (total := getattr(scheduler, "total_steps", steps)) < min(steps, cfg.max_steps or steps):
        raise UserError(f"The scheduler ends after {total} steps, and the run takes {steps}.")
    return scheduler


def from_keys(node: DictConfig, optimizer: Optimizer, steps: int) -> LRScheduler:
    """Build one scheduler, with any that are nested in it."""
    given: dict[str, Any] = {}
    if "schedulers" in node:  # of a SequentialLR or a ChainedScheduler
        given["schedulers"] = [from_keys(each, optimizer, steps) for each in node.schedulers]
    if isinstance(node.get("lr_lambda"), DictConfig):
        given["lr_lambda"] = target_of(node.lr_lambda)
    takes_total = "total_steps" in inspect.signature(target_of(node)).parameters
    if takes_total and not {"total_steps", "epochs"} & set(node):
        given["total_steps"] = steps
    if not isinstance(scheduler := instantiate(node, optimizer=optimizer, **given), LRScheduler):
        raise UserError(
            f"{node._target_} is not one of PyTorch's schedulers, nor a subclass of LRScheduler, "
            "so the loop cannot step it. Leave the keys of scheduler out, for a warm-up and a "
            "cosine, or name one in torch.optim.lr_scheduler."
        )
    return scheduler


def scale_rates(optimizer: Optimizer, scheduler: LRScheduler) -> None:
    """Give each group its `lr_scale` times the rate that the scheduler sets, now and at each step.

    The scheduler sees only unscaled rates, so any of its arguments, such as a floor, is scaled too.
    """
    scales = [group.get("lr_scale", 1) for group in optimizer.param_groups]
    for group, scale in zip(optimizer.param_groups, scales):
        group["lr"] *= scale
    if isinstance(scheduler, LRScheduler) and set(scales) != {1}:
        kind = type(scheduler)  # the loop and the checkpoints still know it by its class and name
        scheduler.__class__ = type(kind.__name__, (Scaled, kind), {})
        vars(scheduler)["lr_scales"] = scales


class Scaled:
    """Takes the groups' scales off their rates while a scheduler steps."""

    optimizer: Optimizer
    lr_scales: list[float]  # empty in a run of format 3, whose scheduler has them in its own state

    def step(self, *args: Any, **kwargs: Any) -> None:
        for group, scale in zip(self.optimizer.param_groups, self.lr_scales):
            group["lr"] /= scale or 1
        super().step(*args, **kwargs)  # type: ignore[misc]
        for group, scale in zip(self.optimizer.param_groups, self.lr_scales):
            group["lr"] *= scale


class ModelEma:
    """An exponential moving average of the weights, in `module`, which often scores better.

    With no decay it is switched off, and `module` is the network itself.
    """

    def __init__(self, network: nn.Module, decay: float | None) -> None:
        self.network, self.decay = network, decay
        self.module = copy.deepcopy(network).requires_grad_(False) if decay else network
        # These are copied, since an average of two infinities, as in a mask, is NaN.
        buffers = network.named_buffers() if decay else ()
        self.infinite = {name for name, buffer in buffers if buffer.isinf().any()}

    def update(self, step: int) -> None:
        """Move the average towards the weights: faster at first, or random ones would linger."""
        if self.decay:
            share = max(1 - self.decay, 9 / (9 + step))
            torch._foreach_lerp_(floats_of(self.module), floats_of(self.network), share)
            for name in self.infinite:
                self.module.get_buffer(name).copy_(self.network.get_buffer(name).detach())

    def state_dict(self) -> dict[str, Any] | None:
        return self.module.state_dict() if self.decay else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Restore the average. A run that has had none so far begins one from its weights."""
        if self.decay:
            self.module.load_state_dict(state or self.network.state_dict())


def floats_of(network: nn.Module) -> list[Tensor]:
    """Return the network's weights, and also its batch norm statistics."""
    tensors = *network.parameters(), *network.buffers()
    return [tensor.data for tensor in tensors if tensor.is_floating_point()]
