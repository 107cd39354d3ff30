"""The benchmark's ceiling beside a hand-written training step, on a GPU, in turns.

python tests/measure_bare_step.py data=folder data.root=PATH model=resnet18 batch_size=256
"""

import sys
import time

import timm
import torch
from running import configure

from feedline.runtime import process, setup
from feedline.runtime.timing import stopwatch
from train import train_step


def compare(cfg, dataset, learner, take_step, steps=30):
    model = timm.create_model(cfg.model.name, num_classes=len(dataset.classes))
    model = model.to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, weight_decay=1e-4, fused=True)
    model = torch.compile(model) if cfg.compile else model

    def bare(batch):
        began = time.perf_counter()
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(batch.images), batch.targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return steps * cfg.batch_size / (time.perf_counter() - began)

    with stopwatch(learner, take_step, dataset) as watch:
        _warm_up, *turns = [(bare(watch.spare), watch.run(steps)[0]) for _ in range(3)]
    for theirs, ours in turns:
        print(f"hand-written {theirs:,.0f}, ceiling {ours:,.0f} images/s: {ours / theirs:.1%}")


if __name__ == "__main__":
    cfg = configure(*sys.argv[1:])
    dataset, _, learner = setup.assemble(cfg, process.prepare(cfg))
    compare(cfg, dataset, learner, setup.prepare_step(learner, train_step))
