"""How does one process become several, under spawn and under torchrun?

    python cookbook/11_plain_ddp.py
    python cookbook/11_plain_ddp.py --nproc 2
    torchrun --nproc-per-node=2 cookbook/11_plain_ddp.py

This file uses PyTorch alone, so you can copy it whole. Each numbered comment marks something that a
single process does not need.
"""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

BATCH_SIZE, EPOCHS = 48, 3  # the batch is that of all ranks together


def make_data(count: int, seed: int) -> TensorDataset:
    """Draw noisy images of 8 x 8 pixels, whose class says which quarter is brighter."""
    random = torch.Generator().manual_seed(seed)
    targets = torch.randint(4, (count,), generator=random)
    quarters = F.one_hot(targets, 4).view(count, 1, 2, 2).float()
    noise = torch.randn(count, 1, 8, 8, generator=random)
    return TensorDataset(F.interpolate(quarters, 8) + noise, targets)


def train(rank: int, world_size: int, local_rank: int, meeting_place: str | None) -> None:
    # 1. Each rank takes its own GPU, and joins the others. NCCL connects GPUs, and gloo CPUs.
    device = torch.device(f"cuda:{local_rank}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if meeting_place:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, meeting_place, rank=rank, world_size=world_size)

    # 2. Each rank trains on its own part of each batch.
    train_set, val_set = make_data(960, seed=0), make_data(301, seed=1)
    sampler = DistributedSampler[int](train_set, world_size, rank, drop_last=True)
    train_loader = DataLoader(train_set, BATCH_SIZE // world_size, sampler=sampler, drop_last=True)
    # 3. A slice scores each sample once. A DistributedSampler would pad the shares or cut them.
    val_loader = DataLoader(Subset(val_set, range(rank, len(val_set), world_size)), BATCH_SIZE)

    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 4)).to(device)
    # 4. DDP copies rank 0's weights to all, and averages the gradients during each backward pass.
    model = DistributedDataParallel(network) if meeting_place else network
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)  # 5. Without this, every epoch has the same order.
        for images, targets in train_loader:
            loss = F.cross_entropy(model(images.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        # 6. Validation calls the bare network, since the ranks may have unequal numbers of batches.
        network.eval()
        total = torch.zeros((), device=device)
        with torch.no_grad():
            for images, targets in val_loader:
                outputs = network(images.to(device))
                total += F.cross_entropy(outputs, targets.to(device), reduction="sum")
        network.train()
        if meeting_place:
            dist.all_reduce(total)  # 7. Every rank must make this call, to add up their sums.
        if rank == 0:  # 8. One rank prints. It is also the one to save network.state_dict().
            print(f"{world_size} rank(s), epoch {epoch}: loss {total.item() / len(val_set):.4f}")

    if meeting_place:
        dist.destroy_process_group()


def train_spawned(rank: int, world_size: int, meeting_place: str) -> None:
    train(rank, world_size, rank, meeting_place)


if __name__ == "__main__":  # a spawned rank imports this file again, and must not come here
    parser = argparse.ArgumentParser(description="Train a small classifier on one or more ranks.")
    parser.add_argument("--nproc", type=int, default=1, help="ranks to spawn")
    nproc = parser.parse_known_args()[0].nproc
    if "RANK" in os.environ:  # torchrun has started every rank, and tells each which it is
        rank, size, local = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        train(rank, size, local, "env://")
    elif nproc > 1:  # the ranks find each other through a file, so no port can clash
        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(train_spawned, (nproc, f"file://{folder}/store"), nproc)
    else:
        train(0, 1, 0, None)
