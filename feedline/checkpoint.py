"""Checkpoint files: tensors and plain values only, so that loading one never runs code."""

import io
import pickle
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from feedline import compat
from feedline.errors import UserError
from feedline.files import write_atomically

FORMAT = 2
KEYS = {"format", "model", "ema", "optimizer", "step", "config", "classes", "sample", "record"}
NOT_OURS = "{} is not a Feedline checkpoint. Name a run's best.pt or last.pt."
TENSORS = "model", "ema", "optimizer"
FOLDER_FLAG = 0x10  # of a zip member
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
    try:
        checkpoint = read(path)
        check_sums(path)
    except UserError as error:
        if path.name == "last.pt" and path.exists() and path.with_name("best.pt").exists():
            raise UserError(f"{error}\n{way_on(path.parent)}") from error
        raise
    if not isinstance(checkpoint, dict) or not checkpoint.keys() >= KEYS:
        raise UserError(NOT_OURS.format(path))
    if checkpoint["format"] not in range(1, FORMAT + 1):
        raise UserError(
            f"{path} has format {checkpoint['format']}; this Feedline reads {FORMAT}. Update it."
        )
    try:
        return compat.upgrade(checkpoint)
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


def way_on(folder: Path) -> str:
    return (
        f"To continue from best.pt, copy {folder / 'best.pt'} to {folder / 'last.pt'}. To start "
        "afresh, choose another run_dir."
    )


def describe(path: Path) -> Checkpoint:
    """All but the tensors, which is little to send to other ranks."""
    status = path.stat() if path.exists() else None
    return described(path, status and (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=2)
def described(path: Path, _version: object) -> Checkpoint:
    return {key: value for key, value in load(path).items() if key not in TENSORS}
