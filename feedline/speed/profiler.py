"""profile=true: a torch.profiler trace of a few steps."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from torch.profiler import _ExperimentalConfig

from feedline.data.batch import Batch
from feedline.logs import log

SETTLE, STEPS = 40, 5  # steps to let the queues settle, and steps to record


def traced(batches: Iterator[Batch], steps: int, path: Path) -> Iterator[Batch]:
    yield from islice(batches, max(1, min(SETTLE, steps - STEPS)))
    # Most loaders work in background threads, which the profiler otherwise leaves out.
    everywhere = _ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=everywhere) as profiler:
        yield from islice(batches, STEPS)
    profiler.export_chrome_trace(str(path))
    log.info(f"Wrote {path}. Open it at https://ui.perfetto.dev")
    yield from batches
