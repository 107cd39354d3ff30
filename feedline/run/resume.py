"""Decides whether a command may continue the run that a folder holds."""

from os.path import relpath
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from feedline.checkpoints.storage import Checkpoint
from feedline.config.nodes import flatten, is_under
from feedline.config.secrets import for_saving
from feedline.data.dataset import Dataset
from feedline.data.sources.index import few
from feedline.errors import UserError
from feedline.files import write_atomically
from feedline.logs import log

# With any of these changed, the saved step or weights would mean something else.
FIXED = (
    *("model", "task._target_", "task.teacher", "seed", "batch_size", "image_size"),
    *("val_image_size", "image_size_schedule", "task.teacher_size"),
    *("augment", "data.max_side", "data.background", "data.max_value", "balance", "monitor"),
    *("monitor_mode", "sampler", "optim._target_", "scheduler", "decay_norms_and_biases"),
    *("freeze_backbone", "head_lr_scale", "layer_decay"),
)
# Any other change is noted, but for these, which leave the training as it is.
HARMLESS = (
    *("run_dir", "max_steps", "loader", "nproc", "data.root", "model.static", "conf_dirs"),
    *("log_every", "checkpoint_every", "report", "profile", "stall_timeout", "start_method"),
    *("choices", "weights", "accept_changed_data"),
)
MENDED = 1  # images that may have changed, beside skipped ones: the bad file that stopped the run


def check(cfg: DictConfig, dataset: Dataset, data: dict[str, Any], saved: Checkpoint) -> None:
    """Refuse a change that the run cannot take, and note any other. `data` is `describe_data`'s."""
    folder = Path(cfg.run_dir)
    earlier = for_saving(cfg, saved["config"])
    before, now = flatten(earlier), flatten(for_saving(cfg))
    fixed: tuple[str, ...] = FIXED
    if cfg.scheduler:  # its saved state has the first rate and, for OneCycleLR, the run's length
        fixed += ("optim.lr", *["epochs"] * cfg.scheduler._target_.endswith("OneCycleLR"))
    changed = changes(before, now)
    # A key that only one side has is no conflict unless it was typed, since a later release may
    # have added it. Nor is the path of a dependency, which has been compared by its content.
    compared = now.keys() & {*before, *cfg.given.typed}
    compared -= set(saved["data"]["dependencies"] if saved["data"] else ())
    conflicts = [note for key, note in changed.items() if key in compared and is_under(key, fixed)]
    if saved["classes"] != dataset.classes:
        odd = sorted(set(saved["classes"]) ^ set(dataset.classes))
        conflicts.append(f"the classes differ: {few(odd) or 'they are in another order'}")
    if not same_weights(before, now):
        conflicts.append(f"it began with weights={before['weights']}, not {now['weights']}")
    if conflicts:
        raise UserError(
            f"{folder} holds a different run:\n  " + "\n  ".join(conflicts[:6]) + "\n"
            "Leave those keys out, or choose another run_dir.\n"
            "To start a new run from its weights, give another run_dir, and add "
            f"weights={folder / 'last.pt'}"
        )
    if other_data := data_conflicts(dataset, data, saved, same_kind="data._target_" not in changed):
        if not cfg.accept_changed_data:
            raise UserError(
                f"{folder} holds a run on other data:\n  " + "\n  ".join(other_data) + "\n"
                "If you have changed the files on purpose, add accept_changed_data=true. The run "
                "then goes on from its step. Otherwise choose another run_dir."
            )
        changed |= dict(zip(other_data, other_data))
    for note in changed.values():
        log.info(f"Note: {note}.")
    if changed:  # config.yaml is about to be replaced
        name = f"config.until_step_{saved['step']}.yaml"
        write_atomically(folder / name, OmegaConf.to_yaml(earlier).encode())


def same_weights(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Return whether both began with the same weights file, which may have moved with the run."""
    if not before["weights"] or not now["weights"] or before["weights"] == now["weights"]:
        return before["weights"] == now["weights"]
    return relpath(before["weights"], before["run_dir"]) == relpath(now["weights"], now["run_dir"])


def data_conflicts(
    dataset: Dataset, data: dict[str, Any], saved: Checkpoint, same_kind: bool
) -> list[str]:
    """Describe how the data differs from the run's. Other kinds of source have other names."""
    conflicts = []
    if saved["train_size"] != (size := len(dataset.sources["train"])):
        conflicts.append(f"there were {saved['train_size']} training samples, and now {size}")
    elif saved["data"]:
        skipped = saved["record"]["skipped"] if saved["record"] else []  # a fork may rename it
        for split in "train", "val":
            fingerprints = saved["data"][split], data[split]
            conflicts += data_changes(split, *fingerprints, same_kind, skipped)
    elif saved["val_size"] not in (None, size := len(dataset.sources["val"])):
        conflicts.append(f"there were {saved['val_size']} val samples, and now {size}")
    return conflicts


def data_changes(
    split: str, before: dict[str, Any], now: dict[str, Any], same_kind: bool, skipped: list[str]
) -> list[str]:
    """Describe how a split's two fingerprints differ. The bad files may have been mended."""
    if before["size"] != now["size"]:
        return [f"there were {before['size']} {split} samples, and now {now['size']}"]
    if same_kind and before["names"] != now["names"]:
        return [f"the {split} samples are as many as before, but have other names or labels"]
    pairs = list(zip(before["probes"], now["probes"]))
    changed, fields, allowed = [], set[str](), MENDED
    if before.get("lenient"):  # formats 2 and 3
        skipped, allowed = [], max(1, len(pairs) // 10)
    for (_, old), (name, new) in pairs:
        differing = {field for field in old if old[field] != new.get(field)}
        if differing and not any(f"/{bad}".endswith(f"/{name}") for bad in skipped):
            changed.append(name)
            fields |= differing
    if len(changed) > allowed or fields - {"image"}:
        return [
            f"{len(changed)} of {len(pairs)} {split} files tried have changed, in their "
            f"{' and '.join(sorted(fields))}: {few(changed)}"
        ]
    if changed:
        log.info(f"Note: these files have changed since the run began: {few(changed)}.")
    return []


def changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Return a sentence for each key that differs."""
    return {
        key: f"{key} was {before.get(key, 'not set')}, and is now {now.get(key, 'not set')}"
        for key in before | now
        if before.get(key) != now.get(key) and not is_under(key, HARMLESS)
    }
