"""Does the all-reduce overlap the backward pass?

Two ranks train ResNet-50, and a profiler's trace of one step shows when rank 0's all-reduces begin.
"""

import json
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from cookbook import lab, rig
from feedline.graphs import release_graphs

# NCCL takes two ranks on one GPU only if they seem to be on two machines.
THROUGH_SOCKETS = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def trace_one_step(name: str, file: Path, *keys: str) -> None:
    model = lab.size("model=resnet50", "model=resnet18")
    bench = rig.Rig(model, *rig.photo_keys(), f"batch_size={lab.size(512, 4)}", *keys)
    lab.now()  # which waits for the GPU
    with torch.profiler.profile() as profiler:
        bench.step(bench.first_batch)
        lab.now()
    if dist.get_rank() == 0:
        profiler.export_chrome_trace(str(file))
        lab.row(name, *overlap_in(json.loads(file.read_text())["traceEvents"]))


def overlap_in(events: list[dict]) -> tuple[int, str]:
    """The number of all-reduces, and the share of the computing that follows the first's start."""
    if lab.GPU:
        kernels = [each for each in events if each.get("cat") == "kernel"]
        reducing = [each for each in kernels if "AllReduce" in each["name"]]
        computing = [each for each in kernels if "nccl" not in each["name"]]
    else:
        reducing = [each for each in events if each["name"] == "gloo:all_reduce"]
        computing = [each for each in events if each["name"].startswith("aten::convolution")]
    first = min(each["ts"] for each in reducing)
    later = sum(each["dur"] for each in computing if each["ts"] > first)
    return len(reducing), f"{later / sum(each['dur'] for each in computing):.0%}"


def on_rank(rank: int, folder: Path) -> None:
    if torch.cuda.device_count() > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
    else:
        os.environ |= THROUGH_SOCKETS | {"NCCL_HOSTID": f"rank-{rank}"}
    backend = "cpu:gloo,cuda:nccl" if lab.GPU else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    file = folder / "trace.json"
    trace_one_step("Eager", file)
    if lab.GPU:
        with patch("feedline.graphs.passes.HOST_MS", float("inf")):
            trace_one_step("Replayed as CUDA graphs", file)
    if not lab.QUICK:
        trace_one_step("Compiled", file, "compile=true")
        trace_one_step("ViT-S, compiled by block", file, "compile=true", "model=vit_small")
    release_graphs()
    dist.destroy_process_group()


if __name__ == "__main__":
    lab.introduce(__doc__)
    lab.has_gpu_for("NCCL, and the rows of CUDA graphs and compiled code")
    lab.table("One step", "Passes", "All-reduces", "Computing after the first begins")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(on_rank, (Path(scratch),), nprocs=2)
