"""Applies the table under "Settings" in docs/training.md: which keys come from a checkpoint.

What the command gives is obeyed. A value that cannot be obeyed is refused later, where it is used.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig

from feedline import keys
from feedline.checkpoints.storage import Checkpoint
from feedline.config import schema
from feedline.config.hints import check_references
from feedline.config.nodes import Tree, flatten, is_under, overlap, plain, selected, updated
from feedline.config.saved import DECODING, TRAINED_MODEL, TRUST, trusted
from feedline.config.secrets import references_after


class Row(NamedTuple):
    """The keys that are taken from a checkpoint. A section stands for all the keys in it."""

    takes: tuple[str, ...]  # these replace the values in conf/
    fills: tuple[str, ...] = ()  # these replace only null and auto
    never: tuple[str, ...] = ()


EVERY_KEY = ""  # the section that holds all the others
CROPS = "augment.train", "augment.val"
SIZES = "image_size", "val_image_size"
NORMALISATION = "augment.mean", "augment.std", "augment.interpolation", "augment.model"
OF_ONE_COMMAND = "mode", "run_dir", "conf_dirs", "given", "accept_changed_data"

TABLE = {
    "resume": Row(takes=(EVERY_KEY,), never=OF_ONE_COMMAND),
    "start": Row(takes=("model", *CROPS), fills=(*SIZES, *NORMALISATION, *DECODING)),
    "eval": Row(takes=(*TRAINED_MODEL, "data"), never=(TRUST, "data.classes")),
    "predict": Row(takes=(*TRAINED_MODEL, "data.image_key"), never=(TRUST,)),
    "export": Row(takes=TRAINED_MODEL, never=(TRUST,)),
}

# These keys of `data` say where the files are and how those lie, so they suit no other data.root.
OF_THE_FILES = (
    *("root", "table", "val_labels", "url", "md5", "train", "val", "on_error", "listing"),
    *("test", "encoding", "delimiter", "path_prefix", "file_column", "group_column"),
    *("split_column", "train_split", "val_split", "test_split", "upright"),
)
RESOLVED_ONCE = "data", "optim", "compile"  # there, even a typed auto means what the run chose
USUAL_CROPS = ".RandomResizedCrop", ".RandomWindow"  # a recipe has one of these with no `augment=`


def inherit(cfg: DictConfig, purpose: str, checkpoint: Checkpoint) -> DictConfig:
    """Return `cfg` with the checkpoint's values for the keys in TABLE[purpose]."""
    row, ours, saved = TABLE[purpose], plain(cfg), checkpoint["config"]
    path = Path(cfg.run_dir, "last.pt") if purpose == "resume" else cfg.weights
    if saved.get("max_steps") == checkpoint["step"]:  # that stop has been reached
        saved = saved | {"max_steps": None}

    chosen = chosen_anew(cfg, purpose, saved)
    left_out = [*row.never, *outdated_keys(cfg, purpose, saved, chosen)]
    theirs = selected(saved, [*row.takes, *row.fills], left_out)
    merged = merge(ours, theirs, typed_keys(cfg, theirs), {*chosen, *row.fills})
    merged["choices"] = ours["choices"] | inherited_choices(saved, theirs, chosen)
    trusted(merged, cfg, path)

    before, after = flatten(ours), flatten(merged)
    replaced = [key for key in after if before.get(key) not in (None, "auto", after[key])]
    given = {"references": references_after(cfg, merged), "inherited": replaced}
    cfg = updated(DictConfig(merged), {f"given.{name}": value for name, value in given.items()})
    keys.check(schema.Train, plain(cfg))
    check_references(cfg)
    return cfg


def chosen_anew(cfg: DictConfig, purpose: str, saved: Tree) -> set[str]:
    """Return the sections for which the command makes another choice than the saved run did."""
    typed = set(cfg.choices) & set(cfg.given.typed)
    chosen = {group for group in typed if cfg.choices[group] != saved["choices"].get(group)}
    if purpose == "resume" and "experiment" in chosen:  # a recipe may set any key
        chosen.add(EVERY_KEY)
    if purpose == "start":  # its recipe keeps its own crops, unless the weights need another kind
        ours, theirs = cfg.augment.train._target_, saved["augment"]["train"]["_target_"]
        if "augment" in typed or not ours.endswith(USUAL_CROPS) or theirs.endswith(USUAL_CROPS):
            chosen.add("augment")
    return chosen


