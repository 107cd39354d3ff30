"""Takes settings from a checkpoint, which may have come from anyone.

A checkpoint is data. It may choose among the code that conf/ or the command names for the same
purpose, and it can name no other.
"""

from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from feedline.checkpoint import Checkpoint
from feedline.config.nodes import CONF, plain, typed_keys, updated
from feedline.errors import UserError

NEW_IN_RECIPES = "head_lr_scale", "layer_decay"  # a run that began without them stays without


def trusted(
    settings: dict[str, Any], cfg: DictConfig, path: Path | str, also: Container[str] = ()
) -> dict[str, Any]:
    """`settings`, from the checkpoint at `path`, if they are safe to use."""
    allowed = set(leaves(plain(cfg))) | set(leaves_in_conf(cfg))
    for key, value in leaves(settings):
        if "${" in value:
            raise UserError(f"{path} has {key}={value}. Nothing in a checkpoint is interpolated.")
        if key.endswith("._target_") and (key, value) not in allowed and value not in also:
            raise UserError(
                f"{path} asks for {key}={value}, which neither conf/ nor the command names. A "
                f"checkpoint cannot choose what code runs. If you trust that code, add "
                f"++{key}={value} to the command.\nIn Python, list it in feedline.load's `trust`."
            )
    return settings


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each plain value, as text, with its dotted key."""
    if isinstance(tree, dict):
        for name, value in tree.items():
            if name == "_target_":
                yield f"{key}._target_", str(value)
            else:
                yield from leaves(value, f"{key}.{name}".removeprefix("."))
    elif isinstance(tree, list | tuple):
        for value in tree:
            yield from leaves(value, key)
    else:
        yield key, str(tree)


def leaves_in_conf(cfg: DictConfig) -> Iterator[tuple[str, str]]:
    for folder in map(Path, [CONF, *cfg.get("conf_dirs", [])]):
        for file in folder.rglob("*.yaml"):
            group = ".".join(file.parent.relative_to(folder).parts)
            tree = OmegaConf.to_container(OmegaConf.load(file))
            yield from leaves(tree, "" if b"@package _global_" in file.read_bytes() else group)


def continued(
    cfg: DictConfig, saved: Checkpoint, overrides: list[str], groups: list[str]
) -> DictConfig:
    """The settings for continuing from `saved`, which is run_dir/last.pt.

    A command that chooses a group describes a whole run, and so keeps its settings. Any other
    takes the run's own, with its keys on top.
    """
    keys, last = typed_keys(overrides), Path(cfg.run_dir, "last.pt")
    if any(key[0] == "~" or (key in groups and key != "loader") for key in keys):
        kept = {key: saved["config"][key] for key in NEW_IN_RECIPES if key not in keys}
        return updated(cfg, {key: value for key, value in kept.items() if value == 1})
    settings = {key: value for key, value in saved["config"].items() if key != "conf_dirs"}
    if settings.get("max_steps") == saved["step"]:  # that stop has been reached
        settings["max_steps"] = None
    settings |= {"mode": "train", "run_dir": cfg.run_dir}
    if "loader" in keys:
        del settings["loader"]
    typed = {key: OmegaConf.select(cfg, key) for key in keys if not key.startswith("hydra")}
    followers = {  # conf/ defines these by another key, which a saved copy no longer follows
        "label_smoothing": "task.label_smoothing",
        "augment.min_area": "augment.train.scale",
        "augment.val_fraction": "augment.val.fraction",
    }
    for key in typed.keys() & followers.keys():
        if followers[key] in dict(leaves(settings)):
            typed.setdefault(followers[key], OmegaConf.select(cfg, followers[key]))
    return updated(DictConfig(plain(cfg) | trusted(settings, cfg, last)), typed)
