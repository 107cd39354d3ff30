"""Checkpoint files: tensors and plain values only, so that loading one never runs code."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn

from feedline import world
from feedline.errors import UserError
from feedline.notes import log
from feedline.runtime.folder import write_atomically

FORMAT = 1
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
    return checkpoint


def starting_point(cfg: DictConfig) -> Checkpoint | None:
    """The checkpoint that `weights` names. To score it, `cfg` takes on its model and crops."""
    if cfg.weights is None:
        if cfg.mode == "eval" and not cfg.model.get("pretrained"):
            raise UserError("mode=eval needs weights=RUN/best.pt, or model.pretrained=true.")
        return None
    saved = world.from_rank_zero(lambda: load(Path(cfg.weights)))
    if cfg.mode == "eval":
        for key in "model", "image_size", "augment":
            cfg[key] = saved["config"][key]
        if cfg.model.get("pretrained"):
            cfg.model.pretrained = False  # the download would only be overwritten
        log.info(f"Using the model, classes and preprocessing that {cfg.weights} records.")
    return saved


def load_weights(module: nn.Module, saved: Checkpoint, path: str) -> None:
    try:
        module.load_state_dict(saved["model"])
    except RuntimeError as error:
        model = saved["config"]["model"]
        raise UserError(
            f"The weights in {path} do not fit this model. They are of "
            f"{model.get('name', model['_target_'])}, with {len(saved['classes'])} classes."
        ) from error
