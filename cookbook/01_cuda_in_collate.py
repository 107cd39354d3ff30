"""Is returning CUDA tensors from a DataLoader bad under DDP?

The same collate_fn runs in three places: in each rank, in forked workers, and in spawned ones.
"""

import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from cookbook import lab

RANKS, BATCH, SHAPE = 2, 32, (3, 32, 32)


def examples() -> TensorDataset:
    torch.manual_seed(0)
    return TensorDataset(torch.rand(8 * BATCH, *SHAPE), torch.rand(8 * BATCH, 1))


def collate_on(device: torch.device, samples: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [torch.stack(column).to(device) for column in zip(*samples)]


def train(loader: DataLoader, device: torch.device) -> Tensor:
    """The weights after one epoch: under DDP, if there is a process group."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 1)).to(device)
    model = DistributedDataParallel(network) if dist.is_initialized() else network
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for images, targets in loader:
        nn.functional.mse_loss(model(images), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(network.parameters()).detach().cpu()


def rank_main(rank: int, folder: str) -> None:
    expected = train(DataLoader(examples(), BATCH), torch.device("cpu"))
    device = torch.device("cuda", rank % torch.cuda.device_count()) if lab.GPU else lab.DEVICE
    # gloo, so that the ranks can share a GPU if there is only one.
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    sampler: DistributedSampler = DistributedSampler(data := examples(), shuffle=False)
    collate = partial(collate_on, device)
    loader = DataLoader(data, BATCH // RANKS, sampler=sampler, collate_fn=collate)
    difference = (train(loader, device) - expected).abs().max()
    for turn in range(RANKS):  # or their lines would run into each other
        if turn == rank:
            lab.row(rank, next(iter(loader))[0].device, f"{difference:.0e}")
        dist.all_reduce(torch.zeros(1))
    dist.destroy_process_group()


def in_workers(workers: int, method: str) -> DataLoader:
    return DataLoader(
        examples(),
        BATCH,
        collate_fn=partial(collate_on, lab.DEVICE),
        num_workers=workers,
        multiprocessing_context=method if workers else None,
    )


def gpu_mb() -> float:
    """In use on the whole GPU, by any process."""
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 1e6


def cost_of_spawned(workers: int) -> None:
    memory, began = gpu_mb(), lab.now()
    batches = iter(in_workers(workers, "spawn"))
    for _ in range(max(workers, 1)):  # one from each
        next(batches)
    lab.row(f"{workers} spawned workers", f"{lab.now() - began:.2f}", f"{gpu_mb() - memory:,.0f}")


def cost_of_device_collate(folder: Path) -> None:
    from cookbook import rig  # here, so that the spawned workers above need not import it

    bench = rig.Rig(*rig.write_examples(folder, 8 * BATCH, SHAPE), f"batch_size={BATCH}")
    memory, began = gpu_mb(), lab.now()
    with bench.loader("device_collate", workers=4):
        name = "`loader=device_collate`, 4 forked workers"
        lab.row(name, f"{lab.now() - began:.2f}", f"{gpu_mb() - memory:,.0f}")


if __name__ == "__main__":
    lab.introduce(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        lab.table("No workers", "Rank", "Its batches are on", "Largest difference in a weight")
        mp.spawn(rank_main, (scratch,), RANKS)

        if lab.has_gpu_for("the error with forked workers, and the cost of spawned ones"):
            torch.ones(1, device=lab.DEVICE)  # any rank has started CUDA by now, for its model
            print("\n## Forked workers\n")
            try:
                print("No error:", next(iter(in_workers(1, "fork")))[0].device)
            except RuntimeError as error:
                print(str(error).strip().splitlines()[-1])

            lab.table("Workers", "", "Seconds to a batch from each", "More GPU memory, MB")
            for count in lab.size([0, 2, 4], [0, 1]):
                cost_of_spawned(count)
            cost_of_device_collate(Path(scratch))
