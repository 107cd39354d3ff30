"""Sets up a rank's process: its device, threads and logging."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
import torch.distributed as dist
from omegaconf import DictConfig

from feedline import QUEUES, machine
from feedline.data.workers import quiet_warnings
from feedline.errors import UserError
from feedline.logs import start_logging
from feedline.processes import DEFAULT_START_METHOD, WORKERS

SPECIAL_STEPS = 0xFFFF_FFF0  # SLURM gives these numbers to a batch script and to salloc's shell


def under_srun() -> bool:
    """Whether this process is one of several tasks that srun started."""
    env = os.environ
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID", ""))
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1)))
    ordinary = step.isdigit() and int(step) < SPECIAL_STEPS and "SLURM_PTY_PORT" not in env
    return ordinary and tasks > 1 and not dist.is_torchelastic_launched()


def usable_gpus(cfg: DictConfig) -> int:
    gpus = 0 if cfg.device == "cpu" else torch.cuda.device_count()  # this does not start CUDA
    if cfg.device == "cuda" and not gpus:
        raise UserError(
            "device=cuda, but PyTorch sees no GPU. Check nvidia-smi, or use device=cpu."
        )
    return gpus


def prepare(cfg: DictConfig) -> torch.device:
    """Apply the settings that hold for the whole process, and return the rank's device."""
    start_logging()
    quiet_warnings()
    WORKERS.start_method = cfg.start_method or DEFAULT_START_METHOD
    multiprocessing.set_start_method(WORKERS.start_method, force=True)  # for your own loaders too

    if cfg.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(cfg.deterministic)
    torch.backends.cudnn.benchmark = not cfg.deterministic
    torch.backends.cudnn.allow_tf32 = cfg.precision != "fp32"

    if not usable_gpus(cfg):
        # Half, since PyTorch's threads all wait for whichever shares its core with the loader.
        # It ignores loader.workers and OMP_NUM_THREADS, which would then change the rounding.
        torch.set_num_threads(max(1, machine.cores_per_rank() // 2))
        return torch.device("cpu")
    torch.set_num_threads(1)  # the cores are the loader's

    return select(machine.Sharing.gpu)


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
