"""The reference training loop. It never asks which loader it has.

    python train.py
    python train.py loader=gpu_decode data=folder data.root=PATH model=resnet50 nproc=8

conf/config.yaml lists the keys, and docs/batch.md follows one batch from its files to the loss.
"""

from collections.abc import Iterable
from contextlib import nullcontext

import torch
import torch.distributed as dist
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from feedline import world
from feedline.data.batch import Batch
from feedline.launch import signals
from feedline.launch.launcher import launch
from feedline.run.tracker import open_run
from feedline.speed import auto
from feedline.training.inputs import make_dataset, make_plan
from feedline.training.learner import Learner
from feedline.training.scores import Scores
from feedline.training.setup import make_learner, prepare_step


def ddp_setup(cfg: DictConfig, store: dist.Store, rank: int, world_size: int) -> None:
    """Join the process group. A run in one process, without torchrun, needs none."""
    # Gradients go over NCCL. Flags and metrics go over gloo, and so never wait for a GPU.
    nccl = cfg.device != "cpu" and cfg.backend == "auto" and torch.cuda.device_count() > 0
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)


def wrap(model: nn.Module, cfg: DictConfig) -> nn.Module:
    """DDP averages the ranks' gradients during the backward pass."""
    if dist.is_initialized():
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return torch.compile(model) if cfg.compile else model  # type: ignore[return-value]


def train_step(learner: Learner, batch: Batch, step: int) -> Tensor:
    """One update of the weights. It only queues work: the loss it returns is on the device."""
    model, optimizer, scaler = learner.model, learner.optimizer, learner.scaler
    passes, clip = learner.cfg.accumulate, learner.cfg.clip_grad
    learner.begin_step(step)  # sets the learning rate

    losses: list[Tensor] = []
    for images, targets in zip(batch.images.chunk(passes), batch.targets.chunk(passes)):
        more_to_come = dist.is_initialized() and len(losses) < passes - 1
        with model.no_sync() if more_to_come else nullcontext():  # only the last pass all-reduces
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
    if learner.ema:
        learner.ema.update()
    return torch.stack(losses).sum()


def validate(learner: Learner, val_batches: Iterable[Batch]) -> Scores:
    """Score this rank's share of the validation set."""
    scores = Scores()
    with learner.evaluating():
        for batch in val_batches:
            if signals.received:
                break
            scores.add(learner.task.scores(learner.predict(batch.images), batch.targets), batch)
    signals.stop_if_asked()
    return scores


def train(cfg: DictConfig, device: torch.device) -> None:
    """What each rank runs."""
    dataset = make_dataset(cfg)
    # The plan does a DistributedSampler's job: it gives each rank its own slice of every batch.
    plan = make_plan(cfg, dataset, world.rank(), world.size())
    learner = make_learner(cfg, dataset, plan, device)
    learner.model = wrap(learner.model, cfg)

    with open_run(cfg, dataset, plan, learner) as run:  # continues from run_dir/last.pt, if any
        if run.finished:
            run.report_finished()
            return
        take_step = prepare_step(learner, train_step)  # replayed as a CUDA graph, where it can be
        run.time_ceiling(take_step)
        loader = auto.choose(cfg.loader, dataset, plan, learner, take_step)  # if loader=auto

        with run.batches(loader) as (train_batches, val_batches):
            while not run.finished:  # once for each epoch
                for batch in train_batches:  # on the device, augmented and normalised
                    loss = take_step(learner, batch, run.step + 1)
                    run.count(batch, loss)
                    if run.step % cfg.log_every == 0:
                        run.log_training()  # reads the loss, so the host waits for the GPU
                    if run.step % cfg.checkpoint_every == 0:
                        run.save()
                    signals.stop_if_asked()  # SIGTERM or Ctrl-C: all ranks save and stop here

                run.log_training()
                run.log_validation(validate(learner, val_batches))
                run.save()


def main() -> None:
    launch(train, ddp_setup)


if __name__ == "__main__":
    main()
