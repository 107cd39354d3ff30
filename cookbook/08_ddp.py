"""Why does DDP lose speed that one rank does not?

One rank trains ResNet-18 with and without DDP. Alone, it has no network or other rank to wait for.
"""

import os
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from cookbook import lab, rig
from feedline.speed.timing import Stopwatch
from feedline.training import cuda_graph
from train import train_step


def host_ms(watch: Stopwatch) -> str:
    """The time that the host takes to queue a step."""
    step, times = watch.train_step, []

    def timed(*args: Any) -> Any:
        torch.cuda.current_stream().synchronize()  # a full queue would make the host wait
        began = time.perf_counter()
        loss = step(*args)
        times.append(1000 * (time.perf_counter() - began))
        return loss

    watch.train_step = timed
    watch.run(lab.size(24, 2))
    return f"{median(times):.1f}"


def measure(name: str, bench: rig.Rig, step: Callable[..., Any]) -> None:
    bench.step = step
    with bench.no_loader() as watch:
        ceiling, alone = rig.speed(watch, 8), host_ms(watch)
    with bench.loader("gpu_decode") as watch:
        fed, beside = rig.speed(watch, 32), host_ms(watch)
    lab.row(name, ceiling, fed, f"{fed.mean / ceiling.mean:.0%}", alone, beside)


if __name__ == "__main__":
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # as train.py does
    lab.introduce(__doc__)
    keys = "model=resnet18", f"batch_size={lab.size(256, 16)}", *rig.photo_keys()
    if lab.has_gpu_for("NCCL and CUDA graphs, and so every figure"):
        headings = "Ceiling", "With `gpu_decode`", "Of ceiling", "Host ms, alone", "Beside it"
        lab.table("Images/s, and the host's time to queue a step", "", *headings)
        for name in "No DDP", "DDP":
            if name == "DDP":
                dist.init_process_group(
                    "cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1
                )
            bench = rig.Rig(*keys)
            replay = bench.step
            measure(f"{name}, eager", bench, train_step)
            measure(f"{name}, CUDA graph", bench, replay)
        cuda_graph.release_all()
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with (bench := rig.Rig(*keys)).no_loader() as watch:
            watch.run(2)
        print(f"The step runs in {type(bench.learner.model).__name__} on the CPU too.")
    dist.destroy_process_group()
