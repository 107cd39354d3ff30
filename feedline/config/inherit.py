"""One rule for settings: what the command gives is obeyed, and the rest comes from the checkpoint.

A run that continues takes every key. A job that is given `weights` takes those that describe the
model and its input. A value that cannot be obeyed is refused later, where it is used.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from feedline import keys
from feedline.checkpoints.storage import Checkpoint
from feedline.config import given, schema
from feedline.config.hints import unread
from feedline.config.nodes import CONF, flatten, plain, updated
from feedline.config.saved import KEPT_BY_WEIGHTS, PIXEL_KEYS, leaves, trusted
from feedline.data.sources.index import few
from feedline.errors import UserError
from feedline.logs import log

Tree = dict[str, Any]
OF_ONE_COMMAND = "mode", "run_dir", "conf_dirs", "given", "accept_changed_data"
# These `data` keys say where the files are and how those lie, so they suit no other data.root.
OF_THE_FILES = (
    *("root", "table", "val_labels", "url", "md5", "train", "val", "on_error", "listing"),
    *("test", "encoding", "delimiter", "path_prefix", "file_column", "group_column"),
    *("split_column", "train_split", "val_split", "test_split"),
)
USUAL_CROPS = ".RandomResizedCrop", ".RandomWindow"  # a recipe has one of these with no `augment=`
TELLING_KEYS = "_target_", "name", "nesterov", "flip"  # these tell the stock options apart


def for_resuming(cfg: DictConfig, saved: Checkpoint) -> DictConfig:
    theirs = {key: value for key, value in saved["config"].items() if key not in OF_ONE_COMMAND}
    if theirs.get("max_steps") == saved["step"]:  # that stop has been reached
        theirs["max_steps"] = None
    fresh = chosen_anew(cfg, theirs)
    if "experiment" in fresh:
        fresh = {*theirs, *cfg.choices}
    root = theirs["data"]["root"]
    if "data" in cfg.given.typed and "://" not in root and not Path(root).exists():
        theirs["data"] = theirs["data"] | {"root": cfg.data.root}  # the project has moved
    if "loader" in fresh or cfg.loader.name == "auto" == theirs.get("choices", {}).get("loader"):
        theirs["loader"] = {"workers": theirs["loader"].get("workers")}  # so auto chooses anew
    theirs["choices"] = {k: v for k, v in theirs.get("choices", {}).items() if k not in fresh}
    return combined(cfg, theirs, fresh, Path(cfg.run_dir, "last.pt"))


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
    if crop.endswith(USUAL_CROPS) and not their_crop.endswith(USUAL_CROPS):
        fresh -= {"augment.train", "augment.val"}
    fresh |= chosen_anew(cfg, config) | ({"augment"} & set(cfg.given.typed))
    return combined(cfg, theirs, fresh, cfg.weights)


def for_own_folder(cfg: DictConfig) -> DictConfig:
    """With data.root and no `data`, the path is the user's own data, and not for demo images."""
    if "data._target_" in cfg.given.typed:
        return cfg
    folder = OmegaConf.merge(plain(cfg), {"data": OmegaConf.load(CONF / "data/folder.yaml")})
    changes = flatten(plain(folder.data), "data.") | {"choices.data": "folder"}
    return updated(cfg, {k: value for k, value in changes.items() if k not in cfg.given.typed})


def chosen_anew(cfg: DictConfig, theirs: Tree) -> set[str]:
    """The groups for which the command makes another choice than the run did."""

    def is_new(group: str) -> bool:
        if group in theirs.get("choices", {}):
            return theirs["choices"][group] != cfg.choices[group]
        return not look_alike(group, theirs, plain(cfg))  # the run recorded none

    return set(filter(is_new, set(cfg.choices) & set(cfg.given.typed)))


