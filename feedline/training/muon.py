"""Muon (Jordan et al., 2024) for convolutions, and SGD with Nesterov's momentum for the rest.

A layer's gradient is ruled by a few directions. Muon gives all of them the same size, and so learns
in far fewer steps. PyTorch's own takes only matrices.
"""

from typing import Any

import torch
from torch import Tensor

from feedline import keys

QUINTIC = 3.4445, -4.7750, 2.0315  # the published polynomial, which drives small values towards 1


class Muon(torch.optim.Optimizer):
    @keys.checked
    def __init__(
        self,
        params: Any,
        lr: keys.Amount,
        momentum: keys.ShareBelow1,
        rounds: keys.Count,
        sgd_scale: keys.Amount,
        sgd_momentum: keys.ShareBelow1,
        weight_decay: keys.Amount,
        capturable: bool = True,
    ) -> None:
        of_muon = {"lr": lr, "momentum": momentum, "rounds": rounds, "capturable": capturable}
        of_sgd = {"sgd_scale": sgd_scale, "sgd_momentum": sgd_momentum}
        super().__init__(params, of_muon | of_sgd | {"weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the weights. In a CUDA graph, the rate is a tensor."""
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                if weight.ndim == 4:
                    update = orthogonal(self.nesterov(weight, group["momentum"]), group["rounds"])
                    # Filters of a fixed size, so that the rate means the same at every step.
                    weight.mul_(len(weight) ** 0.5 / weight.norm().clamp(min=1e-7))
                    weight.sub_(update.float() * group["lr"])
                else:
                    unscaled = group["lr"] / (group.get("lr_scale") or 1)  # as by head_lr_scale
                    update = self.nesterov(weight, group["sgd_momentum"])
                    weight.mul_(1 - unscaled * group["weight_decay"])
                    weight.sub_(update * (group["lr"] * group["sgd_scale"]))

    def nesterov(self, weight: Any, momentum: float) -> Tensor:
        """Update the weight's velocity, and return its gradient with Nesterov's momentum added."""
        if "velocity" not in (state := self.state[weight]):
            state["velocity"] = torch.zeros_like(weight)
        velocity = state["velocity"].mul_(momentum).add_(weight.grad)
        return weight.grad.add(velocity, alpha=momentum)


def orthogonal(update: Tensor, rounds: int) -> Tensor:
    """Bring the update's singular values near 1, by a Newton-Schulz iteration."""
    (a, b, c), x = QUINTIC, update.flatten(1)
    x = x.bfloat16() if x.is_cuda else x  # which is precise enough, and faster there
    x = x / (x.norm() + 1e-7)
    for _ in range(rounds):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.view(update.shape)
