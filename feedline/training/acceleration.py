"""Chooses how the step runs: compiled or not, and how much of it a CUDA graph replays.

An eager step launches hundreds of kernels from Python. That takes the host almost as long as a
fast GPU takes to run them, and longer beside a loader. The GPU then idles between kernels, with its
batch ready. A CUDA graph records the kernels once, and replays them with a single launch.
"""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from omegaconf import DictConfig
from torch import nn

from feedline.logs import log

Step = TypeVar("Step", bound=Callable[..., Any])
EAGER_RUNS = 2  # before a recording: cuDNN searches in the first, and the second is inspected
DDP_TIMED_STEPS = 10  # DDP times its first steps, and waits for the GPU in each
GRAPHS: WeakSet[torch.cuda.CUDAGraph] = WeakSet()  # all that have been recorded


def accelerate_model(network: nn.Module, cfg: DictConfig) -> nn.Module:
    if cfg.compile:
        log.info("The first step compiles the model, which can take a minute or two.")
    on_gpu = next(network.parameters()).is_cuda
    if on_gpu and cfg.cuda_graph == "auto" and cfg.model.get("static") is not False:
        from feedline.graphs.passes import ReplayedPasses

        network.forward = ReplayedPasses(network, cfg.compile, bool(cfg.model.get("static")))
        return network
    return torch.compile(network) if cfg.compile else network  # type: ignore[return-value]


def accelerate_step(train_step: Step, cfg: DictConfig) -> Step:
    if cfg.cuda_graph is not True:
        return train_step
    from feedline.graphs.whole_step import replayed

    return replayed(train_step, cfg)  # type: ignore[return-value]


def warm_up_steps(device: torch.device) -> int:
    """Those that are slow for reasons that pass. Any graph has been recorded by the last."""
    if device.type != "cuda":
        return 1
    return EAGER_RUNS + DDP_TIMED_STEPS * torch.distributed.is_initialized() + 1


def release_graphs() -> None:
    """NCCL will not shut down while a graph still holds one of its collectives."""
    for graph in GRAPHS:
        torch.cuda.synchronize()
        graph.reset()
    GRAPHS.clear()


DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class MixedPrecision:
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
