"""Checkpoint files: tensors and plain values only, so that loading one never runs code."""

import io
from pathlib import Path
from typing import Any

import torch

from feedline.files import write_atomically

FORMAT = 3
KEYS = {"format", "model", "ema", "optimizer", "step", "config", "classes", "sample", "record"}
RESERVED = KEYS - {"model", "ema", "optimizer"}  # no entry of train.py's state may have these names
RESERVED |= {"param_groups", "train_size", "data", "on_gpu", "ranks", "stamp", "scheduler_class"}
Checkpoint = dict[str, Any]


def save(checkpoint: Checkpoint, *paths: Path) -> None:
    content = io.BytesIO()
    torch.save({"format": FORMAT, **checkpoint}, content)
    for path in paths:
        write_atomically(path, content.getvalue())


def stamp_of(path: Path) -> tuple[int, ...] | None:
    """It changes whenever the file is written anew."""
    status = path.stat() if path.exists() else None
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)
