"""Feedline: one training loop, any loader, the same batches."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedline.data.loader import Loader as Loader
    from feedline.predictor import load as load

PACKAGE = Path(__file__).resolve().parent
# train.py, conf/, data/ and models/ are beside the package in a clone, and inside it in a wheel.
HOME = PACKAGE if (PACKAGE / "train.py").exists() else PACKAGE.parent

# CUDA spreads all streams over 8 hardware queues by default, and nvJPEG's small kernels then wait
# behind whole training steps. It reads this variable once, as it starts.
QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
if not ("torch.cuda" in sys.modules and sys.modules["torch.cuda"].is_initialized()):
    os.environ.setdefault(QUEUES, "32")


def __getattr__(name: str) -> Any:
    """These two are imported on first use, since PyTorch takes seconds to import."""
    if module := {"Loader": "feedline.data.loader", "load": "feedline.predictor"}.get(name):
        return getattr(import_module(module), name)
    raise AttributeError(f"module 'feedline' has no attribute {name!r}")
