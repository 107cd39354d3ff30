"""The cores and the memory that this process may really use. A container has less than its host."""

import gc
import math
import os
import resource
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import psutil
import torch

from feedline import world

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


class Sharing:  # distributed/cluster.py sets these, once the ranks have said what each can see
    gpu, ranks_on_gpu = 0, 1
    cores: float | None = None  # this rank's part of those that it may run on


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if psutil.LINUX else set(range(psutil.cpu_count() or 1))


def quota() -> float:
    """Return a container's CPU limit, in cores."""
    quotas = [
        *cgroup_files("cpu", "cpu.max"),
        *cgroup_files("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    limits = [int(quota) / int(period) for quota, period in quotas if quota.isdigit()]
    return min(limits, default=math.inf)


def cores() -> int:
    """Count the cores that this process may run on, or its CPU quota if that is smaller."""
    return math.ceil(min(len(allowed_cores()), quota()))


def cores_per_rank() -> int:
    """Return this rank's share of the cores."""
    mine = Sharing.cores or len(allowed_cores()) / world.local_size()
    return max(1, int(min(mine, quota() / world.local_size())))


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def cgroup_files(controller: str, *names: str) -> Iterator[list[str]]:
    """Yield the words of the named files, for each cgroup (v1 or v2) above this process."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            files = [CGROUPS / controllers / level / name for name in names]
            if all(file.exists() for file in files):
                yield [word for file in files for word in file.read_text().split()]


def free_memory() -> int:
    """Return the bytes of host memory that can still be taken, within any container's limit."""
    free = [psutil.virtual_memory().available]
    for limit, used, *words in chain(
        cgroup_files("memory", "memory.max", "memory.current", "memory.stat"),
        cgroup_files("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "memory.stat"),
    ):
        if limit.isdigit():  # cached files count as used, but make way when memory is needed
            stat = dict(zip(words[::2], map(int, words[1::2])))
            kinds = "active_file", "inactive_file"
            files = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in kinds)
            free.append(int(limit) - int(used) + files)
    return max(0, min(free))


def free_at_peak() -> int:
    """Return `free_memory` as if this process held its peak, as it will again in a CPU step."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    return free_memory() - max(0, peak - psutil.Process().memory_info().rss)


def release_memory() -> None:
    """Return the GPU and pinned memory that PyTorch keeps for reuse."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()  # torch 2.11 has no public name for it
