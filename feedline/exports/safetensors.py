"""The weights alone. A timm model also gets config.json, with which timm loads the folder."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from feedline.config.nodes import instantiate
from feedline.config.secrets import for_saving
from feedline.errors import UserError, message_of
from feedline.exports import Converted, Export
from feedline.logs import log

OUR_KEYS = {"_target_", "name", "static"}
PRETRAINING_KEYS = {"pretrained", "pretrained_cfg_overlay", "checkpoint_path"}
CROP_MODES = {"cover": "center", "squash": "squash", "pad": "border"}


def convert(export: Export) -> Converted:
    """Return model.safetensors with any file that timm needs, and the model loaded from them."""
    state = {key: value.contiguous().clone() for key, value in export.network.state_dict().items()}
    files = {"model.safetensors": safetensors.torch.save(state, {"format": "pt"})}
    if not hasattr(export.network, "pretrained_cfg") or export.about["fit"] not in CROP_MODES:
        network = copy.deepcopy(export.network)
        network.load_state_dict(safetensors.torch.load(files["model.safetensors"]))
        return files, network

    import timm

    config = timm_config(export)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        Path(folder, "model.safetensors").write_bytes(files["model.safetensors"])
        try:
            network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        except Exception as error:  # each architecture has its own checks
            raise UserError(
                f"timm cannot load this model back: {message_of(error):.400}\n"
                "Leave safetensors out of export.formats."
            ) from error
    if export.about["fit"] != "pad" or not any(export.about["mean"]):
        return files | {"config.json": json.dumps(config, indent=2).encode()}, network

    # No value in config.json gives a black border, so timm's users would get wrong inputs from it.
    log.info(
        "There is no config.json, since timm's transform would fill the border with the mean "
        "colour, and training had black. Use timm_args.json and preprocess.py: see docs/models.md."
    )
    arguments = {"model_name": config["architecture"], "num_classes": config["num_classes"]}
    content = json.dumps(arguments | config["model_args"], indent=2).encode()
    return files | {"timm_args.json": content}, network


def timm_config(export: Export) -> dict[str, Any]:
    """Return the config.json from which timm builds this model and its preprocessing."""
    network: Any = export.network
    about, original = export.about, network.pretrained_cfg
    left_out = OUR_KEYS | PRETRAINING_KEYS
    options = dict(getattr(network, "pretrained_model_args", {}))  # of a model from a hub
    options |= {k: v for k, v in for_saving(export.cfg)["model"].items() if k not in left_out}
    options |= {"in_chans": export.shape[0]}
    options.pop("num_classes", None)
    if fixed := original.get("fixed_input_size", False):  # its weights depend on the size
        options.setdefault("img_size", original["input_size"][1:])
    preprocessing = {
        "input_size": export.shape,
        "fixed_input_size": fixed and np.equal(options["img_size"], export.shape[1:]).all().item(),
        "crop_pct": getattr(instantiate(export.cfg.augment.val), "fraction", 1.0),
        "crop_mode": CROP_MODES[about["fit"]],
        **{key: about[key] for key in ("interpolation", "mean", "std")},
        "classifier": original["classifier"],
        "first_conv": None,  # or timm would adapt weights that already have the right channels
    }
    return {
        "architecture": original["architecture"],
        "num_classes": network.num_classes,
        "label_names": about["classes"],
        "model_args": options,
        "pretrained_cfg": preprocessing,
    }
