"""Brings checkpoints of earlier formats up to date, so that no other code needs to know them."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from feedline.data.sources import folder
from feedline.data.sources.index import Files
from feedline.data.sources.parts import in_file_names
from feedline.data.sources.splits import EVERY, NO_KEYS, USUAL, WHOLE
from feedline.errors import UserError
from feedline.logs import log, silenced

Checkpoint = dict[str, Any]
MOVED_AFTER_FORMAT_1 = {
    "feedline.data.crops.": "feedline.data.images.crops.",
    "feedline.runtime.task.": "feedline.training.tasks.",
}


def upgrade(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint as this release would have written it, but for its `format`."""
    if checkpoint["format"] == 1:
        checkpoint = from_format_1(checkpoint)
    if checkpoint["format"] <= 2:
        checkpoint = from_format_2(checkpoint)
    return from_format_3(with_choices(checkpoint))


def from_format_1(checkpoint: Checkpoint) -> Checkpoint:
    """Add what format 2 has, with values that give the files and the pixels that the run had."""
    config = checkpoint["config"]
    for section in config["augment"]["train"], config["augment"]["val"], config["task"]:
        for before, now in MOVED_AFTER_FORMAT_1.items():
            section["_target_"] = section["_target_"].replace(before, now)
    old = {"max_side": None, "background": None, "max_value": None, "max_skipped": 1.0}
    config["data"] = old | config["data"]
    if config["data"]["_target_"] == "feedline.data.sources.folder.splits":
        config["data"]["listing"] = 1
    config |= {"balance": None, "monitor": None, "head_lr_scale": 1.0, "layer_decay": 1.0}
    off = {"jitter": 0.0, "gray": 0.0, "rotate": 0.0, "vflip": 0.0, "blur": 0.0}
    config["augment"] |= off | {"quarter_turns": False, "transform": None}
    config["augment"]["min_area"] = config["augment"]["train"].get("scale", [0.08])[0]
    record = checkpoint["record"]  # it has no fingerprint, so only the sizes can be compared
    val_size = None if record["skipped"] else record["val"].get("count")
    return checkpoint | {"config": config, "data": None, "val_size": val_size, "param_groups": []}


def from_format_2(checkpoint: Checkpoint) -> Checkpoint:
    """Add what format 3 has. Such a run had the built-in schedule, and a task with no state."""
    config = checkpoint["config"] | {"scheduler": None, "validate_every": None}
    if config["loader"].pop("max_side", None):
        log.info("This run had loader.max_side, which is gone. data.max_side serves every loader.")
    config["data"] = config["data"] | split_keys(config["data"], checkpoint["data"])
    if was_windows_text(config["data"]):
        config["data"]["encoding"] = "cp1252"
    if config["data"]["_target_"].endswith(".table.splits") and config["data"]["targets"] == "auto":
        config["data"]["targets"] = "classes" if checkpoint["classes"] else "regression"
    if config["data"]["_target_"].endswith((".tensors.splits", ".from_torch.splits")):
        config["data"]["fields"] = []
    if config["data"]["_target_"].endswith(".tensors.splits"):
        has_list = bool(config["data"].get("classes"))
        config["data"]["class_numbers"] = "places" if has_list else None
    state = {"scheduler": {"last_epoch": checkpoint["step"]}, "task": {}, "on_gpu": {}, "ranks": []}
    sample = checkpoint["sample"] | {"any_range": True}  # it took dark 16-bit files as they are
    return checkpoint | state | {"config": config, "sample": sample}


