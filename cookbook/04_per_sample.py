"""Each sample must be processed differently. Can I still batch?

Three kinds of "differently", each as a loop over samples and as a few calls for the whole batch.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap

from cookbook import lab

BATCH, SIDE = lab.size((256, 64), (16, 16))
Work = Callable[[], Tensor]


def network() -> nn.Module:
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 3, 3, padding=1)
    return nn.Sequential(*layers).to(lab.DEVICE)


def own_parameters(images: Tensor) -> tuple[Work, Work]:
    """Each sample has its own warp and gamma. Make them tensors with a row per sample."""
    warps = (torch.eye(2, 3) + 0.2 * torch.randn(BATCH, 2, 3)).to(lab.DEVICE)
    gammas = 0.5 + torch.rand(BATCH, device=lab.DEVICE)

    def warp(images: Tensor, matrices: Tensor) -> Tensor:
        grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, align_corners=False)

    def loop() -> Tensor:
        each = zip(images, warps, gammas.tolist())
        return torch.cat(
            [warp(image[None] ** gamma, matrix[None]) for image, matrix, gamma in each]
        )

    def batched() -> Tensor:
        return warp(images ** gammas[:, None, None, None], warps)

    return loop, batched


def own_weights(images: Tensor) -> tuple[Work, Work]:
    """Each sample has its own network, all of one shape. Stack the weights, and vmap over them."""
    networks = [network() for _ in range(BATCH)]
    weights, _ = stack_module_state(networks)

    def loop() -> Tensor:
        return torch.stack([net(image) for net, image in zip(networks, images)])

    def batched() -> Tensor:
        return vmap(lambda own, image: functional_call(networks[0], own, image))(weights, images)

    return loop, batched


def own_branch(images: Tensor) -> tuple[Work, Work]:
    """Each sample takes one of a few branches. Call each branch once, on its group."""
    branches: list[Callable[[Tensor], Tensor]] = [
        network(),
        network(),
        lambda group: F.avg_pool2d(group, 3, stride=1, padding=1),
        lambda group: 1 - group,
    ]
    choices = torch.randint(len(branches), (BATCH,))  # on the CPU: finding a group then never waits

    def loop() -> Tensor:
        return torch.cat([branches[k](image[None]) for k, image in zip(choices.tolist(), images)])

    def batched() -> Tensor:
        result = torch.empty_like(images)
        for k, branch in enumerate(branches):
            rows = (choices == k).nonzero()[:, 0].to(images.device, non_blocking=True)
            result[rows] = branch(images[rows])
        return result

    return loop, batched


if __name__ == "__main__":
    lab.introduce(__doc__)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False  # so that any difference is float32's rounding
    timed = lab.has_gpu_for("the speeds, since a loop's cost lies in launching kernels")
    headings = ["Loop, images/s", "Batched, images/s", "Gain"] if timed else []
    lab.table(f"{BATCH} images of 3 x {SIDE} x {SIDE}", "", "Largest difference", *headings)
    batch = torch.rand(BATCH, 3, SIDE, SIDE, device=lab.DEVICE)
    for case in own_parameters, own_weights, own_branch:
        loop, batched = case(batch)
        cells: list[object] = [f"{(loop() - batched()).abs().max():.0e}"]
        if timed:
            slow, fast = lab.speed(loop, BATCH, calls=5), lab.speed(batched, BATCH, calls=50)
            cells += slow, fast, f"{fast.mean / slow.mean:.0f} x"
        lab.row(f"`{case.__name__}`", *cells)
