"""How many ranks share this machine, for feedline.Loader, which may not wait for the others."""

import os
import re
import socket
from contextlib import suppress

import torch
import torch.distributed as dist

from feedline import machine, world


def announce() -> None:
    """Leave this rank's host in the process group's store. That waits for no other rank."""
    if world.size() > 1 and "LOCAL_WORLD_SIZE" not in os.environ:
        with suppress(RuntimeError):  # the rank that holds the store may have finished
            store().set(str(world.rank()), socket.gethostname())


def count(world_size: int, device: torch.device) -> int:
    """Count this machine's ranks: by the launcher's variables, by `announce`, or one per GPU."""
    if said := int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or srun_tasks_here(world_size):
        return said
    if world.size() > 1:
        announce()
        with suppress(RuntimeError):
            if store().check(ranks := [str(rank) for rank in range(world.size())]):
                return store().multi_get(ranks).count(socket.gethostname().encode())
    return min(world_size, torch.cuda.device_count()) if device.type == "cuda" else world_size


def cores(world_size: int, ranks_here: int) -> int:
    """Return this rank's share of the cores. srun may already have bound it to its own."""
    usable = shared = machine.cores()
    if srun_tasks_here(world_size):
        shared = int(os.environ.get("SLURM_CPUS_ON_NODE", usable))
    return max(1, min(usable, shared // ranks_here))


def own_gpu(rank: int, world_size: int) -> int:
    """Return the GPU that the program has selected, or else the one of the local rank."""
    local_rank = os.environ["SLURM_LOCALID"] if srun_tasks_here(world_size) else rank
    own = int(os.environ.get("LOCAL_RANK", local_rank)) % torch.cuda.device_count()
    if not torch.cuda.is_initialized() or (current := torch.cuda.current_device()) == own:
        return own
    # GPU 0 is also current in a program that selects none, and only moves its model to its own.
    # Selecting a GPU, like using it, creates a context there.
    in_use = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    return current if current or (in_use(0) and not in_use(own)) else own


def srun_tasks_here(world_size: int) -> int:
    """Count srun's tasks on this machine, or return 0 if the ranks are not its tasks."""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as 8(x2),4
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    by_node = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    return by_node[int(os.environ.get("SLURM_NODEID", 0))] if sum(by_node) == world_size else 0


def store() -> dist.Store:
    return dist.PrefixStore("feedline/hosts", dist.distributed_c10d._get_default_store())
