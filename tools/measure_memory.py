"""Runs train.py, and prints the memory in use at the end of each epoch. Linux only.

The GPU's figure is that of the whole GPU, so nothing else should be using it.

python tools/measure_memory.py data=folder data.root=PATH loader=gpu_decode epochs=10
"""

import subprocess
import sys
import tempfile
from contextlib import suppress
from shutil import which

import psutil

from tests.running import curve, family, finish, started

ASK_GPU = "nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader"


def host_mb(processes: list[psutil.Process]) -> float:
    """A page that several of them share counts once."""
    return sum(process.memory_full_info().pss for process in processes) / 1e6


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        started(*sys.argv[1:], f"run_dir={folder}") as training,
    ):
        epochs = 0
        while training.poll() is None:
            with suppress(subprocess.TimeoutExpired, psutil.NoSuchProcess):
                if (done := len(curve(folder, "val/loss"))) > epochs:
                    epochs, host = done, host_mb(family(training))
                    gpu = subprocess.check_output(ASK_GPU, text=True) if which(ASK_GPU[0]) else "-"
                    print(f"epoch {epochs}: host {host:,.0f} MB, GPU {gpu.strip()}")
                training.communicate(timeout=0.2)
        print(finish(training))
