"""Does DDP copy my pinned batch with non_blocking? Does pinning help without it?

One DDP rank trains ResNet-50 on a batch that is ready on the host, and moves it in each way.
"""

import tempfile
import time
from collections.abc import Callable
from statistics import median

import timm
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cookbook import lab

BATCH, SIDE, STEPS = lab.size((256, 224, 8), (4, 32, 2))
Move = Callable[[Tensor], Tensor]


def blocking(images: Tensor) -> Tensor:
    return images.to(lab.DEVICE)


def non_blocking(images: Tensor) -> Tensor:
    return images.to(lab.DEVICE, non_blocking=True)


def untouched(images: Tensor) -> Tensor:
    return images


class Model(nn.Module):
    """Notes what arrives, and when the host gets to the first layer."""

    def __init__(self, move: Move) -> None:
        super().__init__()
        self.network, self.move = timm.create_model(lab.size("resnet50", "resnet18")), move

    def forward(self, images: Tensor) -> Tensor:
        self.received = images
        images = self.move(images)
        self.reached = time.perf_counter()
        with torch.autocast(lab.DEVICE.type, torch.bfloat16, enabled=lab.GPU):
            return self.network(images)


def measure(name: str, images: Tensor, before: Move = untouched, inside: Move = untouched) -> None:
    """`before` moves the batch before DDP gets it, and `inside` moves it in forward."""
    model = Model(inside).to(lab.DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    # Given device_ids, DDP moves the inputs itself, and forward would find nothing left to move.
    ddp = DistributedDataParallel(model, device_ids=[0] if inside is untouched else None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0, fused=True)
    blocked = []

    def step() -> None:
        began = time.perf_counter()
        outputs = ddp(before(images))
        blocked.append(1000 * (model.reached - began))
        outputs.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    speed = lab.speed(step, BATCH, STEPS)  # each repeat begins with an idle GPU
    idle, busy = median(blocked[STEPS::STEPS]), median(blocked[STEPS + 1 :: STEPS])
    lab.row(name, f"{idle:.1f}", f"{busy:.1f}", speed)


def main() -> None:
    pageable = torch.rand(BATCH, 3, SIDE, SIDE).contiguous(memory_format=torch.channels_last)
    model, there = Model(untouched).to(lab.DEVICE), non_blocking(pageable)
    DistributedDataParallel(model, device_ids=[0] if lab.GPU else None)(there)
    print(f"\nA batch already on {lab.DEVICE} reaches forward uncopied: {model.received is there}")

    if lab.has_gpu_for("every copy, and so the whole table"):
        torch.backends.cudnn.benchmark = True
        pinned = pageable.pin_memory()
        headings = "Host blocked, ms: GPU idle", "GPU busy", "images/s"
        lab.table(f"A batch of {pageable.nbytes / 1e6:.0f} MB", "", *headings)
        measure("No copy: already on the GPU", there)
        measure("Pageable", pageable, before=blocking)
        measure("Pageable, `non_blocking`", pageable, before=non_blocking)
        measure("Pinned", pinned, before=blocking)
        measure("Pinned, `non_blocking`", pinned, before=non_blocking)
        measure("Pinned, left to DDP", pinned)
        measure("Pinned, `non_blocking`, inside `forward`", pinned, inside=non_blocking)


if __name__ == "__main__":
    lab.introduce(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        backend = "nccl" if lab.GPU else "gloo"
        dist.init_process_group(backend, f"file://{scratch}/store", rank=0, world_size=1)
        main()
        dist.destroy_process_group()