def from_format_3(checkpoint: Checkpoint) -> Checkpoint:
    """Add what format 4 has, and make plain entries of the optimiser's settings and the timings."""
    if (task := checkpoint["config"]["task"])["_target_"] == "feedline.tasks.distill.Distill":
        size = checkpoint["config"]["image_size"] or list(checkpoint["sample"]["shape"][1:])
        task |= {"trust": [], "teacher_size": size}  # the teacher got the student's images
    if task["_target_"] == "feedline.tasks.segmentation.Segmentation":
        task["dice"] = 0.0
    if (keys := checkpoint["config"]["data"]).get("group_column", False) is None:
        keys["group_column"] = False  # its holdout may divide a patient's rows
    if keys["_target_"].endswith(".with_masks.splits"):  # it read each mask as it was stored
        keys |= {"upright": False, "alpha": False, "palette": keys.get("palette") or False}
    config = checkpoint["config"]
    direction = "min" if config["monitor"] in ("loss", "mae", "mse") else "max"
    config |= {"monitor_mode": config["monitor"] and direction}
    config |= {"sampler": None, "image_size_schedule": None}
    config["optimise_frozen"] = False  # its optimiser's state is numbered without frozen weights
    checkpoint["modes"] = {}
    if data := checkpoint["data"]:
        data |= {split: with_fields(data[split]) for split in ("train", "val")}
        data["dependencies"] = {}
    record = dict(checkpoint["record"])
    timing = {name: record.pop(name, 0) for name in ("images", "seconds", "waited")}
    checkpoint.setdefault("timing", timing | {"spent": record.pop("spent", {})})
    record["test"] = record.get("test", {}) if record.pop("test_due", None) is None else None
    optimizer = {"state": checkpoint["optimizer"], "param_groups": checkpoint.pop("param_groups")}
    schedulers = {"scheduler": checkpoint.pop("scheduler_class", "WarmupThenDecay")}
    if isinstance(checkpoint.get("scheduler"), dict):
        checkpoint["scheduler"] |= {"lr_scales": []}  # its own state has the layers' scales in it
        add_cycle_rates(optimizer["param_groups"], config["scheduler"], checkpoint["scheduler"])
    checkpoint["on_gpu"] |= {"model": [], "optimizer": []}
    return checkpoint | {"record": record, "optimizer": optimizer, "kinds": schedulers}


def add_cycle_rates(groups: list[dict[str, Any]], keys: Any, state: dict[str, Any]) -> None:
    """Save the scaled rates that a OneCycleLR, which may be nested, put in the optimiser."""
    if keys and keys["_target_"].endswith("OneCycleLR"):
        for group, first in zip(groups, state["base_lrs"]):
            group |= {"initial_lr": first, "max_lr": first * keys.get("div_factor", 25)}
            group["min_lr"] = first / keys.get("final_div_factor", 1e4)
    for inner in zip((keys or {}).get("schedulers", ()), state.get("_schedulers", ())):
        add_cycle_rates(groups, *inner)


def with_fields(fingerprint: dict[str, Any]) -> dict[str, Any]:
    """Make each probe's one checksum its image's. `lenient` lets any tenth of those change."""
    probes = [(name, {} if crc is None else {"image": crc}) for name, crc in fingerprint["probes"]]
    return fingerprint | {"probes": probes, "is_random": not probes, "lenient": True}


def with_choices(checkpoint: Checkpoint) -> Checkpoint:
    """Add the option of each group, such as optim=sgd, where the run did not record it.

    Formats 1 and 2 recorded none, and format 3 none for a group that came from `weights`. If a
    guess is wrong, a command that repeats the true option gets that option's keys from conf/.
    """
    config = checkpoint["config"]
    source = module_name(config["data"])
    task = config["task"]["_target_"].rpartition(".")[2].lower()
    optim = config["optim"]["_target_"].rpartition(".")[2].lower()
    guesses = {
        "augment": augment_option(config["augment"]),
        "data": "torch" if source == "from_torch" else source,
        "loader": config["loader"]["name"],
        "model": model_option(config["model"]),
        "optim": "nesterov" if config["optim"].get("nesterov") else optim,
        "task": "auto" if task == "from_targets" else task,
        "experiment": experiment_option(config),
    }
    return checkpoint | {"config": config | {"choices": guesses | config.get("choices", {})}}


def module_name(section: dict[str, Any]) -> str:
    """Return the name of the file that holds a section's `_target_`."""
    return section["_target_"].rpartition(".")[0].rpartition(".")[2]


def augment_option(augment: dict[str, Any]) -> str:
    crop = augment["train"]["_target_"].rpartition(".")[2]
    if crop == "CentreCrop":
        return "flip" if augment["train"].get("flip") else "none"
    if crop == "Fit":
        return "fit"
    return "model" if augment["model"] else "crop"


