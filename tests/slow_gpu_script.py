"""As slow_script.py, for faults that need a GPU: python slow_gpu_script.py FAULT

Its step keeps the GPU busy for STEP seconds, and the host for half as long.
"""

import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset

STEP, BATCH = 0.04, 16
FAULT = sys.argv[1]


class Samples(Dataset):
    def __len__(self):
        return BATCH * 10_000

    def __getitem__(self, index):
        if FAULT == "cuda_in_loader":
            return torch.rand(500_000).cuda()[:8]
        return torch.ones(8)


def cycles_in_a_step():
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(3):  # the GPU's clock has to rise first
        began.record()
        torch.cuda._sleep(200_000_000)
        ended.record()
    ended.synchronize()
    return round(200_000_000 * 1000 * STEP / began.elapsed_time(ended))


if __name__ == "__main__":
    model, cycles = torch.nn.Linear(8, 1).cuda(), cycles_in_a_step()
    workers, pin = int(FAULT != "cuda_in_loader"), FAULT in ("healthy", "blocking_copy")
    done = torch.cuda.Event()
    for batch in DataLoader(Samples(), BATCH, num_workers=workers, pin_memory=pin):
        batch = batch.cuda(non_blocking=FAULT == "healthy")
        time.sleep(STEP / 2)  # which overlaps with the last step, unless the copy waited for it
        done.synchronize()  # as a real step's many kernels would, this keeps the host's lead short
        done.record()
        torch.cuda._sleep(cycles)
        model(batch).sum().backward()
