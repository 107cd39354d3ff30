"""A U-Net, or another decoder of segmentation_models_pytorch, on one of timm's encoders."""

from typing import Any

from torch import nn

from feedline import keys
from feedline.errors import UserError, message_of, needs
from feedline.layers.any_size import AnySize

with needs("segmentation-models-pytorch", "model=unet, unlike model=lraspp,"):
    import segmentation_models_pytorch as smp


@keys.checked
def create(
    channels: int,
    outputs: int,
    decoder: keys.Text,
    encoder: keys.Text,
    pretrained: bool,
    **options: Any,
) -> nn.Module:
    """Return the library's model. `options` go to its decoder, or else to timm."""
    name = f"tu-{encoder.removeprefix('tu-')}"  # which is how the library asks timm for it
    try:
        net = smp.create_model(decoder, name, pretrained or None, channels, outputs, **options)
    except Exception as error:  # an unknown name or option, or a download: each has its kind
        hint = "\nWithout huggingface.co in reach, add model.pretrained=false." * pretrained
        raise UserError(
            f"model.decoder={decoder} cannot be made on model.encoder={encoder}: "
            f"{message_of(error)}{hint}"
        ) from error
    # Feedline reads this as it does a timm model's. Only the normalisation is the encoder's.
    pretrained_cfg = {
        **{key: net.encoder.model.pretrained_cfg[key] for key in ("mean", "std")},
        **{"input_size": (3, 512, 512), "interpolation": "bilinear", "num_classes": 0},
        **{"crop_pct": 1.0, "crop_mode": "center"},
    }
    return AnySize(net, pretrained_cfg)