def look_alike(group: str, one: Tree, other: Tree) -> bool:
    """Whether two configurations seem to have made the same choice. A recipe shows in `optim`."""

    def marks(tree: Tree) -> set[tuple[str, str]]:
        section = tree.get("optim" if group == "experiment" else group)
        return {leaf for leaf in leaves(section) if leaf[0].endswith(TELLING_KEYS)}

    return marks(one) == marks(other)


def combined(cfg: DictConfig, theirs: Tree, fresh: set[str], path: Path | str) -> DictConfig:
    """`theirs` fills what was not given. In the `fresh` sections, it fills only null and auto."""
    ours, typed = plain(cfg), set(cfg.given.typed) - set(cfg.choices)
    # A key is as good as typed if it refers to one that is, or if no checkpoint would keep it.
    implied = {key for key, name in cfg.given.links if given.overlap([name], typed)}
    implied = {*implied, *cfg.given.private} & set(flatten(theirs))
    tree = trusted(Merger(typed | implied, set(fresh)).section("", ours, theirs), cfg, path)
    before, after = flatten(ours), flatten(tree)

    for key in typed & set(schema.READ_BY_REFERENCE):
        readers = {reader for reader, name in cfg.given.links if name == key}
        if readers and not readers & set(after):
            raise unread(key)
    for group in set(cfg.choices) - set(theirs.get("choices", {})):
        if not look_alike(group, ours, tree):  # it was inherited, so the default's name is wrong
            del tree["choices"][group]
    if taken := [k for k in after if k in before and after[k] != before[k] and "choices." not in k]:
        log.info(f"Keys that the command leaves unset follow {path}: {', '.join(taken)}.")

    references = {key: value for key, value in after.items() if "${" in str(value)}
    references |= {k: v for k, v in json.loads(cfg.given.references).items() if k in after}
    cfg = updated(DictConfig(tree), {"given.references": given.packed(references)})
    keys.check(schema.Train, plain(cfg))
    return cfg


@dataclass
class Merger:
    """Picks, for each key, between the command's value, `ours`, and the checkpoint's, `theirs`."""

    typed: set[str]
    fresh: set[str]

    def value(self, key: str, ours: Any, theirs: Any) -> Any:
        if ours == "auto" and key.startswith(("data.", "optim.")):  # the run has settled it
            return theirs
        if isinstance(ours, dict) and isinstance(theirs, dict) and key not in self.typed:
            return self.section(f"{key}.", ours, theirs)
        if self.is_typed(key) or (self.is_fresh(key) and ours is not None):
            return ours
        return theirs

    def section(self, prefix: str, ours: Tree, theirs: Tree) -> Tree:
        # The arguments of one `_target_` do not suit another, so the side that loses drops its own.
        if "_target_" in theirs and theirs["_target_"] != ours.get("_target_"):
            if self.is_fresh(prefix) or f"{prefix}_target_" in self.typed:
                self.fresh.add(prefix.removesuffix("."))
                theirs = {name: theirs[name] for name in theirs if name in ours}
            else:
                common = schema.Data.model_fields if prefix == "data." else ()
                ours = {n: ours[n] for n in ours if n in common or self.is_typed(prefix + n)}
        is_new_model = prefix == "model." and self.is_fresh(prefix)
        if is_new_model and theirs.get("name") != ours.get("name"):  # timm's share one `_target_`
            theirs = {name: theirs[name] for name in theirs if name in ours}
        merged = theirs | ours
        for name in ours.keys() & theirs.keys():
            merged[name] = self.value(f"{prefix}{name}", ours[name], theirs[name])
        return {name: each for name, each in merged.items() if f"~{prefix}{name}" not in self.typed}

    def is_typed(self, key: str) -> bool:
        """It, or a key inside it."""
        return any(f"{each}.".startswith(f"{key}.") for each in self.typed)

    def is_fresh(self, key: str) -> bool:
        """It, or a section that holds it."""
        return any(f"{key}.".startswith(f"{each}.") for each in self.fresh)
