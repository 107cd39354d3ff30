"""Selects a rank's device. The driver lists a GPU even if this build of PyTorch cannot use it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from feedline import QUEUES, machine
from feedline.errors import UserError


def usable_gpus(device: str) -> int:
    """Count the GPUs that `device`, which is auto, cuda or cpu, allows."""
    gpus = 0 if device == "cpu" else torch.cuda.device_count()  # this does not start CUDA
    if device == "cuda" and not gpus:
        raise UserError(
            "device=cuda, but PyTorch sees no GPU. Check nvidia-smi, or use device=cpu."
        )
    return gpus


def select_device(device: str) -> torch.device:
    """Make this rank's device the current one, and give PyTorch its share of the cores."""
    if not usable_gpus(device):
        # Half, since PyTorch's threads all wait for whichever shares its core with the loader.
        # It ignores loader.workers and OMP_NUM_THREADS, which would then change the rounding.
        torch.set_num_threads(max(1, machine.cores_per_rank() // 2))
        return torch.device("cpu")
    torch.set_num_threads(1)  # the cores are the loader's
    gpu = torch.device("cuda", machine.Sharing.gpu)
    with explained():
        torch.cuda.set_device(gpu)
        torch.cuda.set_stream(training_stream(gpu))
        torch.ones(1, device=gpu).item()  # only a kernel shows that there are any for this GPU
    return gpu


def identities(count: int) -> list[str]:
    """Return each visible GPU's UUID. Its number says nothing: every rank may have a GPU 0."""
    with explained():
        return [str(torch.cuda.get_device_properties(number).uuid) for number in range(count)]


@cache
def training_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream that this GPU trains on.

    The default stream cannot record a CUDA graph, and DDP keeps to the one it was built on.
    """
    return torch.cuda.Stream(device)


@contextmanager
def explained() -> Iterator[None]:
    """Turn a failure to start CUDA into a message that names the fix."""
    try:
        yield
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause, cuda = str(error).strip().partition("\n")[0], torch.version.cuda
        other_build = "a build of PyTorch that suits it (https://pytorch.org/get-started/locally)"
        if torch.version.hip:  # ROCm's devices are "cuda" too
            fix = f"Check that the driver suits this build, which is for ROCm {torch.version.hip}"
        elif "no kernel image" in cause:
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
