"""The reference training loop. It never asks which loader it has.

    python train.py
    python train.py loader=gpu_decode data=folder data.root=PATH model=resnet50 nproc=8

conf/config.yaml lists the keys.
"""

from collections.abc import Iterator
from itertools import chain, islice

import torch
from omegaconf import DictConfig
from torch import Tensor

from feedline.data.batch import Batch
from feedline.modes.check import check_data
from feedline.modes.export import export
from feedline.modes.label import label
from feedline.runtime import auto, folder, setup, signals
from feedline.runtime.launch import launch
from feedline.runtime.learner import Learner
from feedline.runtime.run import Run
from feedline.runtime.scores import Scores


def train_step(learner: Learner, batch: Batch, step: int) -> Tensor:
    """One update of the weights. It only queues work: the loss it returns is on the device."""
    model, optimizer, scaler = learner.model, learner.optimizer, learner.scaler
    passes, clip = learner.cfg.accumulate, learner.cfg.clip_grad
    learner.begin_step(step)

    losses: list[Tensor] = []
    for images, targets in zip(batch.images.chunk(passes), batch.targets.chunk(passes)):
        with learner.all_reduce(len(losses) == passes - 1):  # in the last pass only
            with learner.autocast():
                outputs = model(images.contiguous(memory_format=learner.layout))
                loss = learner.task.loss(outputs, targets) / passes
            scaler.scale(loss).backward()  # the scaler does nothing unless precision is fp16
        losses.append(loss.detach())

    if clip:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if learner.average:
        learner.average.update()
    return torch.stack(losses).sum()


def validate(learner: Learner, batches: Iterator[Batch]) -> Scores:
    """Score this rank's share of the validation set."""
    scores = Scores()
    with learner.evaluating():
        for batch in batches:
            if signals.received:
                break
            scores.add(learner.task.scores(learner.predict(batch.images), batch.targets), batch)
    signals.stop_if_asked()
    return scores


def train(cfg: DictConfig, device: torch.device) -> None:
    """What each rank runs."""
    dataset, plan, learner = setup.assemble(cfg, device)
    with folder.claim(cfg):
        run = Run(cfg, dataset, plan, learner)  # continues from run_dir/last.pt, if there is one
        if run.finished:
            return run.report_finished()
        take_step = setup.prepare_step(learner, train_step)  # a CUDA graph, where it can be
        run.time_ceiling(take_step)
        cfg.loader = auto.choose(cfg.loader, dataset, plan, learner, take_step)  # if loader=auto

        val_jobs = plan.val_jobs()
        jobs = chain(val_jobs if run.owes_validation else [], plan.jobs(run.start, run.stop))
        with setup.start_loader(cfg.loader, dataset, jobs, learner) as batches, run.recording():
            if run.owes_validation:
                run.log_validation(validate(learner, islice(batches, len(val_jobs))))
                run.save()

            for step in range(run.start + 1, run.stop + 1):
                with run.clock.waiting():
                    batch = next(batches)
                loss = take_step(learner, batch, step)
                run.count(batch, loss)

                validating = plan.validates_after(step, run.stop)
                saving = validating or step % cfg.checkpoint_every == 0
                if saving or step % cfg.log_every == 0:
                    run.log_training()  # reads the loss, so the host waits for the GPU to catch up
                if validating:
                    run.log_validation(validate(learner, islice(batches, len(val_jobs))))
                if saving:
                    run.save()
                if step < run.stop:
                    signals.stop_if_asked()


MODES = {"train": train, "eval": label, "predict": label, "export": export, "check": check_data}


def run_mode(cfg: DictConfig, device: torch.device) -> None:
    MODES[cfg.mode](cfg, device)


def main() -> None:
    launch(run_mode, "config")


if __name__ == "__main__":
    main()
