"""What keeps the ranks equal, and a resumed run equal to an unbroken one, beside DDP."""

import random
from itertools import compress, groupby
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from feedline import world
from feedline.checkpoints.state import module_of
from feedline.data.plan import random_bits
from feedline.errors import Diverged
from feedline.tasks import Task


def seed_step(seed: int, step: int, device: torch.device) -> None:
    """Seed every global generator from the step and the rank, so that none needs saving."""
    number = random_bits(np.array([step]), "model", seed, world.rank()).item()
    random.seed(number)
    np.random.seed(number % 2**32)
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.manual_seed(number)


def check_finite(value: nn.Module | Task | Tensor | float, name: str, step: int) -> None:
    """Stop all ranks if a number, or a network's or task's weights, are NaN or infinite on any."""
    if isinstance(value, nn.Module | Task):  # a buffer may be infinite on purpose, as a mask is
        sound = [weight.isfinite().all() for weight in module_of(value).parameters()]
        sound += [~buffer.isnan().any() for buffer in module_of(value).buffers()]
    else:
        sound = [torch.as_tensor(value).isfinite().all()]
    if world.largest(int(not all(sound))):
        raise Diverged(
            f"The {name} became NaN or infinite by step {step}, so the run stopped. Any checkpoint "
            "is from before that. Try a lower optim.lr, a longer warm-up, or clip_grad=1."
        )


def synchronise(model: nn.Module, task: Task) -> None:
    """Average the gradients that DDP has not, and give all ranks rank 0's model buffers."""
    if isinstance(model, DistributedDataParallel) and model.gradient_as_bucket_view:
        finish_all_reduce(model)
    if world.size() > 1:
        average_gradients([each for each in module_of(task).parameters() if each.requires_grad])
        share_buffers(model)


def finish_all_reduce(model: DistributedDataParallel) -> None:
    """Give DDP zeros for the weights that this rank's last pass has not used, since it awaits them.

    A weight that no rank has used in the step ends with no gradient, as it would on one rank.
    DDP's own find_unused_parameters would search autograd's graph in every step of every model.
    """
    weights = [weight for weight in model._module_parameters if weight.requires_grad]
    gradients = [weight.grad for weight in weights]
    # DDP replaces each gradient that it has taken with a view of its bucket.
    awaited = [w for w, grad in zip(weights, gradients) if grad is None or grad._base is None]
    if awaited:
        torch.autograd.backward(awaited, [torch.zeros_like(weight) for weight in awaited])
    users = torch.tensor([grad is not None for grad in gradients], dtype=torch.int32)
    counting: Any = dist.all_reduce(users, async_op=True)  # on the host, and usually not waited for
    if awaited:
        counting.wait()
        for weight in compress(weights, (users == 0).tolist()):
            weight.grad = None


def average_gradients(weights: list[nn.Parameter]) -> None:
    """Average these gradients as DDP would. A weight may take no part in a step, on any rank."""
    if not weights:
        return
    users = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.int32)
    dist.all_reduce(users)  # on the host, so the GPU does not wait
    for weight, count in zip(weights, users.tolist()):
        if count:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            dist.all_reduce(weight.grad.div_(world.size()))


@torch.no_grad()
def share_buffers(model: nn.Module) -> None:
    """Give every rank the buffers of rank 0, which are those saved.

    DDP would do this before each forward pass, and so break a step that makes two of them.
    """
    by_type = sorted(model.buffers(), key=lambda buffer: str(buffer.dtype))
    for _, alike in groupby(by_type, lambda buffer: buffer.dtype):
        buffers = list(alike)
        flat = torch.cat([buffer.flatten() for buffer in buffers])
        dist.broadcast(flat, src=0)
        pieces = flat.split([buffer.numel() for buffer in buffers])
        torch._foreach_copy_(buffers, [piece.view_as(b) for piece, b in zip(pieces, buffers)])


class SumOfWeights(nn.Module):
    """Gives every weight of a network a gradient, without running it."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.weights = [each for each in network.parameters() if each.requires_grad]

    def forward(self) -> Tensor:
        return torch.stack([weight.sum().float() for weight in self.weights]).sum()


def warm_up_buckets(model: DistributedDataParallel) -> None:
    """Give DDP a backward pass that runs no model, since it regroups its gradients after the first.

    A resumed run would otherwise add up its first gradients in another order than an unbroken one.
    """
    network = model.module
    model.module = SumOfWeights(network)
    model().backward()
    model.module = network
    model.zero_grad()
