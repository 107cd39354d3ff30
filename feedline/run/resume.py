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
from feedline.run.folder import check_unused

# With any of these changed, the saved step or weights would mean something else.
FIXED = (
    *("model", "task._target_", "seed", "batch_size", "image_size", "val_image_size"),
    *("augment", "data.max_side", "data.background", "data.max_value", "balance", "monitor"),
    *("optim._target_", "decay_norms_and_biases"),
    *("freeze_backbone", "head_lr_scale", "layer_decay"),
)
# These may change, but the result is no longer that of an unbroken run.
NOTED = (
    *("epochs", "optim", "schedule", "label_smoothing", "clip_grad", "accumulate", "precision"),
    *("ema_decay", "sync_batchnorm"),
)


def find(cfg: DictConfig, dataset: Dataset, data: dict[str, Any]) -> checkpoint.Checkpoint | None:
    """The checkpoint to continue from, if there is one. `data` is from `describe_data`."""
    if not ((folder := Path(cfg.run_dir)) / "last.pt").exists():
        check_unused(folder)
        return None
    saved = checkpoint.load(folder / "last.pt")
    before, now = flatten(saved["config"]), flatten(plain(cfg))
    conflicts = changes(before, now, FIXED)
    if saved["classes"] != dataset.classes:
        odd = sorted(set(saved["classes"]) ^ set(dataset.classes))
        conflicts.append(f"the classes differ: {few(odd) or 'they are in another order'}")
    if saved["train_size"] != (size := len(dataset.sources["train"])):
        conflicts.append(f"there were {saved['train_size']} training samples, and now {size}")
    elif saved["data"]:
        same_kind = before["data._target_"] == now["data._target_"]  # shards have other names
        for split in "train", "val":
            conflicts += data_changes(split, saved["data"][split], data[split], same_kind)
    elif not saved["record"]["skipped"]:  # format 1 has only the count
        count, size = saved["record"]["val"].get("count"), len(dataset.sources["val"])
        if count not in (None, size):
            conflicts.append(f"there were {count} val samples, and now {size}")
    if conflicts:
        raise UserError(
            f"{folder} holds a different run:\n  " + "\n  ".join(conflicts[:6]) + "\n"
            "Repeat its settings (see its config.yaml) and its data, or choose another run_dir.\n"
            f"To start a new run from its weights, add weights={folder / 'last.pt'}"
        )
    for change in changes(before, now, NOTED):
        log.info(f"Note: {change}.")
    return saved


def data_changes(
    split: str, before: dict[str, Any], now: dict[str, Any], same_kind: bool
) -> list[str]:
    """From two fingerprints. A few files may have been mended."""
    if before["size"] != now["size"]:
        return [f"there were {before['size']} {split} samples, and now {now['size']}"]
    if same_kind and before["names"] != now["names"]:
        return [f"the {split} samples are as many as before, but have other names or labels"]
    pairs = list(zip(before["probes"], now["probes"]))
    changed = [name for (_, old), (name, new) in pairs if old is not None and old != new]
    if len(changed) > max(1, len(pairs) // 10):
        return [f"{len(changed)} of {len(pairs)} {split} files tried have changed: {few(changed)}"]
    if changed:
        log.info(f"Note: these files have changed since the run began: {few(changed)}.")
    return []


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
