"""An ONNX model, with the input `images` and the output `outputs`."""

import json
from importlib.util import find_spec
from typing import Any

import torch

from feedline.errors import UserError, message_of
from feedline.exports import Converted, Export

LIBRARIES = "onnx", "onnxruntime", "onnxscript"


def convert(export: Export) -> Converted:
    if not all(map(find_spec, LIBRARIES)):
        raise UserError(f"ONNX needs more libraries. Run: pip install {' '.join(LIBRARIES)}")
    import onnxruntime

    program = export.traced()
    try:
        names: Any = {"input_names": ["images"], "output_names": ["outputs"]}
        converted: Any = torch.onnx.export(
            program, dynamic_shapes=({0: "batch"},), verbose=False, **names
        )
        converted.model.metadata_props["model.json"] = json.dumps(export.about)
        content = converted.model_proto.SerializeToString()  # which fails above 2 GB
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # each of the three libraries has its own kinds
        raise UserError(f"This model has no ONNX form: {message_of(error):.400}") from error
    return {"model.onnx": content}, lambda x: torch.tensor(
        session.run(None, {"images": x.numpy()})[0]
    )
