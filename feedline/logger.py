"""feedline.Logger: writes a run's curves to metrics.jsonl and TensorBoard, and shows progress."""

import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard.summary import hparams, image, scalar
from tqdm import tqdm

from feedline import world
from feedline.censor import censored, public
from feedline.data.images.normalise import to_unit_range
from feedline.files import write_atomically, writing
from feedline.logs import log, print_line

GRID = 24  # images
BY_CLASS = "iou/", "dice/"  # as in iou/road: scores that are too many for a line
SHOWN = {  # of the values that are not averaged, the progress line has these
    "images_per_s": "{:,.0f} images/s",
    "of_ceiling": "{:.0%} of ceiling",
    "data_wait": "data wait {:.0%}",
}


class Logger:
    """Logs the steps after `start`. Every rank makes the same calls, and only rank 0 writes.

    Whatever the folder has of later steps is dropped, so that no curve doubles back.
    """

    def __init__(
        self, folder: str | os.PathLike[str], start: int, stop: int, steps_per_epoch: int
    ) -> None:
        self.start, self.stop, self.steps_per_epoch = start, stop, steps_per_epoch
        self.step, self.unwritten = start, False  # the latest that was added, and if since a flush
        self.scalars: dict[str, list[Tensor]] = defaultdict(list)  # since the last flush
        self.latest: dict[str, float] = {}
        self.pictures: dict[str, tuple[int, Tensor]] = {}  # the latest of each name, and its step
        self.flushed = start, time.monotonic()
        self.files = Files(Path(folder), start) if world.rank() == 0 else None
        self.bar = progress_bar(start, stop)

    def add(self, step: int, scalars: dict[str, Any], **latest: float) -> None:
        """Note a step's scalars, which stay on the device until `flush` averages them.

        Values that are given as keywords, such as `lr`, are logged as they last stood. So are
        pictures, [N, C, H, W], among the scalars.
        """
        for name, value in scalars.items():
            if is_pictures(value):
                self.pictures[name] = step, value[:GRID].detach().clone()
            else:
                self.scalars[name].append(torch.as_tensor(value).detach().clone())
        self.latest |= latest
        self.bar.update(step - self.step)
        self.step, self.unwritten = step, True

    def flush(self, **latest: float) -> None:
        """Write what has been added, as train/NAME. The host waits here for the GPU."""
        if not self.unwritten:
            return
        means, latest, self.unwritten = self.means(), self.latest | latest, False
        self.write(self.step, "train", means | latest)
        while self.pictures:
            name, (step, images) = self.pictures.popitem()
            self.add_images(step, name, images)
        figures = [f"{name} {value:.3f}" for name, value in means.items()]
        figures += [form.format(latest[name]) for name, form in SHOWN.items() if name in latest]
        (step, then), self.flushed = self.flushed, (self.step, time.monotonic())
        if self.bar.disable:
            seconds = (self.flushed[1] - then) / max(self.step - step, 1) * (self.stop - self.step)
            left = tqdm.format_interval(seconds)
            self.print(f"step {self.step}/{self.stop}, {', '.join(figures)}, {left} left")
        else:
            self.bar.set_postfix_str(", ".join(figures))

    def means(self) -> dict[str, float]:
        """Take each scalar's mean over its steps, and over the ranks that have it."""
        mine = {
            name: torch.stack(each).float().mean().item() for name, each in self.scalars.items()
        }
        self.scalars.clear()
        ranks = world.gather(mine)
        names = dict.fromkeys(name for rank in ranks for name in rank)
        return {name: fmean(rank[name] for rank in ranks if name in rank) for name in names}

    def add_validation(self, step: int, scores: dict[str, float], **pictures: Tensor) -> None:
        """Write these scores, and any pictures, as val/NAME. Print the scores."""
        for name, images in pictures.items():
            self.add_images(step, name, images, "val")
        if self.files and step == self.start:  # a stop may have come between them and their save
            tags = {f"val/{name}" for name in scores}
            self.files.drop(lambda line: line["step"] == step and tags <= line.keys())
        self.write(step, "val", scores)
        epoch = self.epoch_of(step) + 1
        self.print(f"Validation after step {step} (epoch {epoch}): {describe(scores)}")

    def add_images(self, step: int, name: str, images: Any, group: str = "train") -> None:
        """Show a few of [N, C, H, W] images, or of the first of a list of views, in TensorBoard."""
        if self.files and (shown := for_grid(images)) is not None:
            self.files.add_grid(step, f"{group}/{name}", shown)

    def add_hparams(self, step: int, settings: dict[str, Any], scores: dict[str, float]) -> None:
        """Fill TensorBoard's HParams tab with the settings and the final scores."""
        if self.files:
            self.files.add_hparams(step, settings, {f"final/{k}": v for k, v in scores.items()})

    def print(self, text: str) -> None:
        """Print a line on rank 0, above the progress bar."""
        if world.rank() == 0:
            print_line(text)
            log.debug(text)

    def write(self, step: int, group: str, values: dict[str, float]) -> None:
        if self.files:
            tagged = {f"{group}/{name}": float(value) for name, value in values.items()}
            self.files.add_values(step, self.epoch_of(step), tagged)

    def epoch_of(self, step: int) -> int:
        """Return a step's epoch. Steps count from 1, and epochs from 0."""
        return max(step - 1, 0) // self.steps_per_epoch

    def close(self) -> None:
        self.bar.close()
        if self.files:
            self.files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if not failure:  # after one, the other ranks may never come
            self.flush()
        self.close()


