"""A U-Net, or another decoder of segmentation_models_pytorch, on one of timm's encoders."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from feedline import keys
from feedline.errors import UserError, message_of, needs

with needs("segmentation-models-pytorch", "model=unet, unlike model=lraspp,"):
    import segmentation_models_pytorch as smp


@keys.checked
class Segmenter(nn.Module):
    """The library's model, for images of any size. `options` go to its decoder, or else to timm."""

    def __init__(
        self,
        channels: int,
        outputs: int,
        decoder: keys.Text,
        encoder: keys.Text,
        pretrained: bool,
        **options: Any,
    ) -> None:
        super().__init__()
        name = f"tu-{encoder.removeprefix('tu-')}"  # which is how the library asks timm for it
        try:
            self.net = smp.create_model(
                decoder, name, pretrained or None, channels, outputs, **options
            )
        except Exception as error:  # an unknown name or option, or a download: each has its kind
            hint = "\nWithout huggingface.co in reach, add model.pretrained=false." * pretrained
            raise UserError(
                f"model.decoder={decoder} cannot be made on model.encoder={encoder}: "
                f"{message_of(error)}{hint}"
            ) from error
        # Feedline reads this as it does a timm model's. Only the normalisation is the encoder's.
        self.pretrained_cfg = {
            **{key: self.net.encoder.model.pretrained_cfg[key] for key in ("mean", "std")},
            **{"input_size": (3, 512, 512), "interpolation": "bilinear", "num_classes": 0},
            **{"crop_pct": 1.0, "crop_mode": "center"},
        }

    def get_classifier(self) -> tuple[nn.Module, ...]:
        """Return all that follows the encoder, which is what freeze_backbone trains."""
        return self.net.decoder, self.net.segmentation_head

    def forward(self, images: Tensor) -> Tensor:
        """[N, channels, H, W] -> [N, outputs, H, W]. The decoders need a multiple of the stride."""
        (height, width), stride = images.shape[2:], self.net.encoder.output_stride
        padded = F.pad(images, [0, -width % stride, 0, -height % stride])
        return self.net(padded)[:, :, :height, :width]
