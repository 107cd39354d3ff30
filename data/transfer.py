"""A copy to the device that does not make the host wait, and a way to wait when it must."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    # Pinned buffers come from PyTorch's caching allocator, which does not hand one out again until
    # the copies from it have ended. So there is no ring of buffers to manage anywhere.
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def wait_for_stream(device: torch.device) -> None:
    """Sleep until the current stream has done its work. `Stream.synchronize` would spin a core."""
    if device.type == "cuda":
        torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)).synchronize()
