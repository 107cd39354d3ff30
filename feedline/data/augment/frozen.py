"""augment=model: a frozen network that transforms each batch, in one call.

It belongs to the data, not to the model: DDP, autograd, the optimiser and checkpoints never see it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from feedline.data.augment import Stage
from feedline.data.batch import Batch
from feedline.data.transfer import to_device
from feedline.errors import UserError


@dataclass
class Frozen(Stage):
    network: nn.Module  # on the device
    autocast: Callable[[], torch.autocast]
    draws: int
    validate: bool

    def __post_init__(self) -> None:
        self.network.eval().requires_grad_(False)

    @torch.no_grad()
    def __call__(self, batch: Batch, draws: np.ndarray) -> Batch:
        inputs = [batch.images]
        if self.draws:
            inputs.append(to_device(torch.from_numpy(draws).float(), batch.images.device))
        with self.autocast():
            images = self.network(*inputs)
        if not isinstance(images, Tensor) or images.ndim != 4 or len(images) != len(batch.images):
            raise UserError("augment.model must return one tensor of [N, C, H, W].")
        if images.shape != batch.images.shape and not self.validate:
            raise UserError(
                f"augment.model turns {list(batch.images.shape[1:])} into {list(images.shape[1:])}"
                ", so validation needs it too. Set augment.model.validate=true."
            )
        return replace(batch, images=images.float())
