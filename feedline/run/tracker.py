"""A run's bookkeeping: how far it has got, what it logs and what it saves."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from itertools import repeat, tee
from pathlib import Path

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

from feedline import checkpoint, world
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.feed import Batches
from feedline.data.plan import Plan
from feedline.errors import Diverged
from feedline.launch import signals
from feedline.logs import log
from feedline.run import folder, resume
from feedline.run.metrics import MetricsWriter
from feedline.run.outcome import SHOWN, Outcome, write_report
from feedline.run.progress import Progress
from feedline.run.saving import describe_data, describe_run
from feedline.run.summary import Totals, write_summary
from feedline.speed import shortfall, timing
from feedline.speed.clock import Clock
from feedline.speed.profiler import Trace
from feedline.training.inputs import last_step, start_loader
from feedline.training.inventory import check_skipped
from feedline.training.learner import Learner, Step
from feedline.training.scores import Scores, in_words, merit_of

ENOUGH_TO_JUDGE = 200  # samples, for the share of them that cannot be read


@contextmanager
def open_run(cfg: DictConfig, dataset: Dataset, plan: Plan, learner: Learner) -> Iterator["Run"]:
    with folder.claim(cfg):
        yield Run(cfg, dataset, plan, learner)


class Run:
    """Every rank calls each method at the same step. Only rank 0 writes."""

    def __init__(self, cfg: DictConfig, dataset: Dataset, plan: Plan, learner: Learner) -> None:
        self.cfg = cfg = folder.as_used(cfg, dataset, cfg.loader)
        self.dataset, self.plan, self.learner = dataset, plan, learner
        self.folder = Path(cfg.run_dir)
        self.step, self.totals = 0, Totals()
        self.data = describe_data(dataset, cfg.data.root) if world.rank() == 0 else {}
        if saved := world.from_rank_zero(lambda: resume.find(cfg, dataset, self.data)):
            learner.load_state_dict(saved)
            self.step, self.totals = saved["step"], Totals(**saved["record"])
        self.start, self.stop = self.step, max(self.step, last_step(cfg, plan))
        self.clock = Clock(learner.device)
        self.losses: list[Tensor] = []  # on the device, since the last log
        self.skipped: set[str] = set()  # by this rank
        self.stand_ins = 0  # the rows that it has filled with another sample, since `start`
        self.is_best, self.saved = False, bool(saved)
        self.spent: list[dict[str, float]] = []  # seconds by cause, for each line logged
        self.waited = np.zeros(world.size())  # for data, by rank
        self.metrics: MetricsWriter | None = None
        self.trace: Trace | None = None
        self.rows: dict[str, np.ndarray] = {}  # these two are for the report
        self.images: Tensor | None = None

    @property
    def finished(self) -> bool:
        return self.totals.val_step == self.stop or self.out_of_patience

    @property
    def out_of_patience(self) -> bool:
        improved, patience = self.totals.improved_step, self.cfg.patience
        if not patience or improved is None or self.totals.val_step != self.step:
            return False
        return self.step - improved >= patience * self.plan.steps_per_epoch

    @property
    def owes_validation(self) -> bool:
        """Whether one is due before any training: a stop may have cut it short."""
        due = self.step > 0 and self.plan.validates_after(self.step, self.stop)
        return due and self.totals.val_step != self.step

    @property
    def epoch(self) -> int:
        """The epoch of the last step taken, counted from 0."""
        return (self.step - 1) // self.plan.steps_per_epoch

    def time_ceiling(self, take_step: Step) -> None:
        """Time the step with no loading, to compare the run with. It leaves no trace."""
        self.ceiling = timing.ceiling(self.learner, take_step, self.dataset)
        log.info(f"The ceiling, the speed with no loading, is {self.ceiling:,.0f} images/s.")

    @contextmanager
    def batches(self, loader: DictConfig) -> Iterator[tuple[Batches, Batches]]:
        """The training and the validation batches, from one loader that lasts the whole run."""
        rest = self.start, self.stop, self.owes_validation
        jobs, ahead = tee(self.plan.jobs(*rest))
        with (
            self.recording(loader),
            start_loader(loader, self.dataset, ahead, self.learner) as batches,
        ):
            stream = zip(jobs, batches)
            yield (
                Batches("train", stream, map(len, self.plan.epochs(*rest)), self.clock.waiting),
                Batches("val", stream, repeat(len(self.plan.val_jobs()))),
            )

    @contextmanager
    def recording(self, loader: DictConfig) -> Iterator[None]:
        """Open the logs. Inside this block, SIGTERM and Ctrl-C lead to a checkpoint."""
        self.cfg = folder.as_used(self.cfg, self.dataset, loader)
        with ExitStack() as stack:
            stack.enter_context(signals.deferred())
            if world.rank() == 0:
                folder.write_config(self.cfg)
                folder.write_command(self.folder, keep=self.start > 0)
                (self.folder / "summary.json").unlink(missing_ok=True)  # it is of an earlier step
                self.metrics = MetricsWriter(
                    self.folder, self.start, self.totals.val_step == self.start
                )
                stack.callback(self.metrics.close)
                if self.cfg.profile:
                    self.trace = Trace(self.folder, self.start, self.stop)
                    stack.callback(self.trace.close)
            if self.start:
                log.info(f"Continuing from step {self.start}.")
            self.progress = Progress(self.start, self.stop)
            stack.enter_context(self.progress.bar)
            try:
                yield
            except signals.Stopped:
                self.save()
                log.info(f"Stopped at step {self.step}. To continue, add run_dir={self.folder}")
                raise
            if self.metrics:
                self.metrics.write_hparams(self.cfg, self.totals.val, self.step)
        self.summarise()

    def count(self, batch: Batch, loss: Tensor) -> None:
        """Note a step that has been queued on the device."""
        self.step += 1
        self.losses.append(loss)
        self.skipped.update(batch.skipped.values())
        self.stand_ins += len(batch.skipped)
        self.progress.bar.update()
        if self.trace:
            self.trace.after_step(self.step)
        if self.metrics and self.step == self.start + 1:
            self.images = batch.images[:SHOWN].cpu()
            self.metrics.show(self.step, self.images)

    def log_training(self) -> None:
        """Log the steps since the last call. The host waits here for the GPU."""
        if not (steps := len(self.losses)):
            return
        mine = self.clock.read(), torch.stack(self.losses).mean().item(), self.stand_ins
        self.losses.clear()
        ranks, losses, stand_ins = map(list, zip(*world.gather(mine)))
        loss = sum(losses) / len(losses)
        self.require_finite(math.isfinite(loss), f"The loss became {loss}")
        seen = (self.step - self.start) * self.plan.batch_size
        if seen >= min(ENOUGH_TO_JUDGE, self.plan.train_size // 2):
            check_skipped(sum(stand_ins), seen, "training", self.cfg.data.max_skipped)

        seconds, wait = max(rank.total for rank in ranks), max(rank.wait_share for rank in ranks)
        images = steps * self.plan.batch_size
        self.spent.append(shortfall.split(ranks, self.plan.batch_size / self.ceiling))
        self.waited += [sum(rank.waits) for rank in ranks]
        self.totals.add(images, seconds, wait, self.spent[-1])

        speed, shares = images / seconds, shortfall.shares(self.spent[-1])
        timings = {"images_per_s": speed, "data_wait": wait, **shares}
        self.write("train", {"loss": loss, "lr": self.learner.schedule(self.step), **timings})
        figures = f"loss {loss:.3f}, {speed:,.0f} images/s, {shares['of_ceiling']:.0%} of ceiling"
        self.progress.show(self.step, f"{figures}, data wait {wait:.0%}", seconds / steps)

    def log_validation(self, scores: Scores) -> None:
        val = scores.means(self.cfg.data.max_skipped, self.learner.task)
        self.require_finite(math.isfinite(val["loss"]), f"The validation loss became {val['loss']}")
        if not self.saved:  # so that a kill never leaves best.pt without last.pt
            self.save()
        self.skipped |= scores.skipped
        merit = merit_of(val, self.cfg.monitor, self.learner.task)
        self.is_best, self.rows = self.totals.note_validation(val, self.step, merit), scores.rows
        self.write("val", val)
        log.info(f"Validation after step {self.step} (epoch {self.epoch + 1}): {in_words(val)}")

    def write(self, group: str, values: dict[str, float]) -> None:
        if self.metrics:
            tagged = {f"{group}/{name}": value for name, value in values.items()}
            self.metrics.write(self.step, self.epoch, tagged)

    def require_finite(self, finite: bool, what: str) -> None:
        if not finite:
            raise Diverged(
                f"{what} by step {self.step}, so the run stopped. Any checkpoint in {self.folder} "
                "is from before that. Try a lower optim.lr, a longer warm-up, or clip_grad=1."
            )

    def save(self) -> None:
        self.log_training()  # which stops the run if the loss is NaN
        self.totals.skipped = sorted(set(self.totals.skipped).union(*world.gather(self.skipped)))
        self.require_finite(world.from_rank_zero(self.write_checkpoints), "The weights became NaN")
        self.is_best, self.saved = False, True

    def write_checkpoints(self) -> bool:
        """Whether the weights were fit to be saved."""
        state = self.learner.state_dict()
        weights = (state["model"].get(name) for name, _ in self.learner.module.named_parameters())
        if not all(weight.isfinite().all() for weight in weights):
            return False
        state |= describe_run(self.cfg, self.dataset, self.data)
        state |= {"step": self.step, "record": asdict(self.totals)}
        # last.pt goes last: if we die between the two, the next run makes best.pt again.
        names = ["best.pt", "last.pt"] if self.is_best else ["last.pt"]
        checkpoint.save(state, *(self.folder / name for name in names))
        return True

    def report_finished(self) -> None:
        limit = "patience" if self.out_of_patience else "epochs or max_steps"
        log.info(f"This run is finished, at step {self.step}. Raise {limit} to go on.")
        if not (self.folder / "summary.json").exists():  # killed just after its last checkpoint
            self.summarise()

    def summarise(self) -> None:
        if self.out_of_patience:
            log.info(
                f"Stopped early: patience={self.cfg.patience} epoch(s) brought no improvement."
            )
        write_summary(self.cfg, self.dataset.classes, self.step, self.totals)
        if self.spent or self.rows:
            advice = self.speed_in_words() if self.spent else []
            write_report(Outcome(self.cfg, self.dataset, self.rows, self.images, advice))
            for line in advice:
                log.info(line)

    def speed_in_words(self) -> list[str]:
        # Warming up and filling a cache are slow, and no advice changes that.
        later = shortfall.total(self.spent[len(self.spent) // 2 :])
        on_gpu, graphed = self.learner.device.type == "cuda", self.learner.graphed
        advice = shortfall.advice(
            later, self.cfg.loader.name, on_gpu, graphed, int(self.waited.argmax())
        )
        return [shortfall.in_words(self.totals.spent, later), *advice]
