"""The weights alone. A timm model also gets config.json, with which timm loads the folder."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch

from feedline.config.nodes import plain
from feedline.exports import Converted, Export

OUR_KEYS = {"_target_", "name", "static"}
ABOUT_THE_FIRST_WEIGHTS = {"pretrained", "pretrained_cfg_overlay", "checkpoint_path"}
CROP_MODES = {"cover": "center", "squash": "squash", "pad": "border"}


def convert(export: Export) -> Converted:
    state = {key: value.contiguous().clone() for key, value in export.network.state_dict().items()}
    files = {"model.safetensors": safetensors.torch.save(state, {"format": "pt"})}
    if not hasattr(export.network, "pretrained_cfg"):
        network = copy.deepcopy(export.network)
        network.load_state_dict(safetensors.torch.load(files["model.safetensors"]))
        return files, network

    import timm

    files["config.json"] = json.dumps(timm_config(export), indent=2).encode()
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        return files, timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def timm_config(export: Export) -> dict[str, Any]:
    network: Any = export.network
    about, original = export.about, network.pretrained_cfg
    left_out = OUR_KEYS | ABOUT_THE_FIRST_WEIGHTS
    options = {k: v for k, v in plain(export.cfg.model).items() if k not in left_out}
    preprocessing = {
        "input_size": export.shape,
        "crop_pct": export.cfg.augment.val.get("fraction", 1.0),
        "crop_mode": CROP_MODES[about["fit"]],
        **{key: about[key] for key in ("interpolation", "mean", "std")},
        "classifier": original["classifier"],
        "first_conv": None,  # or timm would adapt weights that already have the right channels
    }
    return {
        "architecture": original["architecture"],
        "num_classes": network.num_classes,
        "label_names": about["classes"],
        "model_args": options | {"in_chans": export.shape[0]},
        "pretrained_cfg": preprocessing,
    }
