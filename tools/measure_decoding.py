"""How many of a folder's images all the cores decode in a second, with nothing else to do.

python tools/measure_decoding.py FOLDER
"""

import multiprocessing
import sys
import time
from pathlib import Path

import torch
from torchcodec.decoders import decode_image

from feedline import machine

FILES = 2048  # in each repeat


def decode(path: Path) -> None:
    decode_image(path)


if __name__ == "__main__":
    paths = sorted(Path(sys.argv[1]).rglob("*.*"))
    paths = [paths[index] for index in torch.randint(len(paths), (FILES,))]
    with multiprocessing.Pool(machine.cores(), torch.set_num_threads, (1,)) as pool:
        for name in "warm-up", "repeat 1", "repeat 2", "repeat 3":
            began = time.perf_counter()
            pool.map(decode, paths, chunksize=4)
            print(f"{name}: {FILES / (time.perf_counter() - began):,.0f} images/s")
