"""An exponential moving average (EMA) of the weights, which often scores better than they do."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


class ModelEma:
    module: nn.Module  # a copy of the network that holds the average

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.module, self.decay = copy.deepcopy(network).requires_grad_(False), decay
        self.network = network

    def update(self, step: int) -> None:
        """Early steps count for more, or the first, random weights would linger."""
        share = max(1 - self.decay, 9 / (9 + step))
        torch._foreach_lerp_(floats_of(self.module), floats_of(self.network), share)

    def state_dict(self) -> dict[str, Any]:
        return self.module.state_dict()

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """A run that has had no average so far begins one from its weights."""
        self.module.load_state_dict(state or self.network.state_dict())


def floats_of(network: nn.Module) -> list[Tensor]:
    """Its weights, and also its batch norm statistics."""
    tensors = *network.parameters(), *network.buffers()
    return [tensor.data for tensor in tensors if tensor.is_floating_point()]
