"""A small convolutional network, written out as the example to copy."""

from torch import Tensor, nn

from feedline import keys
from feedline.errors import UserError


@keys.checked
class SmallNet(nn.Module):
    """Four convolutions and a linear head, for images of any size.

    It normalises by group, not by batch, so that a sample's output does not depend on the rest of
    its batch: any number of ranks then trains the same weights.
    """

    def __init__(
        self,
        channels: int,
        outputs: int,
        width: keys.Width = 16,
        dropout: keys.Share = 0.0,
        pretrained: bool = False,
    ) -> None:
        super().__init__()
        if pretrained:
            raise UserError("model=small has no pretrained weights. Add model.pretrained=false.")
        self.features = nn.Sequential(
            block(channels, width, stride=1),
            block(width, 2 * width, stride=2),
            block(2 * width, 4 * width, stride=2),
            block(4 * width, 4 * width, stride=2),
        )
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(4 * width, outputs))

    def get_classifier(self) -> nn.Module:
        """Return the head, as timm does: what freeze_backbone trains, and new classes replace."""
        return self.head

    def forward(self, images: Tensor) -> Tensor:
        """[N, channels, H, W] -> [N, outputs]"""
        return self.head(self.features(images).mean(dim=(2, 3)))


def block(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1),
        nn.GroupNorm(1, outputs),
        nn.ReLU(),
    )
