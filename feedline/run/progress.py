"""A progress bar when a person is watching, and log lines when the output goes to a file."""

import sys

from tqdm import tqdm

from feedline import world
from feedline.logs import log


class Progress:
    def __init__(self, start: int, stop: int) -> None:
        self.stop = stop
        self.bar = tqdm(
            initial=start,
            total=stop,
            disable=world.rank() > 0 or not sys.stdout.isatty(),
            file=sys.stdout,
            leave=False,
            dynamic_ncols=True,
            bar_format="{n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}",
        )

    def show(self, step: int, figures: str, seconds_per_step: float) -> None:
        if self.bar.disable:
            left = tqdm.format_interval((self.stop - step) * seconds_per_step)
            log.info(f"step {step}/{self.stop}, {figures}, {left} left")
        else:
            self.bar.set_postfix_str(figures)
