"""A copy to the device that does not make the host wait."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    # Pinned buffers come from PyTorch's caching allocator, which does not hand one out again until
    # the copies from it have ended. So there is no ring of buffers to manage anywhere.
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
