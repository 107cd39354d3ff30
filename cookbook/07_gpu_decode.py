"""Why is GPU JPEG decoding fast alone and slow in training?

`gpu_decode` is timed alone and beside ResNet-18, with one of its settings changed at a time.
"""

import os
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import torch.multiprocessing as mp

from cookbook import lab, rig

PER_IMAGE = {"_target_": "cookbook.untuned.tensor_per_image"}
VARIANTS: dict[str, dict[str, Any]] = {  # see untuned.py
    "As shipped": {},
    "One thread and stream": {"streams": 1},
    "Files read in threads": {"_target_": "cookbook.untuned.read_in_threads"},
    "A tensor for each image": PER_IMAGE,
}


def race(_process: int, queues: int) -> None:
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = str(queues)
    keys = "model=resnet18", f"batch_size={lab.size(256, 16)}", *rig.photo_keys()
    bench = rig.Rig(*keys)
    ceiling = bench.ceiling()
    title = f"{queues} CUDA queues, in images/s. The ceiling is {ceiling}"
    lab.table(title, "", "Alone", "In training", "Of ceiling")
    for name, changes in list(VARIANTS.items())[: None if queues == 32 else 1]:
        with bench.loader("gpu_decode", **changes) as watch:
            training, alone = rig.speed(watch, 16), rig.speed(watch, 16, train=False)
        lab.row(name, alone, training, f"{training.mean / ceiling.mean:.0%}")
    if queues == 32:
        profile_the_host(rig.Rig(*keys, "cuda_graph=false"))


def profile_the_host(bench: rig.Rig) -> None:
    """An eager step's backward pass is queued by C++, without the GIL. The rest needs it."""
    ceiling = bench.ceiling()
    title = f"No CUDA graph: the host's ms to queue a step. The ceiling is {ceiling}"
    lab.table(title, "Beside it", "Backward", "The rest", "Of ceiling")
    for name, keys in ("Nothing", None), ("`gpu_decode`", {}), ("A tensor each", PER_IMAGE):
        with bench.no_loader() if keys is None else bench.loader("gpu_decode", **keys) as watch:
            share = rig.speed(watch, 16).mean / ceiling.mean
            backward: list[float] = []
            with patch.object(torch.Tensor, "backward", rig.timed(torch.Tensor.backward, backward)):
                rest = rig.host_ms(watch) - median(backward)
        lab.row(name, f"{median(backward):.1f}", f"{rest:.1f}", f"{share:.0%}")


if __name__ == "__main__":
    lab.introduce(__doc__)
    if lab.has_gpu_for("nvJPEG, and so every figure"):
        for count in 8, 32:  # CUDA reads the setting as it starts, so each needs a new process
            mp.spawn(race, (count,))
    else:
        with rig.Rig(*rig.photo_keys()).loader("gpu_decode") as watch:
            watch.run(2)
        print("loader=gpu_decode feeds the training step on the CPU too, without nvJPEG.")
