"""Hydra writes a sweep's settings, secrets and all, over any multirun.yaml. This stops it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def unrecorded() -> Iterator[None]:
    with TemporaryDirectory() as folder:
        Path(folder, "multirun.yaml").symlink_to(os.devnull)
        # argparse wants the overrides side by side. This one goes first, so that a typed one wins.
        places = (n for n, word in enumerate(sys.argv) if n and "=" in word and word[0] != "-")
        sys.argv.insert(next(places, len(sys.argv)), f"hydra.sweep.dir='{folder}'")
        yield
