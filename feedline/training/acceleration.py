"""Chooses how the step runs: its precision, whether it is compiled, and what a CUDA graph replays.

An eager step launches hundreds of kernels from Python. That takes the host almost as long as a
fast GPU takes to run them, and longer beside a loader. The GPU then idles between kernels, with its
batch ready. A CUDA graph records the kernels once, and replays them with a single launch.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from omegaconf import DictConfig
from torch import nn

from feedline.graphs.passes import ReplayedPasses
from feedline.graphs.whole_step import replayed
from feedline.logs import log

Step = TypeVar("Step", bound=Callable[..., Any])
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def accelerate_model(network: nn.Module, cfg: DictConfig) -> nn.Module:
    """Return the network compiled, and with its two passes replayed, as far as the keys ask."""
    if cfg.compile:
        log.info("The first step compiles the model, which can take a minute or two.")
        torch._dynamo.config.skip_nnmodule_hook_guards = False  # or a later hook would be ignored
    on_gpu = next(network.parameters()).is_cuda
    if on_gpu and cfg.cuda_graph == "auto" and cfg.model.get("static") is not False:
        network.forward = ReplayedPasses(network, cfg.compile, bool(cfg.model.get("static")))
        return network
    return torch.compile(network) if cfg.compile else network  # type: ignore[return-value]


def accelerate_step(train_step: Step, cfg: DictConfig) -> Step:
    """Return `train_step` itself or, with cuda_graph=true, a function that replays all of it."""
    if cfg.cuda_graph is not True:
        return train_step
    return replayed(train_step, cfg)  # type: ignore[return-value]


class MixedPrecision:
    """Holds autocast's settings, and the gradient scaler that fp16 needs."""

    def __init__(self, precision: str, device: torch.device) -> None:
        self.name = default_precision(device) if precision == "auto" else precision
        self.device = device
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.name == "fp16")

    def autocast(self) -> torch.autocast:
        # No cache of cast weights, since a CUDA graph would go on reading the first step's.
        enabled = self.name != "fp32"
        return torch.autocast(self.device.type, DTYPES[self.name], enabled, cache_enabled=False)


def default_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
