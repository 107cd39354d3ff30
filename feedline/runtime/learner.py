"""The things that a training step works on, and how they are set up, saved and restored."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from feedline import world
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.plan import Job, random_bits
from feedline.runtime.augmentation import make_augment
from feedline.runtime.average import Average
from feedline.runtime.config import build
from feedline.runtime.network import make_network, set_training
from feedline.runtime.optimizer import make_optimizer, set_learning_rate
from feedline.runtime.origin import Origin
from feedline.runtime.schedule import Schedule
from feedline.runtime.task import Task

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Learner:
    module: nn.Module  # the bare network: what is saved
    model: Any  # the same network inside DDP and torch.compile: what is trained
    scored: nn.Module  # `module`, or its moving average: what is validated

    def __init__(
        self,
        cfg: DictConfig,
        dataset: Dataset,
        origin: Origin,
        schedule: Schedule,
        device: torch.device,
    ) -> None:
        self.cfg, self.schedule, self.device, self.shape = cfg, schedule, device, dataset.shape
        self.precision = default_precision(device) if cfg.precision == "auto" else cfg.precision
        self.layout = torch.channels_last if cfg.channels_last else torch.contiguous_format
        self.task: Task = build(cfg.task, dataset)
        self.graphed = False  # until graph.record says otherwise
        self.augment = make_augment(cfg, dataset, device, self.autocast)

        inputs = self.random_batch(2).images  # augment.model may have changed their shape
        module = make_network(cfg, origin, inputs, self.task.outputs)
        self.model = self.module = module.to(device, memory_format=self.layout)  # type: ignore[call-overload]
        self.average = Average(self.module, cfg.ema_decay) if cfg.ema_decay else None
        self.scored = self.average.module if self.average else self.module
        self.optimizer = make_optimizer(cfg, self.module)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.precision == "fp16")
        if dist.is_initialized() and cfg.mode == "train":
            self.model = DistributedDataParallel(self.model, gradient_as_bucket_view=True)
        if cfg.compile and cfg.mode == "train":
            self.model = torch.compile(self.model)

    def begin_step(self, step: int) -> None:
        """Set the learning rate, and seed dropout and its like. All follow from the step."""
        if self.graphed and torch.cuda.is_current_stream_capturing():
            return  # it is called before each replay instead
        set_learning_rate(self.optimizer, self.schedule(step))
        if self.average:
            self.average.begin_step(step)
        seed = random_bits(np.array([step]), "model", self.cfg.seed, world.rank()).item()
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def autocast(self) -> torch.autocast:
        dtype = DTYPES[self.precision]
        return torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32)

    def all_reduce(self, wanted: bool) -> AbstractContextManager[None]:
        """Whether DDP averages the gradients of the backward pass inside this block."""
        return nullcontext() if wanted or not dist.is_initialized() else self.model.no_sync()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """For `predict`. Every rank gets rank 0's batch norm statistics, which are those saved."""
        for buffer in self.scored.buffers() if dist.is_initialized() else ():
            dist.broadcast(buffer, src=0)
        self.scored.eval()
        with torch.no_grad():
            yield
        set_training(self.module, self.cfg.freeze_backbone)

    def predict(self, images: Tensor) -> Tensor:
        """float32 outputs. DDP takes no part, so ranks may have unequal shares."""
        chunks = images.contiguous(memory_format=self.layout).chunk(self.cfg.accumulate)
        with self.autocast():
            return torch.cat([self.scored(chunk) for chunk in chunks]).float()

    def state(self) -> dict[str, Any]:
        """A copy, on the CPU, of everything that training changes."""
        optimizer = self.optimizer.state_dict()["state"]
        return {
            "model": to_cpu(self.module.state_dict()),
            "ema": to_cpu(self.scored.state_dict()) if self.average else None,
            "optimizer": {number: to_cpu(state) for number, state in optimizer.items()},
            "scaler": self.scaler.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """In place, since a CUDA graph holds the addresses. Hyperparameters stay as configured."""
        self.module.load_state_dict(state["model"])
        if self.average:
            self.scored.load_state_dict(state["ema"] or state["model"])
        for number, values in self.optimizer.state_dict()["state"].items():
            for name, value in values.items():
                if isinstance(value, Tensor) and name in state["optimizer"].get(number, ()):
                    value.copy_(state["optimizer"][number][name])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    @contextmanager
    def rehearsal(self) -> Iterator[Batch]:
        """Steps taken in this block are undone at its end. It gives a random batch for them."""
        before = self.state()
        try:
            yield self.random_batch(self.cfg.batch_size // world.size())
        finally:
            self.restore(before)

    def random_batch(self, count: int) -> Batch:
        images = torch.randn(count, *self.shape, device=self.device)
        targets = self.task.random_targets(count).to(self.device)
        batch = self.augment(Batch(images, targets, {}), Job("train", 0, np.arange(count)))
        return batch._replace(images=batch.images.contiguous(memory_format=self.layout))


Step = Callable[[Learner, Batch, int], Tensor]  # train_step, in train.py


def default_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def to_cpu(state: dict[str, Any]) -> dict[str, Any]:
    state = copy.copy(state)  # keeps the version numbers that a module's state dict carries
    for name, value in state.items():
        state[name] = value.to("cpu", copy=True) if isinstance(value, Tensor) else value
    return state
