"""Any of timm's models, by name."""

from difflib import get_close_matches
from typing import Any

import timm
from torch import nn

from feedline import keys
from feedline.errors import UserError, message_of


@keys.checked
def create(
    name: keys.Text, channels: int, outputs: int, pretrained: bool, **options: Any
) -> nn.Module:
    """`options` go to timm: for example, `+model.drop_path_rate=0.1` or `+model.img_size=160`."""
    if ":" not in name and not timm.is_model(name):  # "hf-hub:..." is not in timm's own list
        close = ", ".join(get_close_matches(name, timm.list_models())) or "timm.list_models()"
        raise UserError(f"timm has no model named {name}. Try: {close}")
    try:  # timm keeps the pretrained head only if it has this many outputs
        return timm.create_model(
            name, pretrained=pretrained, in_chans=channels, num_classes=outputs, **options
        )
    except Exception as error:  # an unknown tag or option, or a download: each has its own kind
        origin = options.get("pretrained_cfg_overlay", {}).get("file", "huggingface.co")
        hint = f"\nIts pretrained weights come from {origin}. Is that in reach?" * pretrained
        raise UserError(f"timm cannot make {name}: {message_of(error)}{hint}") from error
