"""ResNet-9, the architecture that David Page found for training quickly on CIFAR-10."""

from torch import Tensor, nn

from feedline import keys
from feedline.errors import UserError


@keys.checked
class ResNet9(nn.Module):
    def __init__(
        self, channels: int, outputs: int, width: keys.Width = 64, pretrained: bool = False
    ) -> None:
        super().__init__()
        if pretrained:
            raise UserError("model=resnet9 has no pretrained weights. Add model.pretrained=false.")
        self.features = nn.Sequential(
            block(channels, width),
            block(width, 2 * width),
            nn.MaxPool2d(2),
            Residual(2 * width),
            block(2 * width, 4 * width),
            nn.MaxPool2d(2),
            block(4 * width, 8 * width),
            nn.MaxPool2d(2),
            Residual(8 * width),
        )
        self.head = nn.Linear(8 * width, outputs, bias=False)

    def get_classifier(self) -> nn.Module:
        return self.head

    def forward(self, images: Tensor) -> Tensor:
        """[N, channels, H, W] -> [N, outputs]. Maxima are large, so the result is scaled down."""
        return self.head(self.features(images).amax(dim=(2, 3))) / 8


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(block(width, width), block(width, width))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.branch(features)


def block(inputs: int, outputs: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