def model_option(model: dict[str, Any]) -> str:
    if (module := module_name(model)) != "from_timm":
        return module
    return model["name"] if model["name"] in ("resnet18", "resnet50") else "timm"


def experiment_option(config: dict[str, Any]) -> str | None:
    """Tell the four recipes of formats 1 and 2 apart, by keys that each of them set."""
    if config["decay_norms_and_biases"]:
        return "imagenet_v1" if config["schedule"]["decay"] == "step" else None
    if config["optim"].get("nesterov"):
        return "cifar10"
    return "imagenet_v2" if config["ema_decay"] == 0.999966 else "finetune"


def was_windows_text(keys: dict[str, Any]) -> bool:
    """Return whether a text file of the run is not Unicode. It was then read as Windows-1252."""
    paths = [Path(keys[key]) for key in ("table", "val_labels", "classes") if keys.get(key)]
    if keys.get("table", "") is None:
        paths += Path(keys["root"]).glob("*.[cCtT][sS][vV]")
    for content in (path.read_bytes() for path in paths if path.is_file()):
        try:
            content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
        except UnicodeDecodeError:
            return True
    return False


def split_keys(keys: dict[str, Any], data: dict[str, Any] | None) -> dict[str, Any]:
    """Return the keys that give the run's splits. It may have validated on test/, or pooled parts.

    `data` names samples from all over each split, and their paths show the parts that it took.
    """
    kind = keys["_target_"].removeprefix("feedline.data.sources.").removesuffix(".splits")
    if kind not in ("folder", "demo", "tensors", "shards", "parquet", "table", "from_torch"):
        return {}
    found: dict[str, Any] = dict.fromkeys(["train_split", "val_split", "test_split"])
    if kind == "table":  # True follows only a column of train, val and test, and never the paths
        column = True if keys.get("split_column") is None else keys["split_column"]
        return found | {"split_column": column, "train_split": EVERY, "val_split": EVERY}
    if kind in ("parquet", "from_torch"):
        found["split_column"] = False
    if kind == "from_torch" or not data:  # format 1 took only train/ and val/
        return found
    if kind not in ("parquet", "shards") and data["held_out"] is not None:
        return found | {"train_split": WHOLE}

    train, val = ([name for name, _ in data[split]["probes"]] for split in ("train", "val"))
    val = data["held_out"].split("\0") if data["held_out"] else val
    if kind in ("parquet", "shards"):  # FILE:ROW or FILE:KEY
        files = [re.sub(r"(?is)(\.parquet|\.tar):.*", r"\1", name) for name in train + val]
        parts = in_file_names(files, NO_KEYS)
    else:
        parts = [name.partition("/")[0] for name in train + val]
    taken = {"train": set(parts[: len(train)]), "val": set(parts[len(train) :])}
    if taken["train"] & taken["val"]:  # a holdout
        taken, found["val_split"] = {"train": set(parts)}, False
    if parts and kind == "parquet":  # a small part, such as mini_train, may have had no probe
        taken["train"].add("*_train")
    for role, names in taken.items():
        if len(names) > 1 or not {name.lower() for name in names} <= set(USUAL[role]):
            found[f"{role}_split"] = sorted(names)
    return found


def held_out_in_format_1(files: Files, saved: Checkpoint) -> Files:
    """Return those of `files` that a run of format 1 held out, or all if it did not train on them.

    That format lists no files. But its holdout can be drawn again, and its size checked.
    """
    keys, splits = saved["config"]["data"], dict[str, Files]()
    with silenced(), suppress(UserError):
        splits = folder.splits(
            Path(files.folder), files.classes, True, keys.get("holdout", 0.1), listing=1
        )
    if splits and len(splits["train"]) == saved["train_size"]:
        log.info(
            "This folder matches the run's own, so only the files that it held out are scored."
        )
        return splits["val"]
    if keys["root"] == files.folder:
        raise UserError(
            f"The model was trained on {files.folder}, which has changed since, so the files that "
            "its run held out cannot be told. Score it on a folder that it has not seen."
        )
    return files
