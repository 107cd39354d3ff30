"""Chooses how the step runs: its precision, whether it is compiled, and what a CUDA graph replays.

An eager step launches hundreds of kernels from Python. That takes the host almost as long as a
fast GPU takes to run them, and longer beside a loader. The GPU then idles between kernels, with its
batch ready. A CUDA graph records the kernels once, and replays them with a single launch.
"""

from collections.abc import Callable
from itertools import pairwise
from statistics import mean
from typing import Any, TypeVar

import torch
from omegaconf import DictConfig
from torch import nn

from feedline.config.nodes import updated
from feedline.data.loader import Loader
from feedline.graphs.compiled import compile_in_place
from feedline.graphs.passes import ReplayedPasses
from feedline.graphs.whole_step import replayed
from feedline.layers.stem import speed_up_stems
from feedline.logs import log

Step = TypeVar("Step", bound=Callable[..., Any])
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PIXELS_TO_REPAY = 500_000 * 224**2  # that a rank trains on, for compiling to save what it costs


def choose_compile(cfg: DictConfig, loader: Loader) -> DictConfig:
    """Return the settings with compile=auto made true, if this run would repay it, or else false.

    What compiling costs and what it saves both grow with the model, so only the pixels count.
    """
    if cfg.compile != "auto":
        return cfg
    plan, dataset = loader.feed.plan, loader.feed.dataset
    # A run that max_steps stops must still resume to the bits of one that it does not stop.
    steps = cfg.epochs * len(loader) if cfg.deterministic else plan.last_step
    firsts = [0, *(min(epoch * len(loader), steps) for epoch in dataset.sizes), steps]
    pixels = [  # for each size, which is compiled anew
        (end - first) * loader.batch_size * dataset.pixels_at(size)
        for (first, end), size in zip(pairwise(firsts), [None, *dataset.sizes.values()])
        if end > first
    ]
    # Text or boxes would give the model another shape, and so a compilation, at each step.
    suits = loader.device.type == "cuda" and dataset.has_image and not dataset.fields.lists
    # SyncBatchNorm would cut the compiled code at every layer.
    repays = suits and not cfg.sync_batchnorm and mean(pixels) >= PIXELS_TO_REPAY
    log.debug(f"Chose compile={str(repays).lower()}.")
    return updated(cfg, {"compile": repays})


def accelerate_model(network: nn.Module, cfg: DictConfig) -> nn.Module:
    """Give the network a faster stem, compile it and replay its passes, as far as the keys ask."""
    on_gpu = next(network.parameters()).is_cuda
    if on_gpu and cfg.channels_last and cfg.precision != "fp32":
        speed_up_stems(network)
    if cfg.compile is True:
        compile_in_place(network)
    if on_gpu and cfg.cuda_graph == "auto" and cfg.model.get("static") is not False:
        network.forward = ReplayedPasses(network, bool(cfg.model.get("static")))
    return network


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
