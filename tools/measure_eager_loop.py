"""feedline.Loader, and DALI if it is installed, in a plain ResNet-18 loop that reads every loss.

python tools/measure_eager_loop.py PATH     where PATH holds train/
"""

import sys
import time
from collections import deque
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import count, islice, repeat

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models import resnet18

import feedline

BATCH, STEPS = 256, 48


def speeds(model: torch.nn.Module, batches: Iterator[tuple[Tensor, Tensor]]) -> list[int]:
    """Images a second in three stretches, after one to warm up."""
    optimizer, found = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), []
    for _ in range(4):
        began = time.perf_counter()
        for images, targets in islice(batches, STEPS):
            with torch.autocast("cuda", torch.bfloat16):
                loss = F.cross_entropy(model(images), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
        found.append(round(STEPS * BATCH / (time.perf_counter() - began)))
    return found[1:]


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    model = resnet18().to("cuda", memory_format=torch.channels_last)
    rows = {}
    for strategy in "gpu_decode", "cached":
        with feedline.Loader(sys.argv[1], BATCH, strategy=strategy) as loader:
            (one,) = deque(loader, maxlen=1)  # an epoch starts the decoders, and fills the cache
            rows[strategy] = speeds(model, (batch for _ in count() for batch in loader))
    ceiling = speeds(model, repeat(one))
    if find_spec("nvidia.dali"):
        from feedline.benchmark import dali

        jobs = loader.feed.plan.train_jobs(0, sys.maxsize)
        batches = dali.load(loader.feed.dataset, jobs, loader.device, 16, {})
        rows["DALI"] = speeds(model, ((batch.images, batch.targets) for batch in batches))
    for name, found in ({"The ceiling": ceiling} | rows).items():
        print(f"{name}: {found} images/s, {sum(found) / sum(ceiling):.1%}")
