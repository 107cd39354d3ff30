"""A network that learns CIFAR-10 in seconds, from the ideas of Jordan (2024), arXiv 2404.00498.

It begins with fixed filters that decorrelate neighbouring values, and its convolutions start out
close to the identity. Both spare it the first few epochs of an ordinary network.
"""

from itertools import pairwise

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from feedline import keys
from feedline.errors import UserError

SHRINK = 256  # the head's outputs are divided by this, so that they start near zero


@keys.checked
class SpeedNet(nn.Module):
    def __init__(
        self,
        channels: int,
        outputs: int,
        widths: list[keys.Width],
        shift: NonNegativeInt = 0,
        pretrained: bool = False,
    ) -> None:
        super().__init__()
        if pretrained:
            raise UserError("model=speednet has no pretrained weights. Add model.pretrained=false.")
        self.shift = shift
        self.whiten = nn.Conv2d(channels, 8 * channels, 2, bias=False).requires_grad_(False)
        self.whiten.weight.copy_(decorrelating_filters(channels))
        # Its eps keeps it from amplifying the filters that see almost nothing but noise.
        layers = [norm(8 * channels, eps=5e-4), nn.GELU()]
        for number, (inputs, width) in enumerate(pairwise([8 * channels, *widths])):
            if number == 0:  # pooling so many pixels would take longer than the convolution
                layers += [convolution(inputs, width, stride=2, padding=0)]
            else:
                layers += [convolution(inputs, width), nn.MaxPool2d(2)]
            layers += [norm(width), nn.GELU(), convolution(width, width), norm(width), nn.GELU()]
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(widths[-1], outputs, bias=False)
        nn.init.normal_(self.head.weight)

    def get_classifier(self) -> nn.Module:
        return self.head

    def forward(self, images: Tensor) -> Tensor:
        """[N, channels, H, W] -> [N, outputs]"""
        if self.training and self.shift:
            images = shifted(images, self.shift)
        features = self.features(self.whiten(images)).amax(dim=(2, 3))
        return self.head(features) / SHRINK


def shifted(images: Tensor, most: int) -> Tensor:
    """Return the images, each moved by its own random amount of up to `most` pixels.

    A black border would be a sharp edge, so the border is mirrored.
    """
    (count, _, height, width), device = images.shape, images.device
    top, left = torch.randint(2 * most + 1, (2, count), device=device)
    padded = nn.functional.pad(images, [most] * 4, mode="reflect")
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)  # a view of every possible crop
    chosen = windows[torch.arange(count, device=device), :, top, left]
    return chosen.contiguous(memory_format=torch.channels_last)


def decorrelating_filters(channels: int) -> Tensor:
    """Return 2 x 2 filters that decorrelate a photo's values, each with its negative.

    The paper computes the principal components of 2 x 2 patches. In photos, those are close to a
    cosine basis along the colours, the rows and the columns.
    """
    filters = torch.kron(dct_basis(channels), torch.kron(dct_basis(2), dct_basis(2)))
    return torch.cat([filters, -filters]).view(-1, channels, 2, 2)


def dct_basis(size: int) -> Tensor:
    """Return the orthonormal basis of the discrete cosine transform, in rows."""
    waves = torch.outer(torch.arange(size), torch.arange(size) + 0.5).mul(torch.pi / size).cos()
    return nn.functional.normalize(waves)


def convolution(inputs: int, outputs: int, stride: int = 1, padding: int = 1) -> nn.Conv2d:
    """Return a 3 x 3 convolution whose first filters pass their inputs on unchanged."""
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding, bias=False)
    nn.init.dirac_(layer.weight[:inputs].detach())
    return layer


def norm(width: int, eps: float = 1e-12) -> nn.BatchNorm2d:
    """Return a batch norm that learns only its bias, and follows the last few batches."""
    layer = nn.BatchNorm2d(width, eps, momentum=0.4)
    layer.weight.requires_grad_(False)
    return layer
