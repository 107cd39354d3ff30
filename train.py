"""The reference training loop. It never asks which loader it has.

    python train.py
    python train.py loader=gpu_decode data=folder data.root=PATH model=resnet50 nproc=8

conf/config.yaml lists the keys, docs/batch.md follows one batch from its files to the loss, and
docs/extending.md shows the usual edits.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from omegaconf import DictConfig
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from feedline.commands import launch
from feedline.config.start import StartingPoint
from feedline.data.batch import Batch
from feedline.distributed import signals
from feedline.logger import Logger
from feedline.run.checkpoints import Checkpoints
from feedline.training import ranks, tasks
from feedline.training.acceleration import MixedPrecision, accelerate_model, accelerate_step
from feedline.training.batches import Batches
from feedline.training.inputs import make_augment, make_dataset, make_plan, with_data_defaults
from feedline.training.networks import evaluating, make_network
from feedline.training.optim import (
    ModelEma,
    learning_rate,
    make_optimizer,
    make_scheduler,
    weights_of,
)
from feedline.training.tasks import Scalars, Scores, Task, make_task


def ddp_setup(cfg: DictConfig, store: dist.Store, rank: int, world_size: int) -> None:
    """Join the process group. A run in one process, without torchrun, needs none."""
    # Gradients go over NCCL. Flags and metrics go over gloo, and so never wait for a GPU.
    nccl = cfg.device != "cpu" and cfg.backend == "auto" and torch.cuda.device_count() > 0
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)


def wrap(network: nn.Module, cfg: DictConfig) -> nn.Module:
    """The network as it is trained. DDP averages the ranks' gradients during the backward pass."""
    model = accelerate_model(network, cfg)  # compile=true, and a CUDA graph of its two passes
    if dist.is_initialized():
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        model.broadcast_buffers = False  # ranks.synchronise does it, once a step
        ranks.warm_up_buckets(model)
    return model


def train_step(
    model: nn.Module,
    task: Task,
    optimizer: Optimizer,
    amp: MixedPrecision,
    batch: Batch,
    step: int,  # the first is 1
    cfg: DictConfig,
) -> Scalars:
    """One update of the weights. It only queues work: the scalars it returns are on the device."""
    passes: list[Scalars] = []
    for part in batch.chunks(cfg.accumulate):
        more_to_come = dist.is_initialized() and len(passes) < cfg.accumulate - 1
        with model.no_sync() if more_to_come else nullcontext():  # type: ignore[operator]
            with amp.autocast():
                scalars = tasks.step(task, model, part)  # "loss", and any others to log
            amp.scaler.scale(scalars["loss"] / cfg.accumulate).backward()  # scaled only in fp16
        passes.append(scalars)
    ranks.synchronise(model, task)  # the task's gradients, and the model's batch norm statistics

    if cfg.clip_grad:
        amp.scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(weights_of(optimizer), cfg.clip_grad)
    amp.scaler.step(optimizer)
    amp.scaler.update()
    optimizer.zero_grad()
    return tasks.averaged(passes)


def validate(
    network: nn.Module, task: Task, amp: MixedPrecision, batches: Iterable[Batch], cfg: DictConfig
) -> Scores:
    """Each rank scores its share of the validation set. DDP takes no part, so shares may differ."""
    scores = Scores(task, cfg.monitor, cfg.data.max_skipped)
    with evaluating(network, task):
        for batch in batches:
            if signals.received:
                break
            with amp.autocast():
                outputs = tasks.predict(task, network, batch, cfg.accumulate)
            scores.add(task.scores(outputs, batch.targets), batch)
    signals.stop_if_asked()
    scores.join_ranks()
    return scores


def train(cfg: DictConfig, start: StartingPoint, device: torch.device) -> None:
    """What each rank runs. `start` is the checkpoint or the pretrained weights, if any."""
    dataset = make_dataset(cfg, start)
    cfg = with_data_defaults(cfg, dataset, device)
    plan = make_plan(cfg, dataset)  # as a DistributedSampler does, it gives each rank its slice
    amp = MixedPrecision(cfg.precision, device)
    augment = make_augment(cfg, dataset, amp)
    task = make_task(cfg, start, dataset, device)
    network = make_network(cfg, start, task, augment, amp)
    ema = ModelEma(network, cfg.ema_decay) if cfg.ema_decay else None
    model = wrap(network, cfg)
    optimizer = make_optimizer(cfg, network, task)
    scheduler = make_scheduler(cfg, optimizer, plan.steps_per_epoch)
    take_step = accelerate_step(train_step, cfg)  # train_step itself, unless cuda_graph=true

    state = {  # all that a checkpoint holds and a resumed run gets back. Add your own
        "model": network,
        "ema": ema,
        "task": task,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scaler": amp.scaler,
    }

    def validate_and_save() -> None:
        """It may be called after any step, by all ranks. best.pt follows its scores."""
        logger.flush()
        scores = validate(ema.module if ema else network, task, amp, batches.val(), cfg)
        logger.add_validation(scores)
        if isinstance(scheduler, ReduceLROnPlateau) and history.step % plan.validate_every == 0:
            scheduler.step(scores.means["loss"] if scheduler.mode == "min" else scores.merit)
        checkpoints.save(scores)

    with Checkpoints(cfg, dataset, plan, state) as checkpoints:  # it saves as the block ends, too
        history = checkpoints.restore(start)  # from run_dir/last.pt, if there is one
        if history.finished:
            checkpoints.report_finished()
            return
        step = history.step
        with (
            Logger(cfg, dataset, plan, history, device) as logger,
            Batches(cfg, plan, augment, step) as batches,
        ):
            if plan.validates_after(step) and not history.validated:  # a stop cut it short
                validate_and_save()

            for batch in logger.timed(batches.train()):  # on the device, augmented and normalised
                if history.out_of_patience:
                    break
                step += 1
                ranks.seed_step(cfg.seed, step, device)  # so that dropout resumes exactly
                scalars = take_step(model, task, optimizer, amp, batch, step, cfg)
                logger.add(step, scalars, learning_rate(optimizer))
                if not isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step()
                if ema:
                    ema.update(step)

                if step % cfg.log_every == 0 or step % cfg.checkpoint_every == 0:
                    logger.flush()  # reads the loss, so the host waits for the GPU
                if step % plan.validate_every == 0:
                    validate_and_save()
                elif step % cfg.checkpoint_every == 0:
                    checkpoints.save()
                signals.stop_if_asked()  # SIGTERM or Ctrl-C: all ranks save and stop here

            if not history.validated:  # the last step, wherever the loop ended
                validate_and_save()
            if history.owes_test:  # the run has finished, so best.pt meets the test split, once
                from feedline.run.final_score import score_best

                scored = partial(validate, ema.module if ema else network, task, amp, cfg=cfg)
                score_best(checkpoints, batches, scored)


def main() -> None:
    launch(train, ddp_setup)


if __name__ == "__main__":
    main()
