"""An exponential moving average (EMA) of the weights, which often scores better than they do."""

import copy

import torch
from torch import Tensor, nn


class ModelEma:
    module: nn.Module  # a copy of the network that holds the average

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.module, self.decay = copy.deepcopy(network).requires_grad_(False), decay
        self.mine, self.theirs = floats_of(self.module), floats_of(network)
        self.share = self.mine[0].new_zeros(())  # on the device: a CUDA graph would record a float

    def begin_step(self, step: int) -> None:
        """Early steps count for more, or the first, random weights would linger."""
        self.share.fill_(max(1 - self.decay, 9 / (9 + step)))

    def update(self) -> None:
        """mine += share * (theirs - mine), in a few kernels for all the tensors."""
        changes = torch._foreach_sub(self.theirs, self.mine)
        torch._foreach_mul_(changes, self.share)
        torch._foreach_add_(self.mine, changes)


def floats_of(network: nn.Module) -> list[Tensor]:
    """Its weights, and also its batch norm statistics."""
    tensors = *network.parameters(), *network.buffers()
    return [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
