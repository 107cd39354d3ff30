"""A run's curves, written twice: to metrics.jsonl for programs, and to TensorBoard for people."""

import json
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from omegaconf import DictConfig
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard.summary import hparams, image, scalar

from feedline.config.nodes import flatten
from feedline.config.secrets import for_saving
from feedline.data.images.normalise import to_unit_range
from feedline.files import write_atomically, writing
from feedline.logs import log


class MetricsWriter:
    def __init__(self, folder: Path, start: int, validated: bool) -> None:
        """Drop what was logged after the checkpoint at `start`, so that no curve doubles back."""
        self.path = folder / "metrics.jsonl"

        def stands(line: bytes) -> bool:
            record = json.loads(line)
            return record["step"] < start + (validated or "val/loss" not in record)

        # The last piece is empty, or a line that a kill cut short.
        lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
        write_atomically(self.path, b"".join(line + b"\n" for line in lines if stands(line)))
        # SummaryWriter would write from a thread of its own, which reports a full disk to nobody.
        self.events = folder / f"events.out.tfevents.{time.time():.6f}"
        self.add_events(Event(file_version="brain.Event:2"))
        self.add_events(Event(step=start + 1, session_log=SessionLog(status=SessionLog.START)))
        self.painter = ThreadPoolExecutor(1)
        self.grid: Future[Event] | None = None

    def add_events(self, *events: Event) -> None:
        with writing(self.events), open(self.events, "ab") as file:
            for event in events:
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())

    def add_scalars(self, step: int, values: dict[str, float]) -> None:
        self.add_events(*(Event(step=step, summary=scalar(*pair)) for pair in values.items()))

    def write(self, step: int, epoch: int, values: dict[str, float]) -> None:
        with writing(self.path), open(self.path, "a") as file:
            print(json.dumps({"step": step, "epoch": epoch, **values}), file=file)
        if self.grid and self.grid.done():
            self.add_grid(self.grid)
        self.add_scalars(step, values)

    def show(self, step: int, images: Tensor) -> None:
        """A grid of samples as the model sees them. It takes too long to draw inside the loop."""
        images = images[:, : 3 if images.shape[1] == 3 else 1]
        draw = partial(image, "train/samples", dataformats="NCHW")
        self.grid = self.painter.submit(
            lambda: Event(step=step, summary=draw(to_unit_range(images)))
        )

    def add_grid(self, grid: Future[Event]) -> None:
        self.grid = None
        if error := grid.exception():
            log.warning(f"TensorBoard has no grid of samples: {error}")
        else:
            self.add_events(grid.result())

    def write_hparams(self, cfg: DictConfig, scores: dict[str, float], step: int) -> None:
        """For TensorBoard's HParams tab."""
        shown = {
            key: value if isinstance(value, int | float) and abs(value) < 2**53 else str(value)
            for key, value in flatten(for_saving(cfg)).items()
            if value != "set"
        }
        final = {f"final/{name}": value for name, value in scores.items()}
        self.add_events(*(Event(summary=part) for part in hparams(shown, final)))
        self.add_scalars(step, final)

    def close(self) -> None:
        self.painter.shutdown()
        if self.grid:
            self.add_grid(self.grid)
