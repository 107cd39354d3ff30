"""torchvision's segmentation models, by name."""

from torch import nn
from torchvision import models

from feedline import keys
from feedline.errors import UserError


@keys.checked
def create(channels: int, outputs: int, name: keys.Text, pretrained: bool = False) -> nn.Module:
    """Return the named model with a new head, and ImageNet's backbone if `pretrained`."""
    if name not in (names := models.list_models(models.segmentation)):
        raise UserError(f"model.name={name} is not one of: {', '.join(names)}.")
    if channels != 3:
        raise UserError(f"torchvision's models take 3 channels, and these images have {channels}.")
    backbone = "DEFAULT" if pretrained else None
    network = models.get_model(name, num_classes=outputs, weights_backbone=backbone)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            # With MobileNet's 0.01, a short run is scored on stale statistics.
            module.momentum = 0.1
    return network
