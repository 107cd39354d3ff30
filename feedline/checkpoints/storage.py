"""Checkpoint files: tensors and plain values only, so that loading one never runs code."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from feedline.checkpoints.migrations import upgrade
from feedline.errors import UserError
from feedline.files import write_together, writing

FORMAT = 4
RESERVED = "format", "step", "on_gpu", "ranks", "kinds"  # no entry of the state has these names
Checkpoint = dict[str, Any]
NOT_OURS = "{} is not a Feedline checkpoint. Name a run's best.pt or last.pt."
FOLDER_FLAG = 0x10  # of a zip member


def save(checkpoint: Checkpoint, folder: Path, names: list[str]) -> None:
    """Write the checkpoint under each name. No file is replaced until all have been written."""
    content = io.BytesIO()
    torch.save({"format": FORMAT, **checkpoint}, content)
    content.seek(0)
    if unreadable := torch.serialization.get_unsafe_globals_in_checkpoint(content):
        raise UserError(f"The state holds a {unreadable[0]}, which no checkpoint could give back.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    write_together({folder / name: content.getvalue() for name in names})


def stamp_of(path: Path) -> tuple[int, ...] | None:
    """Return a value that changes whenever the file is written anew, or None if there is none."""
    status = path.stat() if path.exists() else None
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


def read(path: Path) -> Any:
    """Load what torch.save wrote there, if that is only tensors and plain values."""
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
    """Read a checkpoint of any format, check it, and return it in today's."""
    try:
        checkpoint = read(path)
        check_sums(path)
    except UserError as error:
        if path.name == "last.pt" and path.exists() and path.with_name("best.pt").exists():
            raise UserError(f"{error}\n{recovery_advice(path.parent)}") from error
        raise
    if not isinstance(checkpoint, dict) or not checkpoint.keys() >= {"format", "step"}:
        raise UserError(NOT_OURS.format(path))
    if checkpoint["format"] not in range(1, FORMAT + 1):
        raise UserError(
            f"{path} has format {checkpoint['format']}; this Feedline reads {FORMAT}. Update it."
        )
    if checkpoint["format"] == FORMAT:
        return checkpoint
    try:
        return upgrade(checkpoint)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged: a part of it is missing ({error}).") from error


def check_sums(path: Path) -> None:
    """Verify the checksums of the zip file that torch.save wrote, which torch.load skips."""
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
