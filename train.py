"""The reference training loop. It never asks which loader it has.

    python train.py
    python train.py loader=gpu_decode data=folder data.root=PATH model=resnet50 nproc=8

This file, conf/, data/ and models/ are the template. feedline/ is the library, and docs/api.md
describes all that is used of it here. docs/extending.md shows the usual edits.
"""

import gc
from collections.abc import Iterable
from contextlib import nullcontext

import torch
import torch.distributed as dist
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from feedline import Batch, Checkpoints, Logger, Meter
from feedline.commands import StartingPoint, run_command
from feedline.distributed import signals
from feedline.run import History, RunFolder, score_test_split
from feedline.training import acceleration, inputs, misfits, networks, optim, ranks, tasks
from feedline.training.scores import Scores


def wrap(network: nn.Module, cfg: DictConfig) -> nn.Module:
    """Return the network as it is trained. DDP averages the ranks' gradients during backward."""
    model = acceleration.accelerate_model(network, cfg)  # compiled, and in a CUDA graph
    if dist.is_initialized():
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        model.broadcast_buffers = False  # ranks.synchronise does it, once a step
        ranks.warm_up_buckets(model)
    return model


def train_step(
    model: nn.Module,
    task: tasks.Task,
    optimizer: Optimizer,
    amp: acceleration.MixedPrecision,
    batch: Batch,
    step: int,  # the first is 1
    cfg: DictConfig,
) -> dict[str, Tensor]:
    """Update the weights once. It only queues work: the scalars it returns are on the device."""
    passes: list[dict[str, Tensor]] = []
    for part in batch.chunks(cfg.accumulate):
        more_to_come = dist.is_initialized() and len(passes) < cfg.accumulate - 1
        with model.no_sync() if more_to_come else nullcontext():  # type: ignore[operator]
            with amp.autocast():
                scalars = tasks.step(task, model, part)  # "loss", and any others to log
            amp.scaler.scale(scalars["loss"] / cfg.accumulate).backward()  # scaled only in fp16
        passes.append(scalars)
    ranks.synchronise(model, task)  # what DDP leaves: the task's gradients, buffers, unused layers

    if cfg.clip_grad:
        amp.scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(optim.weights_of(optimizer), cfg.clip_grad)
    amp.scaler.step(optimizer)
    amp.scaler.update()
    optimizer.zero_grad()
    return tasks.averaged(passes)


def validate(
    network: nn.Module,
    task: tasks.Task,
    amp: acceleration.MixedPrecision,
    batches: Iterable[Batch],
    scores: Scores,
    cfg: DictConfig,
) -> Scores:
    """Add a split's batches to `scores`: in validation, the test, mode=eval and mode=predict.

    Each rank takes its share. DDP takes no part, so the shares may differ in size.
    """
    ranks.seed_step(0, 0, amp.device)  # any random draws are the same in every validation
    with networks.evaluating(network, task):
        for batch in batches:
            if signals.received:
                break
            if scores.by_evaluate:  # the task scores the whole batch itself
                with amp.autocast():
                    scores.add_figures(task.evaluate(network, batch), batch)
            else:
                with amp.autocast():
                    outputs = tasks.predict(task, network, batch, cfg.accumulate)
                scores.add(outputs, batch)
        signals.stop_if_asked()
        scores.join_ranks()  # which calls the task's `totals`
    return scores


