"""The example network for augment=model: it gives each image other colours and texture."""

from torch import Tensor, nn

FILTERS = 7


class Restyle(nn.Module):
    """Adds random filters, never trained, to each image. Its draws say how much of each."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.filters = nn.Conv2d(channels, FILTERS, 3, padding=1)
        self.mix = nn.Conv2d(FILTERS, channels, 1)

    def forward(self, images: Tensor, draws: Tensor) -> Tensor:
        """[N, channels, H, W] and [N, FILTERS + 1] -> [N, channels, H, W]"""
        strength, gains = draws[:, :1, None, None], 2 * draws[:, 1:, None, None] - 1
        return images + 2 * strength * self.mix(gains * self.filters(images).tanh())
