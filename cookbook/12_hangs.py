"""Why does my distributed run hang?

Two ranks train on the CPU, with one mistake at a time. When they have stood still for a few
seconds, Python's faulthandler writes down where each one is.
"""

import faulthandler
import linecache
import re
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

PATIENCE = 3  # seconds. A real run needs more than its longest validation or save takes
MISTAKES = "only rank 0 logs", "unequal shares", "a stuck read"


def read_batch(stuck: bool) -> torch.Tensor:
    while stuck:
        time.sleep(1)  # as on a network disk that has stopped answering
    return torch.ones(4, 2)


def train(rank: int, mistake: str, folder: Path) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = DistributedDataParallel(nn.Linear(2, 1))
    steps = 6 if mistake == "unequal shares" and rank == 0 else 5
    with open(folder / f"stack{rank}.txt", "w") as stack:
        for step in range(1, steps + 1):
            faulthandler.dump_traceback_later(PATIENCE, file=stack)  # each call restarts the timer
            loss = model(read_batch(mistake == "a stuck read" and (rank, step) == (1, 4))).sum()
            loss.backward()
            if mistake == "only rank 0 logs" and (rank, step) == (0, 5):
                dist.all_reduce(loss.detach())
        dist.barrier()


def waiting_line(stack: Path) -> str:
    """Wait for a rank's stack, and return the innermost of its lines that is in this file."""
    while not (found := re.search(rf'{Path(__file__).name}", line (\d+) in', text_of(stack))):
        time.sleep(0.1)
    return linecache.getline(__file__, int(found[1])).partition("#")[0].strip()


def text_of(path: Path) -> str:
    return path.read_text() if path.exists() else ""


if __name__ == "__main__":
    print("| Mistake | Rank 0 is at | Rank 1 is at |\n|---|---|---|")
    for mistake in MISTAKES:
        with tempfile.TemporaryDirectory() as folder:
            ranks = mp.start_processes(train, (mistake, Path(folder)), 2, False, True, "fork")
            lines = [waiting_line(Path(folder, f"stack{rank}.txt")) for rank in (0, 1)]
            for process in ranks.processes:
                process.kill()
        print(f"| {mistake.capitalize()} | `{lines[0]}` | `{lines[1]}` |")
