"""The benchmark's ceiling beside a hand-written training step, on a GPU, in turns.

python tools/measure_bare_step.py data=folder data.root=PATH model=resnet18 batch_size=256
"""

import sys
import time
from typing import Any

import timm
import torch

from feedline.benchmark.timing import Workload
from feedline.data.batch import Batch
from tests.running import assemble


def compare(workload: Workload, steps: int = 30) -> None:
    cfg, dataset = workload.cfg, workload.dataset
    model: Any = timm.create_model(cfg.model.name, num_classes=len(dataset.classes))
    model = model.to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, weight_decay=1e-4, fused=True)
    model = torch.compile(model) if cfg.compile else model

    def bare(batch: Batch) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(batch.images), batch.targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return steps * cfg.batch_size / (time.perf_counter() - began)

    workload.warm_up()
    with workload.stopwatch() as watch:
        _warm_up, *turns = [(bare(workload.first_batch), watch.run(steps)[0]) for _ in range(3)]
    for theirs, ours in turns:
        print(f"hand-written {theirs:,.0f}, ceiling {ours:,.0f} images/s: {ours / theirs:.1%}")


if __name__ == "__main__":
    compare(assemble(*sys.argv[1:]))
