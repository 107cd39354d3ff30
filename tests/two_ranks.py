"""train.py, for two NCCL ranks on a machine that may have only one GPU.

NCCL refuses two ranks on one GPU unless it takes them for two machines. They then talk through
sockets, which shows what is correct, but not what is fast.
"""

import os

import torch

import train
from feedline.distributed import launcher
from feedline.graphs import passes

# Other tests share the GPU, so its timings would not say whether to replay.
passes.HOST_MS = passes.HOST_MS_PER_TENSOR = float(os.environ.get("HOST_MS", "inf"))
passes.TIMED_RUNS = 1

if torch.cuda.device_count() == 1:  # a spawned rank comes here too
    os.environ |= {
        "NCCL_HOSTID": f"rank-{os.getpid()}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    launcher.check_gpus = lambda *_: None

if __name__ == "__main__":
    train.main()
