"""Takes settings from a checkpoint, which may have come from anyone.

A checkpoint is data. It may choose among the code that conf/ or the command names for the same
purpose, and it can name no other.
"""

from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from feedline import checkpoint, compat
from feedline.config.nodes import CONF, plain, updated
from feedline.errors import UserError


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
            tree = compat.current_targets(OmegaConf.to_container(OmegaConf.load(file)))
            yield from leaves(tree, "" if b"@package _global_" in file.read_bytes() else group)


def typed_keys(overrides: list[str]) -> list[str]:
    return [override.partition("=")[0].lstrip("+") for override in overrides]


def with_own_recipe(cfg: DictConfig, overrides: list[str]) -> DictConfig:
    """A run that began before its recipe set a key continues without it."""
    last = Path(cfg.run_dir or "", "last.pt")
    if cfg.mode != "train" or not cfg.run_dir or not last.is_file():
        return cfg
    begun, typed = checkpoint.describe(last)["config"], typed_keys(overrides)
    for key, before in compat.NEW_IN_RECIPES.items():
        if key not in typed and begun.get(key) == before != cfg[key]:
            cfg = updated(cfg, {key: before})
    return cfg


def continued(cfg: DictConfig, overrides: list[str], groups: list[str]) -> DictConfig | None:
    """For `train.py run_dir=RUN`: the settings of the run there, with the command's keys on top.

    None if there is no such run, or if the command chooses a group and so describes a whole run.
    """
    keys = typed_keys(overrides)
    whole = any(key[0] == "~" or (key in groups and key != "loader") for key in keys)
    last = Path(cfg.run_dir or "", "last.pt")
    if whole or cfg.mode != "train" or not cfg.run_dir or not last.is_file():
        return None
    saved = checkpoint.describe(last)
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
