"""What a checkpoint says about its run, beside the weights. docs/scale.md has the format."""

from typing import Any

from omegaconf import DictConfig
from torch import Tensor

from feedline.config.nodes import plain
from feedline.data.dataset import Dataset
from feedline.data.fingerprint import fingerprint, relative_name


def describe_run(cfg: DictConfig, dataset: Dataset, data: dict[str, Any]) -> dict[str, Any]:
    target = dataset.example_target
    return {
        "config": plain(cfg),
        "classes": dataset.classes,
        "train_size": len(dataset.sources["train"]),
        "data": data,
        "sample": {  # so that the model can be built again without the data
            "shape": dataset.shapes["val"],
            "dtype": str(dataset.dtype).removeprefix("torch."),
            "float_targets": len(target) if isinstance(target, Tensor) else 0,
            "target_scale": dataset.target_scale,
        },
    }


def describe_data(dataset: Dataset, root: str) -> dict[str, Any]:
    """A fingerprint of each split; and the held-out files' names, if the data had no split."""
    val, held_out = dataset.sources["val"], None
    if getattr(val, "folder", None) == root:
        held_out = "\0".join(relative_name(val, index, root) for index in range(len(val)))
    splits = {split: fingerprint(source, root) for split, source in dataset.sources.items()}
    return splits | {"held_out": held_out}
