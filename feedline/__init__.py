"""Feedline: one training loop, any loader, the same batches."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedline.data.loader import Loader as Loader
    from feedline.predictor import load as load

PACKAGE = Path(__file__).resolve().parent
# train.py, conf/, data/ and models/ are beside the package in a clone, and inside it in a wheel.
HOME = PACKAGE if (PACKAGE / "train.py").exists() else PACKAGE.parent
if HOME != PACKAGE:
    __path__.append(str(HOME))  # Python then finds feedline.data and feedline.models there.


def __getattr__(name: str) -> Any:
    """These two are imported on first use, since PyTorch takes seconds to import."""
    if module := {"Loader": "feedline.data.loader", "load": "feedline.predictor"}.get(name):
        return getattr(import_module(module), name)
    raise AttributeError(f"module 'feedline' has no attribute {name!r}")
