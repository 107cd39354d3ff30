"""What keeps the ranks equal, and a resumed run equal to an unbroken one, beside DDP."""

import math
import random
from itertools import compress, groupby
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from feedline import world
from feedline.checkpoints.state import module_of
from feedline.data.plan import random_bits
from feedline.errors import Diverged, UserError
from feedline.tasks import Task

AT_FIRST: WeakKeyDictionary[nn.Module, tuple[list[nn.Parameter], ...]] = WeakKeyDictionary()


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


def check_equal(network: nn.Module, task: Task, step: int) -> None:
    """Stop all ranks if their trained weights have drifted apart. The host waits for the GPU."""
    if world.size() == 1:
        return
    both = nn.ModuleDict({"model": network, "task": module_of(task)})
    weights = {name: each.detach() for name, each in both.named_parameters() if each.requires_grad}
    norms = torch.stack([norm.float() for norm in torch._foreach_norm([*weights.values()])])
    first, *others = world.gather(dict(zip(weights, norms.tolist())))
    for rank, other in enumerate(others, 1):
        for name in first | other:  # unlike GPUs may round the optimiser's step differently
            if not math.isclose(first.get(name, -1), other.get(name, -1), rel_tol=1e-5):
                raise UserError(
                    f"By step {step}, rank {rank} had another {name} than rank 0, so the run "
                    "stopped. Gradients are averaged only if the step calls `model` itself, and "
                    "not model.module or the bare network. For the features before the head, use "
                    "feedline.tasks.head_inputs(model)."
                )


def synchronise(model: nn.Module, task: Task) -> None:
    """Average the gradients that DDP has not, and give all ranks rank 0's model buffers."""
    unfrozen: list[nn.Parameter] = []  # since DDP was built
    if isinstance(model, DistributedDataParallel) and model.gradient_as_bucket_view:
        bucketed, frozen_at_first = weights_at_first(model)
        finish_all_reduce(bucketed)
        unfrozen = [weight for weight in frozen_at_first if weight.requires_grad]
    if world.size() > 1:
        own = [weight for weight in module_of(task).parameters() if weight.requires_grad]
        average_gradients(unfrozen + own)
        share_buffers(model)


def weights_at_first(model: DistributedDataParallel) -> tuple[list[nn.Parameter], ...]:
    """Return the weights that DDP averages, and those that it left out because they were frozen."""
    if model not in AT_FIRST:
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        AT_FIRST[model] = trained, [each for each in model.parameters() if not each.requires_grad]
    return AT_FIRST[model]


def finish_all_reduce(weights: list[nn.Parameter]) -> None:
    """Give DDP zeros for the weights that this rank's last pass has not used, since it awaits them.

    A weight that no rank has used in the step ends with no gradient, as it would on one rank.
    DDP's own find_unused_parameters would search autograd's graph in every step of every model.
    """
    gradients = [weight.grad for weight in weights]
    # DDP replaces each gradient that it has taken with a view of its bucket.
    awaited = [w for w, grad in zip(weights, gradients) if grad is None or grad._base is None]
    if awaited:
        frozen = [weight.requires_grad_(True) for weight in awaited if not weight.requires_grad]
        torch.autograd.backward(awaited, [torch.zeros_like(weight) for weight in awaited])
        for weight in frozen:
            weight.requires_grad_(False)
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
    """Gives each of these weights a gradient, without running their network."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = weights

    def forward(self) -> Tensor:
        return torch.stack([weight.sum().float() for weight in self.weights]).sum()


def warm_up_buckets(model: DistributedDataParallel) -> None:
    """Give DDP a backward pass that runs no model, since it regroups its gradients after the first.

    A resumed run would otherwise add up its first gradients in another order than an unbroken one.
    """
    network = model.module
    model.module = SumOfWeights(weights_at_first(model)[0])
    model().backward()
    model.module = network
    model.zero_grad()
