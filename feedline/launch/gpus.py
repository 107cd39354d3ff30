"""Starting CUDA. The driver lists a GPU even if this build of PyTorch cannot use it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from feedline import QUEUES
from feedline.errors import UserError


def identities(count: int) -> list[str]:
    """Each visible GPU's UUID. Its number says nothing, since every rank may call its own GPU 0."""
    with explained():
        return [str(torch.cuda.get_device_properties(number).uuid) for number in range(count)]


def select(number: int) -> torch.device:
    device = torch.device("cuda", number)
    with explained():
        torch.cuda.set_device(device)
        torch.cuda.set_stream(training_stream(device))
        torch.ones(1, device=device).item()  # only a kernel shows that there are any for this GPU
    return device


@cache
def training_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot record a CUDA graph, and DDP keeps to the one it was built on."""
    return torch.cuda.Stream(device)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause, cuda = str(error).strip().partition("\n")[0], torch.version.cuda
        other_build = "a build of PyTorch that suits it (https://pytorch.org/get-started/locally)"
        if "no kernel image" in cause:
            fix = f"This build, for CUDA {cuda}, has no code for this GPU. Install {other_build}"
        elif "out of memory" in cause or "busy" in cause:
            fix = (
                f"nvidia-smi shows what is using it. For a dozen processes or more, set {QUEUES}=8."
                " Otherwise choose another with CUDA_VISIBLE_DEVICES"
            )
        else:
            fix = (
                f"This build needs a driver for CUDA {cuda}, and nvidia-smi shows what yours is "
                f"for. Update the driver, or install {other_build}"
            )
        raise UserError(
            f"PyTorch {torch.__version__} cannot use the GPU: {cause}\n{fix}, or use device=cpu."
        ) from error