class Files:
    """Writes each value twice: to metrics.jsonl for programs, and to TensorBoard for people."""

    def __init__(self, folder: Path, start: int) -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self.lines = folder / "metrics.jsonl"
        self.drop(lambda line: line["step"] > start or not start)
        # SummaryWriter would write from a thread of its own, which reports a full disk to nobody.
        self.events = folder / f"events.out.tfevents.{time.time():.6f}"
        self.add_events(Event(file_version="brain.Event:2"))
        self.add_events(Event(step=start + 1, session_log=SessionLog(status=SessionLog.START)))
        self.painter = ThreadPoolExecutor(1)
        self.grids: list[Future[Event]] = []

    def drop(self, is_stale: Callable[[dict[str, Any]], bool]) -> None:
        """Remove those lines from metrics.jsonl, and any last one that a kill cut short."""
        lines = self.lines.read_bytes().split(b"\n")[:-1] if self.lines.exists() else []
        kept = (line + b"\n" for line in lines if not is_stale(json.loads(line)))
        write_atomically(self.lines, b"".join(kept))

    def add_values(self, step: int, epoch: int, values: dict[str, float]) -> None:
        with writing(self.lines), open(self.lines, "a") as file:
            print(json.dumps({"step": step, "epoch": epoch, **values}), file=file)
        self.add_drawn_grids()
        self.add_scalars(step, values)

    def add_scalars(self, step: int, values: dict[str, float]) -> None:
        self.add_events(*(Event(step=step, summary=scalar(*pair)) for pair in values.items()))

    def add_grid(self, step: int, tag: str, images: Tensor) -> None:
        """Have a thread draw the images, since that takes too long for the loop."""

        def draw() -> Event:
            shown = to_unit_range(images[:, : 3 if images.shape[1] == 3 else 1])
            return Event(step=step, summary=image(tag, shown, dataformats="NCHW"))

        self.grids.append(self.painter.submit(draw))

    def add_drawn_grids(self) -> None:
        while self.grids and self.grids[0].done():
            if error := (grid := self.grids.pop(0)).exception():
                log.warning(f"TensorBoard has no grid of samples: {error}")
            else:
                self.add_events(grid.result())

    def add_hparams(self, step: int, settings: dict[str, Any], scores: dict[str, float]) -> None:
        shown = {
            key: value if isinstance(value, int | float) and abs(value) < 2**53 else str(value)
            for key, value in censored(public("", settings)).items()
        }
        self.add_events(*(Event(summary=part) for part in hparams(shown, scores)))
        self.add_scalars(step, scores)

    def add_events(self, *events: Event) -> None:
        with writing(self.events), open(self.events, "ab") as file:
            for event in events:
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())

    def close(self) -> None:
        self.painter.shutdown()
        self.add_drawn_grids()


def progress_bar(start: int, stop: int) -> tqdm:
    """Make a bar, which shows only on rank 0, and only in a terminal."""
    return tqdm(
        initial=start,
        total=stop,
        disable=world.rank() > 0 or not sys.stdout.isatty(),
        file=sys.stdout,
        leave=False,
        dynamic_ncols=True,
        bar_format="{n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}",
    )


def describe(scores: dict[str, float]) -> str:
    """Put scores in words, with their "count" of samples if they have one."""
    shown = [name for name in scores if name != "count" and not name.startswith(BY_CLASS)]
    shown = [name for name in shown if (name, scores[name]) != ("top5", 100)]  # few classes give it
    figures = [f"{name} {scores[name]:.4g}" for name in shown]
    return ", ".join(
        [*figures, f"on {scores['count']:,} samples"] if "count" in scores else figures
    )


def is_pictures(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4


def for_grid(images: Any) -> Tensor | None:
    """Copy a few images to the host, or return None if these are not pictures."""
    images = images[0] if isinstance(images, list) else images
    if not is_pictures(images):
        return None
    return images[:GRID].detach().to("cpu", torch.float32, copy=True)
