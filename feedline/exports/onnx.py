"""An ONNX model, with the input `images` and the output `outputs`."""

import json
from typing import Any

import torch

from feedline.errors import UserError, message_of, needs
from feedline.exports import Converted, Export


def convert(export: Export) -> Converted:
    """Return model.onnx, and a function that runs it with ONNX Runtime."""
    with needs("onnx onnxruntime onnxscript", "Exporting to ONNX"):
        import onnxruntime
        import onnxscript  # noqa: F401 (torch.onnx needs it, and it imports onnx)

    program = export.traced()
    try:
        converted: Any = torch.onnx.export(
            program,
            input_names=["images"],
            output_names=["outputs"],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
        converted.model.metadata_props["model.json"] = json.dumps(export.about)
        content = converted.model_proto.SerializeToString()  # which fails above 2 GB
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # each of the three libraries has its own kinds
        raise UserError(f"This model has no ONNX form: {message_of(error):.400}") from error

    def run(images: torch.Tensor) -> torch.Tensor:
        return torch.tensor(session.run(None, {"images": images.numpy()})[0])

    return {"model.onnx": content}, run
