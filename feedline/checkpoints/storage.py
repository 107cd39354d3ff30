"""Checkpoint files: tensors and plain values only, so that loading one never runs code."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from feedline.errors import UserError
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


NOT_OURS = "{} is not a Feedline checkpoint. Name a run's best.pt or last.pt."
FOLDER_FLAG = 0x10  # of a zip member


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
    stamp = stamp_of(path)
    try:
        checkpoint = read(path)
        check_sums(path)
    except UserError as error:
        if path.name == "last.pt" and path.exists() and path.with_name("best.pt").exists():
            raise UserError(f"{error}\n{recovery_advice(path.parent)}") from error
        raise
    if not isinstance(checkpoint, dict) or not checkpoint.keys() >= KEYS:
        raise UserError(NOT_OURS.format(path))
    if checkpoint["format"] not in range(1, FORMAT + 1):
        raise UserError(
            f"{path} has format {checkpoint['format']}; this Feedline reads {FORMAT}. Update it."
        )
    checkpoint["stamp"] = stamp
    if checkpoint["format"] == FORMAT:
        return checkpoint
    from feedline.checkpoints.migrations import upgrade

    try:
        return upgrade(checkpoint)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged: a part of it is missing ({error}).") from error


def check_sums(path: Path) -> None:
    """torch.save writes a zip file, which has a checksum for each member. torch.load skips them."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":  # torch.load also reads safetensors, and its own older format
            raise UserError(NOT_OURS.format(path))
    try:
        with zipfile.ZipFile(path) as archive:
            unread = (m.filename for m in archive.infolist() if m.external_attr & FOLDER_FLAG)
            fault = next(unread, None) or archive.testzip()
    except Exception as error:  # zipfile too raises many kinds
        fault = str(error)
    if fault:
        raise UserError(f"{path} is damaged: it fails its checksums ({fault}). Copy it again.")


def recovery_advice(folder: Path) -> str:
    return (
        f"To continue from best.pt, copy {folder / 'best.pt'} to {folder / 'last.pt'}. To start "
        "afresh, choose another run_dir."
    )