def outdated_keys(cfg: DictConfig, purpose: str, saved: Tree, chosen: set[str]) -> Iterator[str]:
    """Yield the saved keys that no longer apply, since what they were set for has changed."""
    typed, root = cfg.given.typed, saved["data"]["root"]
    is_resized = cfg.image_size not in (None, saved["image_size"])

    if purpose == "resume":
        has_moved = "://" not in root and not Path(root).exists()
        if "data" in typed and has_moved:
            yield "data.root"
        stays_auto = cfg.loader.name == saved["choices"].get("loader") == "auto"  # it chooses again
        if stays_auto or is_under("loader", chosen):
            yield from (f"loader.{name}" for name in saved["loader"] if name != "workers")
    elif purpose == "start":
        if is_resized:
            yield from ("val_image_size", "data.max_side")
        if not (saved["augment"]["model"] or {}).get("validate"):  # it was only an augmentation
            yield "augment.model"
    else:
        if is_resized and "image_size" in typed:
            yield "val_image_size"
        if "data.root" not in typed and root != cfg.data.root and not Path(root).is_dir():
            yield from {f"data.{name}" for name in saved["data"]} - set(DECODING)
        if "data" in chosen or ("data.root" in typed and cfg.data.root != root):
            yield from (f"data.{name}" for name in OF_THE_FILES)
        if purpose == "predict" and "image_key" not in cfg.data:
            yield "data.image_key"


def typed_keys(cfg: DictConfig, theirs: Tree) -> set[str]:
    """Return the keys that the command sets, those that refer to them, and those with secrets."""
    typed = set(cfg.given.typed) - set(cfg.choices)
    referring = {key for key, name in cfg.given.interpolations if overlap([name], typed)}
    return typed | ({*referring, *cfg.given.private} & set(flatten(theirs)))


def merge(ours: Tree, theirs: Tree, typed: set[str], chosen: set[str], prefix: str = "") -> Tree:
    """Merge one section of the command's settings, `ours`, with the checkpoint's, key by key.

    A `typed` key keeps our value. So does a key under one of `chosen`, unless it is null.
    """
    # The arguments of one `_target_` do not suit another, so the side that loses drops its own.
    if "_target_" in theirs:
        is_other = ours.get("_target_") != theirs["_target_"]
        is_typed = f"{prefix}_target_" in typed
        if is_other and is_typed:
            chosen = chosen | {prefix.removesuffix(".")}
        if is_under(f"{prefix}_target_", chosen):
            if is_other or ours.get("name") != theirs.get("name"):  # timm's models share one
                theirs = {name: theirs[name] for name in theirs if name in ours}
        elif is_other or is_typed:  # what conf/ gives is for the `_target_` that conf/ names
            common = schema.Data.model_fields if prefix == "data." else ()
            ours = {n: ours[n] for n in ours if n in common or overlap([prefix + n], typed)}

    merged: dict[str, Any] = {}
    for name in theirs | ours:
        key = f"{prefix}{name}"
        if f"~{key}" in typed:  # Hydra's way to delete a key
            continue
        if name not in theirs:
            merged[name] = ours[name]
        elif name not in ours or (ours[name] == "auto" and is_under(key, RESOLVED_ONCE)):
            merged[name] = theirs[name]
        elif isinstance(ours[name], dict) and isinstance(theirs[name], dict) and key not in typed:
            merged[name] = merge(ours[name], theirs[name], typed, chosen, f"{key}.")
        elif overlap([key], typed) or (is_under(key, chosen) and ours[name] is not None):
            merged[name] = ours[name]
        else:
            merged[name] = theirs[name]
    return merged


def inherited_choices(saved: Tree, theirs: Tree, chosen: set[str]) -> Tree:
    """Return the saved run's options for the groups whose code comes from the checkpoint."""
    with_code = {key.partition(".")[0] for key in flatten(theirs) if key.endswith("._target_")}
    groups = theirs.get("choices", with_code)  # only a resumed run takes them all
    return selected(saved["choices"], groups, without=chosen)
