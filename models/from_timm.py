"""Any of timm's models, by name."""

from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from statistics import mean
from typing import Any

import timm
import torch
from torch import Tensor, nn

from feedline import keys
from feedline.errors import UserError, message_of

NEW_HEAD = 0.01  # of its random weights, whose noise would pull the pretrained layers astray


@keys.checked
def create(
    name: keys.Text, channels: int, outputs: int, pretrained: bool, **options: Any
) -> nn.Module:
    """Return timm's model of this name, with a head of `outputs`.

    `options` go to timm: for example, `+model.drop_path_rate=0.1` or `+model.img_size=160`.
    """
    if ":" not in name and not timm.is_model(name):  # "hf-hub:..." is not in timm's own list
        close = ", ".join(get_close_matches(name, timm.list_models())) or "timm.list_models()"
        raise UserError(f"timm has no model named {name}. Try: {close}")
    # timm keeps the pretrained head only if it has this many outputs.
    make = partial(timm.create_model, name, in_chans=channels, num_classes=outputs, **options)
    file, seed = options.get("pretrained_cfg_overlay", {}).get("file"), torch.get_rng_state()
    try:
        network: Any = make(pretrained=pretrained)
    except Exception as error:  # an unknown tag or option, or a download: each has its own kind
        origin = file or "huggingface.co"
        hint = f"\nIts pretrained weights come from {origin}. Is that in reach?" * pretrained
        raise UserError(f"timm cannot make {name}: {message_of(error)}{hint}") from error
    # With a new head, timm forgives any weight that the file lacks.
    if pretrained and file and share_still_random(network, make, seed) > 0.25:
        raise UserError(f"{file} lacks many of the layers of {name}. Is it another model's?")
    is_new = pretrained and outputs != network.pretrained_cfg.get("num_classes")
    head = network.get_classifier() if hasattr(network, "get_classifier") else None
    if is_new and isinstance(head, nn.Linear):
        head.weight.data *= NEW_HEAD  # not 0, from which a loss on embeddings has no gradient
    return network


def share_still_random(network: nn.Module, make: Callable[..., nn.Module], seed: Tensor) -> float:
    """Return the share of its layers that were not loaded, and so equal those made from `seed`."""
    with torch.random.fork_rng([]):
        torch.set_rng_state(seed)
        pairs = zip(network.parameters(), make(pretrained=False).parameters())
    return mean(torch.equal(own, random) for own, random in pairs if own.ndim > 1)
