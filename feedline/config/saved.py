"""Checks the settings of a checkpoint, which may have come from anyone.

A checkpoint is data. It may choose among the code that conf/ or the command names for the same
purpose, and it can name no other.
"""

import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from feedline.config.nodes import CONF, plain
from feedline.config.secrets import WITHHELD
from feedline.errors import UserError

KEPT_BY_WEIGHTS = "model", "task", "image_size", "val_image_size", "augment"
PIXEL_KEYS = "max_side", "background", "max_value"


def trusted(
    settings: dict[str, Any], cfg: DictConfig, path: Path | str, also: Container[str] = ()
) -> dict[str, Any]:
    """`settings`, from the checkpoint at `path`, if they are safe to use."""
    own = set(leaves(plain(cfg)))
    for key, value in sorted(set(leaves(settings)) - own):
        is_code = key.endswith("._target_") and value not in also
        # A reference in conf/ that has a default, as for a cache's folder, is to no secret.
        is_usual = is_code or re.match(r"\$\{oc.env:\w+,", value)
        if is_usual and (key, value) in leaves_in_conf(cfg):
            continue
        if "${" in value or value == WITHHELD:
            given = "VALUE" if value == WITHHELD else value
            raise UserError(
                f"{path} has {key}={value}. Nothing in a checkpoint is interpolated, and it keeps "
                f"no secret. If you trust that key, add '++{key}={given}' to the command."
            )
        if is_code:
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
