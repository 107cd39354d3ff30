"""Feedline: one training loop, any loader, the same batches."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedline.checkpoints import Checkpoints as Checkpoints
    from feedline.data.batch import Batch as Batch
    from feedline.data.loader import Loader as Loader
    from feedline.distributed.launcher import launch as launch
    from feedline.logger import Logger as Logger
    from feedline.predictor import load as load
    from feedline.speed import Meter as Meter

MODULES = {
    "Batch": "data.batch",
    "Checkpoints": "checkpoints",
    "Loader": "data.loader",
    "Logger": "logger",
    "Meter": "speed",
    "launch": "distributed.launcher",
    "load": "predictor",
}
PACKAGE = Path(__file__).resolve().parent
# train.py, conf/, data/ and models/ are beside the package in a clone, and inside it in a wheel.
HOME = PACKAGE if (PACKAGE / "train.py").exists() else PACKAGE.parent

# CUDA spreads all streams over 8 hardware queues by default, and nvJPEG's small kernels then wait
# behind whole training steps. It reads this variable once, as it starts.
QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
if not ("torch.cuda" in sys.modules and sys.modules["torch.cuda"].is_initialized()):
    os.environ.setdefault(QUEUES, "32")


def __getattr__(name: str) -> Any:
    """Import a public name on its first use, since PyTorch takes seconds to import."""
    if name not in MODULES:
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")
    return getattr(import_module(f"feedline.{MODULES[name]}"), name)