def train(cfg: DictConfig, start: StartingPoint, device: torch.device) -> None:
    """Train on this rank. `start` describes any checkpoint or pretrained weights to begin from."""
    train_loader, val_loader = inputs.make_loaders(cfg, start, device)  # two feedline.Loaders
    steps_per_epoch = len(train_loader)
    all_steps = cfg.epochs * steps_per_epoch
    last_step = min(all_steps, cfg.max_steps or all_steps)
    validate_every = cfg.validate_every or steps_per_epoch

    amp = acceleration.MixedPrecision(cfg.precision, device)
    task = tasks.make_task(cfg, train_loader)
    network = networks.make_network(cfg, start, task, train_loader)
    cfg = inputs.choose_loader(cfg, train_loader, network)  # auto gets a cache, if that saves time
    cfg = acceleration.choose_compile(cfg, train_loader)  # auto compiles, if that saves time
    tasks.set_up(task, network)
    ema = optim.ModelEma(network, cfg.ema_decay)  # with no decay, ema.module is the network
    model = wrap(network, cfg)
    optimizer = optim.make_optimizer(cfg, network, task)
    scheduler = optim.make_scheduler(cfg, optimizer, steps_per_epoch)
    optim.scale_rates(optimizer, scheduler)  # by layer_decay and head_lr_scale
    take_step = acceleration.accelerate_step(train_step, cfg)  # train_step, unless cuda_graph=true
    history = History(cfg, train_loader)
    meter = Meter(device, cfg.batch_size)

    state = {  # all that a checkpoint holds and a resumed run gets back. Add your own
        "model": network,
        "ema": ema,
        "task": task,
        "modes": networks.Modes(network, task),
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scaler": amp.scaler,
        "record": history,
        "timing": meter,
    }
    folder = RunFolder(cfg, start, train_loader)
    checkpoints = Checkpoints(cfg.run_dir, state, device, about=folder.about)

    def score(batches: Iterable[Batch]) -> Scores:
        return validate(ema.module, task, amp, batches, Scores(task, cfg), cfg)

    def check() -> None:
        ranks.check_finite(network, "weights", step)
        ranks.check_finite(task, "task's weights", step)
        ranks.check_equal(network, task, step)
        tasks.check_task(task, optimizer)

    def save(best: bool = False) -> None:
        check()  # or bad weights would replace a good checkpoint
        history.add_skipped(train_loader.skipped)
        checkpoints.save(step, best)

    def validate_and_save() -> None:
        """Validate, and save best.pt if it is the best so far. All ranks call it, at any step."""
        logger.flush(**meter.read())
        scores = score(val_loader.batches())
        ranks.check_finite(scores.means.get("loss", 0), "validation loss", step)
        logger.add_validation(step, scores.means, **scores.pictures)
        if isinstance(scheduler, ReduceLROnPlateau) and step % validate_every == 0:
            scheduler.step(scores.loss if scheduler.mode == "min" else scores.merit)
        save(best=history.add_validation(step, scores))

    def save_and_stop() -> None:
        logger.flush(**meter.read())
        save()
        logger.print(f"Stopped at step {step}. To continue, add run_dir={cfg.run_dir}")

    # The folder is locked, and refused if it holds another run.
    with folder, misfits.explained(cfg, network, task):
        step = first = checkpoints.restore()  # from run_dir/last.pt, if there is one; or else 0
        if history.is_finished(step, last_step):
            return folder.report_finished(step, history, meter)
        folder.write_settings(step)
        logger = Logger(cfg.run_dir, step, last_step, steps_per_epoch)
        batches = train_loader.batches(step, last_step)  # on the device, augmented and normalised
        gc.freeze()  # a full collection would walk all of PyTorch's objects, and stall the loop

        with logger, train_loader, signals.deferred(on_stop=save_and_stop):
            if step and step % validate_every == 0 and history.val_step != step:
                validate_and_save()  # a stop cut this validation short

            for batch in meter.timed(batches, last_step - step, folder.trace):
                if history.out_of_patience(step):
                    break
                step += 1
                if step == first + 1:
                    logger.add_images(step, "samples", batch.images)
                ranks.seed_step(cfg.seed, step, device)  # so that dropout resumes exactly
                scalars = take_step(model, task, optimizer, amp, batch, step, cfg)
                logger.add(step, scalars, lr=optim.learning_rate(optimizer))
                if not isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step()
                ema.update(step)
                tasks.after_step(task, network, step)

                if step == first + 1:  # a mistake in an edit should show now, not after an epoch
                    check()
                if step % cfg.log_every == 0 or step % cfg.checkpoint_every == 0:
                    ranks.check_finite(scalars["loss"], "loss", step)  # the host waits for the GPU
                    logger.flush(**meter.read())
                if step % validate_every == 0:
                    validate_and_save()
                elif step % cfg.checkpoint_every == 0:
                    save()
                signals.stop_if_asked()  # SIGTERM or Ctrl-C: all ranks save and stop here

            if history.val_step != step:  # the last step, wherever the loop ended
                validate_and_save()
            logger.add_hparams(step, folder.settings, history.val)

        if history.test_is_due(step):  # training is complete, so best.pt meets the test split, once
            history.test = score_test_split(cfg, task, val_loader, checkpoints, score)
            save()
        folder.write_results(step, history, meter)


def main() -> None:
    run_command(train, validate)  # reads conf/ and the command line, and starts the ranks


if __name__ == "__main__":
    main()
