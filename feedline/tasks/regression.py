"""One or more numbers for each image."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from feedline.tasks import Task


@dataclass
class Regression(Task):
    outputs: int
    scale: Tensor | None = None  # [2, K]: the targets' means and deviations, which the loss removes
    output_ndim = 2

    @property
    def score_names(self) -> list[str]:  # type: ignore[override]
        return ["mae", "loss", *["mse"] * (self.scale is not None)]

    def to(self, device: torch.device) -> None:
        self.scale = None if self.scale is None else self.scale.to(device)

    def output_scale(self) -> Tensor | None:
        return self.scale

    def in_own_units(self, outputs: Tensor) -> Tensor:
        return outputs if self.scale is None else self.scale[0] + self.scale[1] * outputs

    def standardised(self, targets: Tensor) -> Tensor:
        return targets if self.scale is None else (targets - self.scale[0]) / self.scale[1]

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(outputs.float(), self.standardised(targets))

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        errors = self.in_own_units(outputs) - targets
        loss = (outputs - self.standardised(targets)).square().mean(dim=1)
        own = {} if self.scale is None else {"mse": errors.square().mean(dim=1)}
        kept = {"_estimate": self.in_own_units(outputs), "_amount": targets}
        return {"mae": errors.abs().mean(dim=1), "loss": loss} | own | kept

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"predicted": self.in_own_units(outputs)}

    def merit(self, scores: dict[str, float]) -> float:
        return -scores["loss"]
