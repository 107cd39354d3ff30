"""A torch.export program, which runs with PyTorch alone."""

import io
import json

import torch

from feedline.exports import Converted, Export


def convert(export: Export) -> Converted:
    """Return model.pt2, and the module that loading it gives."""
    extra = {"model.json": json.dumps(export.about, indent=2)}
    torch.export.save(export.traced(), file := io.BytesIO(), extra_files=extra)
    return {"model.pt2": file.getvalue()}, torch.export.load(io.BytesIO(file.getvalue())).module()
