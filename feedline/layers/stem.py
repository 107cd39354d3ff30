"""A faster way to compute a ResNet's first convolution, from the same weights.

cuDNN is slow on three channels. But a 7 x 7 convolution with a stride of 2 equals a 4 x 4 one over
the image's 2 x 2 blocks, and those have twelve channels. Four more, of zeros, suit tensor cores.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GEOMETRY = (7, 7), (2, 2), (3, 3), (1, 1), 1, "zeros"
CHANNELS = 16


def speed_up_stems(network: nn.Module) -> None:
    """Make each such convolution a Stem. It keeps its name, its weights and its hooks."""
    for module in network.modules():
        if type(module) is nn.Conv2d and is_stem(module):
            module.__class__ = Stem


def is_stem(conv: nn.Conv2d) -> bool:
    own = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    return own == GEOMETRY and 4 * conv.in_channels <= CHANNELS


class Stem(nn.Conv2d):
    """Works on blocks while it trains. An edit may have changed its stride, so each call checks."""

    def _conv_forward(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not (self.training and is_stem(self) and images.ndim == 4):
            return super()._conv_forward(images, weight, bias)
        if torch.is_autocast_enabled(images.device.type):  # the copies then move half the bytes
            images = images.to(torch.get_autocast_dtype(images.device.type))
        height, width = images.shape[2:]
        # The kernel grows to 8 x 8 at its top and left, so those sides get one more row of zeros.
        padded = F.pad(images, [4, 2 + width % 2, 4, 2 + height % 2])
        return F.conv2d(in_blocks(padded), in_blocks(F.pad(weight, [1, 0, 1, 0])), bias)


def in_blocks(planes: Tensor) -> Tensor:
    """[N, C, H, W] -> [N, CHANNELS, H / 2, W / 2], with the channels last in memory."""
    count, channels, height, width = planes.shape
    blocks = planes.reshape(count, channels, height // 2, 2, width // 2, 2).permute(
        0, 2, 4, 3, 5, 1
    )
    return F.pad(blocks.flatten(3), [0, CHANNELS - 4 * channels]).permute(0, 3, 1, 2)
