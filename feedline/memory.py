"""How much memory a cache may take, and giving back what PyTorch holds."""

import gc
import resource
from itertools import chain

import psutil
import torch

from feedline.machine import cgroup_files


def free_memory() -> int:
    """Bytes of host memory that can still be taken, within any container's limit."""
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
    """As if this process held the most that it ever has, as it will again in a step on the CPU."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    return free_memory() - max(0, peak - psutil.Process().memory_info().rss)


def release_memory() -> None:
    """Return the GPU and pinned memory that PyTorch keeps for reuse."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()  # torch 2.11 has no public name for it
