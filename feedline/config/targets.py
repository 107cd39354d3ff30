"""data.targets=auto, for the sources whose targets can be read in more than one way."""

from typing import Any

from omegaconf import DictConfig

from feedline.config.origin import Origin


def kind_of_targets(cfg: DictConfig, origin: Origin) -> dict[str, Any]:
    """Targets are read as the task needs them, or as the checkpoint had them."""
    kind = cfg.task._target_.rpartition(".")[2]
    if origin.trained:
        kind = "classification"
        if origin.float_targets:
            kind = "multilabel" if origin.classes else "regression"
    kinds = {"classification": "classes", "multilabel": "multilabel", "regression": "regression"}
    return {"data.targets": kinds.get(kind.lower(), "auto")}
