"""All that a run tells: its curves, its progress, and at the end its summary and report."""

import json
import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard.summary import hparams, image, scalar
from tqdm import tqdm

from feedline import speed, world
from feedline.config.nodes import flatten
from feedline.config.secrets import for_saving
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.images.normalise import to_unit_range
from feedline.data.plan import Plan
from feedline.distributed.signals import Stopped
from feedline.files import write_atomically, writing
from feedline.logs import log
from feedline.run import folder
from feedline.run.history import History, diverged, write_summary
from feedline.run.summary import Outcome, shown, write_report
from feedline.speed import Meter, Reading
from feedline.training import acceleration
from feedline.training.inventory import check_skipped
from feedline.training.tasks import Scores

ENOUGH_TO_JUDGE = 200  # samples, for the share of them that cannot be read


class Logger(ExitStack):
    """Every rank calls each method at the same step. Only rank 0 writes."""

    def __init__(
        self, cfg: DictConfig, dataset: Dataset, plan: Plan, history: History, device: torch.device
    ) -> None:
        super().__init__()
        self.cfg, self.dataset, self.plan, self.history = cfg, dataset, plan, history
        self.folder, self.start = Path(cfg.run_dir), history.step
        self.meter = Meter(device, plan.batch_size, acceleration.warm_up_steps(device))
        self.readings: list[Reading] = []
        self.scalars: dict[str, list[Tensor]] = defaultdict(list)  # since the last flush
        self.skipped: list[str] = []  # a name for each row that this rank has had to fill
        self.rows: dict[str, np.ndarray] = {}  # these two are for the report
        self.images: Tensor | None = None
        self.metrics: MetricsWriter | None = None

    def __enter__(self) -> "Logger":
        self.push(self.summarise)
        sources, last_step = self.dataset.sources, self.cfg.epochs * self.plan.steps_per_epoch
        has_test = all(world.gather("test" in getattr(sources, "parts", sources)))
        self.history.test, self.history.test_due = {}, last_step if has_test else None
        if world.rank() == 0:
            folder.write_config(self.folder, self.cfg)
            folder.write_command(self.folder, keep=self.start > 0)
            (self.folder / "summary.json").unlink(missing_ok=True)  # it is of an earlier step
            self.metrics = MetricsWriter(self.folder, self.start, self.history.validated)
            self.callback(self.metrics.close)
        if self.start:
            log.info(f"Continuing from step {self.start}.")
        self.progress = Progress(self.start, self.plan.last_step)
        self.enter_context(self.progress.bar)
        self.push(self.finish_curves)
        return self

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The same batches. The time that each is waited for is the run's data wait."""
        steps = self.plan.last_step - self.start
        batches = self.meter.timed(batches, steps)
        if self.cfg.profile and self.metrics:
            from feedline.speed import traced

            batches = traced(batches, steps, self.folder / "trace.json")
        for batch in batches:
            self.skipped += batch.skipped.values()
            if self.metrics and self.images is None and (images := shown(batch)) is not None:
                self.images = images
                self.metrics.show(self.start + 1, self.images)
            yield batch

    def add(self, step: int, scalars: dict[str, Any], rate: float) -> None:
        """Note a step that has been queued. The scalars stay on the device until `flush`."""
        self.history.step, self.rate = step, rate
        for name, value in scalars.items():
            self.scalars[name].append(torch.as_tensor(value).detach())
        self.progress.bar.update()

    def flush(self) -> None:
        """Log the mean of each scalar since the last call. The host waits here for the GPU."""
        if not self.scalars:
            return
        reading = self.meter.read()
        means = self.means()
        if not math.isfinite(loss := means.get("loss", 0)):
            raise diverged(f"The loss became {loss}", self.history.step, self.folder)
        self.note_skipped()
        if not reading:
            return self.write("train", means | {"lr": self.rate})
        self.readings.append(reading)
        if reading.counts:
            self.history.add(reading)
        rate, shares = reading.images / reading.seconds, speed.shares(reading.spent)
        timings = {"images_per_s": rate, "data_wait": reading.wait_share, **shares}
        self.write("train", means | {"lr": self.rate} | timings)
        figures = "".join(f"{name} {value:.3f}, " for name, value in means.items())
        figures += f"{rate:,.0f} images/s, {shares['of_ceiling']:.0%} of ceiling"
        figures += f", data wait {reading.wait_share:.0%}"
        self.progress.show(self.history.step, figures, self.plan.batch_size / rate)

    def means(self) -> dict[str, float]:
        """Over the steps, and over the ranks that have each scalar."""
        mine = {
            name: torch.stack(each).float().mean().item() for name, each in self.scalars.items()
        }
        self.scalars.clear()
        ranks = world.gather(mine)
        names = dict.fromkeys(name for rank in ranks for name in rank)
        return {name: fmean(rank[name] for rank in ranks if name in rank) for name in names}

    def note_skipped(self) -> None:
        skipped = [name for rank in world.gather(self.skipped) for name in rank]
        self.history.skipped = sorted({*self.history.skipped, *skipped})
        seen = (self.history.step - self.start) * self.plan.batch_size
        if seen >= min(ENOUGH_TO_JUDGE, self.plan.train_size // 2):
            check_skipped(len(skipped), seen, "training", self.cfg.data.max_skipped)

    def add_validation(self, scores: Scores) -> None:
        step = self.history.step
        if not math.isfinite(loss := scores.means["loss"]):
            raise diverged(f"The validation loss became {loss}", step, self.folder)
        self.history.skipped = sorted({*self.history.skipped, *scores.skipped})
        self.rows = scores.rows
        self.write("val", scores.means)
        log.info(f"Validation after step {step} (epoch {self.plan.epoch_of(step) + 1}): {scores}")

    def write(self, group: str, values: dict[str, float]) -> None:
        if self.metrics:
            tagged = {f"{group}/{name}": value for name, value in values.items()}
            self.metrics.write(self.history.step, self.plan.epoch_of(self.history.step), tagged)

    def finish_curves(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if not error or isinstance(error, Stopped):
            self.flush()
        if not error and self.metrics:
            self.metrics.write_hparams(self.cfg, self.history.val, self.history.step)

    def summarise(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if error:
            return
        if self.history.out_of_patience:
            log.info(
                f"Stopped early: patience={self.cfg.patience} epoch(s) brought no improvement."
            )
        if self.readings and not self.history.seconds:  # the run was all warm-up
            self.history.add(self.readings[-1])
        write_summary(self.cfg, self.dataset.classes, self.history)
        advice = self.advice() if any(reading.counts for reading in self.readings) else []
        if self.readings or self.rows or self.history.test:
            write_report(Outcome(self.cfg, self.dataset, self.rows, self.images, advice))
        for line in advice:
            log.info(line)

    def advice(self) -> list[str]:
        """From the second half. Filling a cache is slow, and no advice changes that."""
        spent = [reading.spent for reading in self.readings if reading.counts]
        later, on_gpu = speed.total(spent[len(spent) // 2 :]), self.meter.clock.on_gpu
        late_rank, graphed = int(self.meter.waited.argmax()), bool(acceleration.GRAPHS)
        advice = speed.advice(later, self.cfg.loader.name, on_gpu, graphed, late_rank)
        return [speed.describe(self.history.spent, later), *advice]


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
