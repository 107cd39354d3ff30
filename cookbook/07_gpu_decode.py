"""Why is GPU JPEG decoding fast alone and slow in training?

`gpu_decode` is timed alone and beside ResNet-18, with one of its settings changed at a time.
"""

import os
from typing import Any

import torch.multiprocessing as mp

from cookbook import lab, rig
from train import train_step

VARIANTS = {  # see untuned.py
    "Files read in threads": "read_in_threads",
    "Files read by a `DataLoader`": "dataloader",
    "High-priority streams": "high_priority",
}


def race(_process: int, queues: int) -> None:
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = str(queues)
    bench = rig.Rig("model=resnet18", f"batch_size={lab.size(256, 16)}", *rig.photo_keys())
    ceiling = bench.ceiling()

    def measure(name: str, warm_up: int = 1, **keys: Any) -> None:
        with bench.loader("gpu_decode", **keys) as watch:
            watch.run(warm_up, train=False)
            training, alone = rig.speed(watch), rig.speed(watch, train=False)
        lab.row(name, alone, training, f"{training.mean / ceiling.mean:.0%}")

    title = f"{queues} CUDA queues, in images/s. The ceiling is {ceiling}"
    lab.table(title, "", "Alone", "In training", "Of ceiling")
    measure("As shipped", warm_up=lab.size(200, 1))  # a process's first batches are slower
    measure("One thread and stream", streams=1)
    if queues == 32:
        for name, variant in VARIANTS.items():
            measure(name, _target_=f"cookbook.untuned.{variant}")
        bench.step = train_step
        measure(f"No CUDA graph (its own ceiling: {bench.ceiling()})")


if __name__ == "__main__":
    lab.introduce(__doc__)
    if lab.has_gpu_for("nvJPEG, and so every figure"):
        for count in 8, 32:  # CUDA reads the setting as it starts, so each needs a new process
            mp.spawn(race, (count,))
    else:
        with rig.Rig(*rig.photo_keys()).loader("gpu_decode") as watch:
            watch.run(2)
        print("loader=gpu_decode feeds the training step on the CPU too, without nvJPEG.")
