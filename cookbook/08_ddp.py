"""Why does DDP lose speed that one rank does not?

One rank trains ResNet-18 with and without DDP. Alone, it has no network or other rank to wait for.
"""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from cookbook import lab, rig
from feedline.config.command_line import compose
from feedline.training import cuda_graph
from train import ddp_setup, train_step


def measure(name: str, bench: rig.Rig, step: Callable[..., Any]) -> None:
    bench.step = step
    with bench.no_loader() as watch:
        ceiling, alone = rig.speed(watch, 8), rig.host_ms(watch)
    with bench.loader("gpu_decode") as watch:
        fed, beside = rig.speed(watch, 32), rig.host_ms(watch)
    lab.row(name, ceiling, fed, f"{fed.mean / ceiling.mean:.0%}", f"{alone:.1f}", f"{beside:.1f}")


def race(name: str, bench: rig.Rig) -> None:
    replay = bench.step
    measure(f"{name}, eager", bench, train_step)
    measure(f"{name}, CUDA graph", bench, replay)


if __name__ == "__main__":
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # as train.py does
    lab.introduce(__doc__)
    keys = "model=resnet18", f"batch_size={lab.size(256, 16)}", *rig.photo_keys()
    if lab.has_gpu_for("NCCL and CUDA graphs, and so every figure"):
        headings = "Ceiling", "With `gpu_decode`", "Of ceiling", "Host ms, alone", "Beside it"
        lab.table("Images/s, and the host's time to queue a step", "", *headings)
        race("No DDP", rig.Rig(*keys))
        ddp_setup(compose(), dist.HashStore(), rank=0, world_size=1)
        race("DDP", rig.Rig(*keys))
        cuda_graph.release_all()
    else:
        ddp_setup(compose(), dist.HashStore(), rank=0, world_size=1)
        with (bench := rig.Rig(*keys)).no_loader() as watch:
            watch.run(2)
        print(f"The step runs in {type(bench.learner.model).__name__} on the CPU too.")
    dist.destroy_process_group()
