"""Lets a model of segmentation_models_pytorch take images of any size."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


class AnySize(nn.Module):
    """Pads the images to a multiple of the encoder's stride, which the decoders need."""

    def __init__(self, net: Any, pretrained_cfg: dict[str, Any]) -> None:
        super().__init__()
        self.net, self.pretrained_cfg = net, pretrained_cfg

    def get_classifier(self) -> tuple[nn.Module, ...]:
        """Return all that follows the encoder, which is what freeze_backbone trains."""
        return self.net.decoder, self.net.segmentation_head

    def forward(self, images: Tensor) -> Tensor:
        """[N, channels, H, W] -> [N, outputs, H, W]"""
        (height, width), stride = images.shape[2:], self.net.encoder.output_stride
        padded = F.pad(images, [0, -width % stride, 0, -height % stride])
        return self.net(padded)[:, :, :height, :width]
