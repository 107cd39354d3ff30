"""Decides whether a command may continue the run that a folder holds."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from feedline import checkpoint
from feedline.config.nodes import plain
from feedline.data.dataset import Dataset
from feedline.data.sources.layout import few
from feedline.errors import UserError
from feedline.logs import log

# With any of these changed, the saved step or weights would mean something else.
FIXED = (
    *("model", "task._target_", "seed", "batch_size", "image_size", "val_image_size"),
    *("augment", "data.max_side", "optim._target_", "decay_norms_and_biases", "freeze_backbone"),
)
# These may change, but the result is no longer that of an unbroken run.
NOTED = (
    *("epochs", "optim", "schedule", "label_smoothing", "clip_grad", "accumulate", "precision"),
    *("ema_decay", "sync_batchnorm"),
)


def find(folder: Path, cfg: DictConfig, dataset: Dataset) -> checkpoint.Checkpoint | None:
    """The checkpoint to continue from, if the folder has one."""
    if not (folder / "last.pt").exists():
        return None
    saved = checkpoint.load(folder / "last.pt")
    before, now = flatten(saved["config"]), flatten(plain(cfg))
    conflicts = changes(before, now, FIXED)
    if saved["classes"] != dataset.classes:
        odd = sorted(set(saved["classes"]) ^ set(dataset.classes))
        conflicts.append(f"the classes differ: {few(odd) or 'they are in another order'}")
    if saved["train_size"] != (size := len(dataset.sources["train"])):
        conflicts.append(f"there were {saved['train_size']} training samples, and now {size}")
    if conflicts:
        raise UserError(
            f"{folder} holds a different run:\n  " + "\n  ".join(conflicts[:6]) + "\n"
            "Repeat its settings (see its config.yaml), or choose another run_dir."
        )
    for change in changes(before, now, NOTED):
        log.info(f"Note: {change}.")
    return saved


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):  # the group itself too, which may be null in the other run
            flat |= {prefix + key: "set"} | flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def changes(before: dict[str, Any], now: dict[str, Any], under: tuple[str, ...]) -> list[str]:
    """Keys that only one side has are left out: a later release may have added them."""
    return [
        f"{key} was {before[key]}, and is now {now[key]}"
        for key in before
        if key in now and before[key] != now[key] and (key in under or key.split(".")[0] in under)
    ]
