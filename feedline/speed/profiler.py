"""profile=true: a torch.profiler trace of a few steps."""

from pathlib import Path

import torch
from torch.profiler import _ExperimentalConfig

from feedline.logs import log

SETTLE, STEPS = 40, 5  # steps to let the queues settle, and steps to record


class Trace:
    def __init__(self, folder: Path, start: int, stop: int) -> None:
        self.path = folder / "trace.json"
        self.first = max(start + 1, min(start + SETTLE, stop - STEPS))
        self.last = min(self.first + STEPS, stop)
        # Most loaders work in background threads, which the profiler otherwise leaves out.
        everywhere = _ExperimentalConfig(profile_all_threads=True)
        self.profiler = torch.profiler.profile(experimental_config=everywhere)
        self.recording = False

    def after_step(self, step: int) -> None:
        if step == self.first < self.last:
            self.profiler.start()
            self.recording = True
        elif step == self.last:
            self.close()

    def close(self) -> None:
        if self.recording:
            self.recording = False
            self.profiler.stop()
            self.profiler.export_chrome_trace(str(self.path))
            log.info(f"Wrote {self.path}. Open it at https://ui.perfetto.dev")
