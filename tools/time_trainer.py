"""Times any training command from the outside, by the moments at which it prints its steps.

python tools/time_trainer.py --skip 64 --until 192 -- python train.py batch_size=256 ...

It knows the lines of train.py, of timm's train.py and of pytorch/examples' imagenet/main.py.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from itertools import pairwise

import numpy as np
import psutil

STEP = re.compile(r"(?:step |\[ *)(\d+)/\d+")


def moments(command: list[str], until: int) -> dict[int, float]:
    """Run the command up to that step. Return the seconds at which it printed each step."""
    began, found, lines = time.perf_counter(), {}, []
    unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}
    with psutil.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=unbuffered
    ) as running:
        for line in running.stdout:
            lines.append(line)
            if step := STEP.search(line):
                found[int(step[1])] = time.perf_counter() - began
                if int(step[1]) >= until:
                    break
        else:
            sys.exit("".join(lines[-30:]))
        for process in running, *running.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip", type=int, default=64, help="the steps of the warm-up")
    parser.add_argument("--until", type=int, default=192, help="the last step")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("command", nargs="+")
    given = parser.parse_args()
    printed = list(moments(given.command, given.until).items())
    speeds = [
        round(given.batch_size * (last - first) / (end - start))
        for (first, start), (last, end) in pairwise(printed)
        if first >= given.skip
    ]
    # The median leaves out a stretch that holds a validation.
    speed, (step, seconds) = np.median(speeds), printed[0]
    first_step = seconds - max(step - 1, 0) * given.batch_size / speed
    print(f"{speed:,.0f} images/s, the median of {speeds}. First step after {first_step:.0f} s.")
