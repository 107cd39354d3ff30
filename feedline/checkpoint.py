"""Checkpoint files: tensors and plain values only, so that loading one never runs code."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

from feedline import compat
from feedline.errors import UserError
from feedline.files import write_atomically

FORMAT = 1
TENSORS = "model", "ema", "optimizer"
Checkpoint = dict[str, Any]


def save(checkpoint: Checkpoint, *paths: Path) -> None:
    content = io.BytesIO()
    torch.save({"format": FORMAT, **checkpoint}, content)
    for path in paths:
        write_atomically(path, content.getvalue())


def read(path: Path) -> Any:
    """Whatever torch.save wrote there, if it is only tensors and plain values."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Name saved weights, such as RUN/best.pt.")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged, or holds objects other than tensors and plain values. "
            "Loading those could run code, so it is refused."
        ) from error
    except Exception as error:  # torch.load raises many kinds for a damaged file
        raise UserError(f"{path} is damaged, or is not a checkpoint: {error}") from error


def load(path: Path) -> Checkpoint:
    checkpoint = read(path)
    if not isinstance(checkpoint, dict) or not {"format", "model", "config"} <= checkpoint.keys():
        raise UserError(f"{path} is not a Feedline checkpoint. Name a run's best.pt or last.pt.")
    if checkpoint["format"] != FORMAT:
        raise UserError(
            f"{path} has format {checkpoint['format']}; this Feedline reads {FORMAT}. Update it."
        )
    return compat.upgrade(checkpoint)


def describe(path: Path) -> Checkpoint:
    """All but the tensors, which is little to send to other ranks."""
    return {key: value for key, value in load(path).items() if key not in TENSORS}
