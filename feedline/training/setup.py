"""From the configuration to a Learner, and to a step that is ready to be timed."""

from functools import partial

import torch
from omegaconf import DictConfig

from feedline import machine, world
from feedline.config.nodes import instantiate
from feedline.data.balance import labels_of
from feedline.data.dataset import Dataset
from feedline.data.plan import Plan
from feedline.errors import UserError
from feedline.logs import log
from feedline.training import cuda_graph
from feedline.training.augmentation import Autocast, make_augment
from feedline.training.ema import ModelEma
from feedline.training.inventory import not_validated
from feedline.training.learner import Learner, Step
from feedline.training.network import make_network
from feedline.training.optimizer import make_optimizer
from feedline.training.rehearsal import random_batch, warm_up
from feedline.training.schedule import Schedule
from feedline.training.suitability import explaining, try_validation
from feedline.training.tasks import Task

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def make_learner(cfg: DictConfig, dataset: Dataset, plan: Plan, device: torch.device) -> Learner:
    precision = default_precision(device) if cfg.precision == "auto" else cfg.precision
    log.info(f"{world.size()} rank(s) on {machine.name_of(device)}, in {precision}.")
    autocast = make_autocast(device, precision)
    layout = torch.channels_last if cfg.channels_last else torch.contiguous_format
    task = make_task(cfg, dataset, device)
    augment = make_augment(cfg, dataset, device, autocast)
    # The model is built for what it will really get: augment.model may change the images' shape.
    inputs = random_batch((2, *dataset.shape), task, augment, device).images
    module = make_network(cfg, inputs, task.outputs).to(device, memory_format=layout)  # type: ignore[call-overload]
    learner = Learner(
        cfg=cfg,
        device=device,
        shape=dataset.shape,
        augment=augment,
        module=module,
        model=module,
        ema=ModelEma(module, cfg.ema_decay) if cfg.ema_decay else None,
        task=task,
        optimizer=make_optimizer(cfg, module),
        schedule=Schedule(cfg.optim.lr, plan.steps_per_epoch, cfg.epochs, **cfg.schedule),
        scaler=torch.amp.GradScaler(device.type, enabled=precision == "fp16"),
        precision=precision,
        autocast=autocast,
        layout=layout,
    )
    try_validation(learner, dataset.shapes["val"])
    return learner


def make_task(cfg: DictConfig, dataset: Dataset, device: torch.device) -> Task:
    task = instantiate(cfg.task, dataset)
    if hasattr(task, "to"):
        task.to(device)
    if cfg.mode == "train" and cfg.monitor == "auroc" and (absent := not_validated(dataset)):
        raise UserError(f"monitor=auroc needs both classes, and validation has no {absent[0]}.")
    if cfg.balance == "loss" and cfg.mode == "train":
        if not hasattr(task, "balance"):
            raise UserError(f"balance=loss does not apply to the task {type(task).__name__}.")
        task.balance(labels_of(dataset), device)
    return task


def make_autocast(device: torch.device, precision: str) -> Autocast:
    return partial(torch.autocast, device.type, DTYPES[precision], precision != "fp32")


def default_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def prepare_step(learner: Learner, train_step: Step) -> Step:
    """`train_step`, warmed up; or, with cuda_graph, a replay of it."""
    if learner.cfg.compile:
        log.info("Compiling the model, which can take a minute or two.")
    count = learner.cfg.batch_size // world.size() // learner.cfg.accumulate
    with explaining(learner, f"train on {count} image(s) of {list(learner.shape)} at a time"):
        warm_up(learner, train_step)
    return cuda_graph.record_if_safe(learner, train_step)
