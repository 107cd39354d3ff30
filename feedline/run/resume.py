"""Decides whether a command may continue the run that a folder holds, and puts its state back."""

from collections.abc import Callable
from itertools import chain, repeat
from os.path import relpath
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor
from torch.optim import Optimizer

from feedline.checkpoints.state import SHARED, put_back, saved_entry
from feedline.checkpoints.storage import Checkpoint
from feedline.config.nodes import flatten
from feedline.config.secrets import for_saving
from feedline.data.dataset import Dataset
from feedline.data.sources.index import few
from feedline.errors import UserError
from feedline.files import write_atomically
from feedline.logs import log
from feedline.training.optim import Settings, weights_of

# With any of these changed, the saved step or weights would mean something else.
FIXED = (
    *("model", "task._target_", "seed", "batch_size", "image_size", "val_image_size"),
    *("augment", "data.max_side", "data.background", "data.max_value", "balance", "monitor"),
    *("optim._target_", "scheduler", "decay_norms_and_biases"),
    *("freeze_backbone", "head_lr_scale", "layer_decay"),
)
# Any other change is noted, but for these, which leave the training as it is.
HARMLESS = (
    *("run_dir", "max_steps", "loader", "nproc", "data.root", "model.static", "conf_dirs"),
    *("log_every", "checkpoint_every", "report", "profile", "stall_timeout", "start_method"),
    *("choices", "weights", "accept_changed_data"),
)


def check(cfg: DictConfig, dataset: Dataset, data: dict[str, Any], saved: Checkpoint) -> None:
    """`data` is from `describe_data`."""
    folder = Path(cfg.run_dir)
    earlier = for_saving(cfg, saved["config"])
    before, now = flatten(earlier), flatten(for_saving(cfg))
    fixed: tuple[str, ...] = FIXED
    if cfg.scheduler:  # its saved state has the first rate and, for OneCycleLR, the run's length
        fixed += ("optim.lr", *["epochs"] * cfg.scheduler._target_.endswith("OneCycleLR"))
    changed = changes(before, now)
    # A key that only one side has is no conflict, since a later release may have added it.
    both = before.keys() & now.keys()
    conflicts = [note for key, note in changed.items() if key in both and is_under(key, fixed)]
    if saved["classes"] != dataset.classes:
        odd = sorted(set(saved["classes"]) ^ set(dataset.classes))
        conflicts.append(f"the classes differ: {few(odd) or 'they are in another order'}")
    if not same_weights(before, now):
        conflicts.append(f"it began with weights={before['weights']}, not {now['weights']}")
    if conflicts:
        raise UserError(
            f"{folder} holds a different run:\n  " + "\n  ".join(conflicts[:6]) + "\n"
            "Leave those keys out, or choose another run_dir.\n"
            f"To start a new run from its weights, add weights={folder / 'last.pt'}"
        )
    if other_data := data_conflicts(dataset, data, saved, same_kind="data._target_" not in changed):
        if not cfg.accept_changed_data:
            raise UserError(
                f"{folder} holds a run on other data:\n  " + "\n  ".join(other_data) + "\n"
                "If you have added or removed files on purpose, add accept_changed_data=true. The "
                "run then goes on from its step, in a new order. Otherwise choose another run_dir."
            )
        changed |= dict(zip(other_data, other_data))
    for note in changed.values():
        log.info(f"Note: {note}.")
    if changed:  # config.yaml is about to be replaced
        name = f"config.until_step_{saved['step']}.yaml"
        write_atomically(folder / name, OmegaConf.to_yaml(earlier).encode())


def same_weights(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """They may have moved together with the run's folder."""
    if not before["weights"] or not now["weights"] or before["weights"] == now["weights"]:
        return before["weights"] == now["weights"]
    return relpath(before["weights"], before["run_dir"]) == relpath(now["weights"], now["run_dir"])


def data_conflicts(
    dataset: Dataset, data: dict[str, Any], saved: Checkpoint, same_kind: bool
) -> list[str]:
    """Names are compared only for the same kind of source, since shards have other names."""
    conflicts = []
    if saved["train_size"] != (size := len(dataset.sources["train"])):
        conflicts.append(f"there were {saved['train_size']} training samples, and now {size}")
    elif saved["data"]:
        for split in "train", "val":
            conflicts += data_changes(split, saved["data"][split], data[split], same_kind)
    elif not saved["record"]["skipped"]:  # format 1 has only the count
        count, size = saved["record"]["val"].get("count"), len(dataset.sources["val"])
        if count not in (None, size):
            conflicts.append(f"there were {count} val samples, and now {size}")
    return conflicts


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


def changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """A sentence for each key that differs."""
    return {
        key: f"{key} was {before.get(key, 'not set')}, and is now {now.get(key, 'not set')}"
        for key in before | now
        if before.get(key) != now.get(key) and not is_under(key, HARMLESS)
    }


def is_under(key: str, sections: tuple[str, ...]) -> bool:
    return key in sections or key.split(".")[0] in sections


def restore(state: dict[str, Any], entry_of: Callable[[str], Any], saved: Checkpoint) -> None:
    """The large parts are taken out of `saved`, which frees their memory."""
    before, now = saved.get("scheduler_class", "WarmupThenDecay"), type(state.get("scheduler"))
    if before != now.__name__:  # PyTorch's schedulers take each other's state without a word
        raise UserError(
            f"The run's scheduler was {before}, and is now {now.__name__}. Choose another run_dir."
        )
    state["model"].load_state_dict(saved.pop("model"))
    put_back(state.get("ema"), saved.pop("ema"))
    restore_optimizer(state["optimizer"], saved.pop("optimizer"), saved["param_groups"])
    device = next(state["model"].parameters()).device
    for name in [name for name in state if name not in SHARED]:
        entry = entry_of(name)
        if name not in saved:
            log.info(f'Note: the checkpoint has no state["{name}"], so that starts afresh.')
        elif (found := put_back(entry, saved_entry(saved, name, device))) is not entry:
            state[name] = found


def restore_optimizer(optimizer: Optimizer, state: dict[int, Any], changed: Settings) -> None:
    """The other settings stay as they are configured now."""
    present, weights = optimizer.state_dict(), weights_of(optimizer)
    if max(state, default=0) >= len(weights) or len(changed) > len(optimizer.param_groups):
        raise UserError("The checkpoint's optimiser had other weights. Choose another run_dir.")
    for number, values in state.items():
        for name, value in values.items():  # a fused kernel needs them laid out as the weight is
            if (
                isinstance(value, Tensor)
                and value.ndim > 1
                and value.shape == weights[number].shape
            ):
                values[name] = torch.empty_like(weights[number], device="cpu").copy_(value)
    groups = [now | old for now, old in zip(present["param_groups"], chain(changed, repeat({})))]
    optimizer.load_state_dict({"state": present["state"] | state, "param_groups": groups})
