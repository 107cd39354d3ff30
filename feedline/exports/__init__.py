"""The formats of mode=export, one to a file.

Each has `convert(export)`, which returns its files by name, and a function that runs the model from
those files. mode=export compares that with the eager model before it keeps anything.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from feedline.errors import UserError, message_of

Converted = tuple[dict[str, bytes], Callable[[Tensor], Tensor]]


@dataclass
class Export:
    """The model to export, and what a format may need to know about it."""

    cfg: DictConfig
    network: nn.Module  # in eval mode, on the CPU, in float32
    shape: tuple[int, ...]  # of one image
    about: dict[str, Any]  # the content of model.json

    def traced(self) -> torch.export.ExportedProgram:
        """Trace the network into a program that takes batches of any length."""
        example, any_length = torch.randn(2, *self.shape), {0: torch.export.Dim.DYNAMIC}
        try:
            return torch.export.export(self.network, (example,), dynamic_shapes=(any_length,))
        except Exception as error:  # of many kinds, and each means code that cannot be traced
            reason = message_of(error).splitlines()[0]
            raise UserError(f"torch.export cannot trace this model: {reason}") from error
