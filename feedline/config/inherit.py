"""One rule for settings: what the command gives is obeyed, and the rest comes from the checkpoint.

A run that continues takes every key. A job that is given `weights` takes those that describe the
model and its input. A value that cannot be obeyed is refused later, where it is used.
"""

import json
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from feedline import keys
from feedline.checkpoint import Checkpoint
from feedline.config import given, schema
from feedline.config.nodes import flatten, plain, updated
from feedline.config.saved import KEPT_BY_WEIGHTS, PIXEL_KEYS, leaves, trusted
from feedline.data.sources.index import few
from feedline.errors import UserError
from feedline.logs import log

Tree = dict[str, Any]
OF_ONE_COMMAND = "mode", "run_dir", "conf_dirs", "accept_changed_data"
# These `data` keys say where the files are and how those lie, so they suit no other data.root.
OF_THE_FILES = (
    *("root", "table", "val_labels", "url", "md5", "train", "val", "on_error", "listing"),
    *("test", "encoding", "delimiter", "path_prefix", "file_column", "group_column"),
    *("split_column", "train_split", "val_split", "test_split"),
)
TELLING_KEYS = "_target_", "name", "nesterov", "flip"  # these tell the stock options apart


def for_resuming(cfg: DictConfig, saved: Checkpoint) -> DictConfig:
    theirs = {key: value for key, value in saved["config"].items() if key not in OF_ONE_COMMAND}
    if theirs.get("max_steps") == saved["step"]:  # that stop has been reached
        theirs["max_steps"] = None
    fresh = chosen_anew(cfg, theirs)
    if "experiment" in fresh:
        fresh = set(theirs)
    if "loader" in fresh | set(cfg.given.typed):
        del theirs["loader"]
    kept = theirs.get("choices", {})
    theirs["choices"] = kept | {k: v for k, v in cfg.choices.items() if k in cfg.given.typed}
    return combined(cfg, theirs, fresh - {"choices"}, Path(cfg.run_dir, "last.pt"))


def for_using(cfg: DictConfig, saved: Checkpoint) -> DictConfig:
    """Under mode=eval, predict or export."""
    if cfg.data.classes:
        check_classes(cfg, saved["classes"])
    config, fresh = saved["config"], chosen_anew(cfg, saved["config"])
    theirs = {key: config[key] for key in KEPT_BY_WEIGHTS}
    theirs["data"] = {key: config["data"][key] for key in PIXEL_KEYS}
    root = cfg.data.root if "data.root" in cfg.given.typed else config["data"]["root"]
    if cfg.mode == "eval" and (root == cfg.data.root or Path(root).is_dir()):
        left_out = OF_THE_FILES if root != config["data"]["root"] or "data" in fresh else ()
        theirs["data"] = {
            k: v for k, v in config["data"].items() if k not in (*left_out, "classes")
        }
    elif cfg.mode == "predict" and "image_key" in cfg.data:
        theirs["data"]["image_key"] = config["data"].get("image_key")
    if cfg.image_size not in (None, config["image_size"]) and "image_size" in cfg.given.typed:
        theirs["val_image_size"] = None
    return combined(cfg, theirs, fresh, cfg.weights)


def check_classes(cfg: DictConfig, trained_on: list[str]) -> None:
    from feedline.data.sources.classes import read_classes

    if read_classes(Path(cfg.data.classes), cfg.data.get("encoding")) != trained_on:
        raise UserError(
            f"data.classes={cfg.data.classes} differs from the classes that the model was trained "
            f"on, which are {few(trained_on)}, in that order. Leave it out."
        )


def for_starting(cfg: DictConfig, saved: Checkpoint) -> DictConfig:
    """A new run from `weights`. Its recipe's values count as given, but for the model."""
    config = saved["config"]
    names = ["mean", "std", "interpolation", "train", "val"]
    names += ["model"] * bool((config["augment"]["model"] or {}).get("validate"))
    theirs = {key: config[key] for key in ("model", "image_size", "val_image_size")}
    theirs["augment"] = {name: config["augment"][name] for name in names}
    theirs["data"] = {key: config["data"][key] for key in PIXEL_KEYS}
    if cfg.image_size not in (None, config["image_size"]):
        del theirs["val_image_size"], theirs["data"]["max_side"]
    fresh = {"image_size", "val_image_size", "data", *(f"augment.{name}" for name in names)}
    crop, their_crop = cfg.augment.train._target_, config["augment"]["train"]["_target_"]
    if crop != their_crop and crop.endswith(".RandomResizedCrop"):  # as with no `augment=`
        fresh -= {"augment.train", "augment.val"}
    fresh |= chosen_anew(cfg, config) | ({"augment"} & set(cfg.given.typed))
    return combined(cfg, theirs, fresh, cfg.weights)


def chosen_anew(cfg: DictConfig, theirs: Tree) -> set[str]:
    """The groups for which the command makes another choice than the run did."""

    def marks(tree: Tree, group: str) -> set[tuple[str, str]]:
        return {leaf for leaf in leaves(tree.get(group)) if leaf[0].endswith(TELLING_KEYS)}

    def is_new(group: str) -> bool:
        if group in theirs.get("choices", {}):
            return theirs["choices"][group] != cfg.choices[group]
        return marks(theirs, group) != marks(plain(cfg), group)  # an earlier format records none

    return set(filter(is_new, set(cfg.choices) & set(cfg.given.typed)))


def combined(cfg: DictConfig, theirs: Tree, fresh: set[str], path: Path | str) -> DictConfig:
    """`theirs` fills what was not given. In the `fresh` sections, it fills only null and auto."""
    typed = set(cfg.given.typed) - set(cfg.choices) | (
        set(cfg.given.implied) & set(flatten(theirs))
    )

    def reaches(key: str) -> bool:
        return any(f"{each}.".startswith(f"{key}.") for each in typed)

    def value_of(key: str, ours: Any, other: Any, is_fresh: bool) -> Any:
        is_fresh = is_fresh or key in fresh
        if ours == "auto" and key.startswith(("data.", "optim.")):
            return other
        if key in typed or not (isinstance(ours, dict) and isinstance(other, dict)):
            return ours if reaches(key) or (is_fresh and ours is not None) else other
        if ours.get("_target_") != other.get("_target_", ours.get("_target_")):
            # The arguments of one `_target_` do not suit another.
            if is_fresh := is_fresh or f"{key}._target_" in typed:
                other = {name: other[name] for name in other if name in ours}
            else:
                common = schema.Data.model_fields if key == "data" else ()
                ours = {n: ours[n] for n in ours if n in common or reaches(f"{key}.{n}")}
        section = {n: v for n, v in (other | ours).items() if f"~{key}.{n}" not in typed}
        for name in section.keys() & ours.keys() & other.keys():
            section[name] = value_of(f"{key}.{name}".lstrip("."), ours[name], other[name], is_fresh)
        return section

    ours = plain(cfg)
    tree = trusted(value_of("", ours, theirs, False), cfg, path)
    before, after = flatten(ours), flatten(tree)
    references = {key: value for key, value in after.items() if "${" in str(value)}
    references |= {k: v for k, v in json.loads(cfg.given.references).items() if k in after}
    if taken := [k for k in after if k in before and after[k] != before[k] and "choices." not in k]:
        log.info(f"Keys that the command leaves unset follow {path}: {', '.join(taken)}.")
    cfg = updated(DictConfig(tree), {"given.references": given.packed(references)})
    keys.check(schema.Train, plain(cfg))
    return cfg
