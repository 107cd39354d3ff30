"""Why does DDP lose speed that one rank does not?

One rank trains ResNet-18 with and without DDP. Alone, it has no network or other rank to wait for.
"""

import torch.distributed as dist

from cookbook import lab, rig
from feedline.graphs import release_graphs


def measure(name: str, bench: rig.Rig) -> None:
    with bench.no_loader() as watch:
        ceiling, alone = rig.speed(watch, 8), rig.host_ms(watch)
    with bench.loader("gpu_decode") as watch:
        fed, beside = rig.speed(watch, 32), rig.host_ms(watch)
    lab.row(name, ceiling, fed, f"{fed.mean / ceiling.mean:.0%}", f"{alone:.1f}", f"{beside:.1f}")


def race(name: str, keys: tuple[str, ...]) -> None:
    kinds = {"false": "eager", "auto": "passes replayed", "true": "whole step replayed"}
    for setting, kind in kinds.items():
        measure(f"{name}, {kind}", rig.Rig(*keys, f"cuda_graph={setting}"))


if __name__ == "__main__":
    lab.introduce(__doc__)
    keys = "model=resnet18", f"batch_size={lab.size(256, 16)}", *rig.photo_keys()
    if lab.has_gpu_for("NCCL and CUDA graphs, and so every figure"):
        headings = "Ceiling", "With `gpu_decode`", "Of ceiling", "Host ms, alone", "Beside it"
        lab.table("Images/s, and the host's time to queue a step", "", *headings)
        race("No DDP", keys)
        dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
        race("DDP", keys)
        release_graphs()
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with (bench := rig.Rig(*keys)).no_loader() as watch:
            watch.run(2)
        print(f"The step runs in {type(bench.model).__name__} on the CPU too.")
    dist.destroy_process_group()
