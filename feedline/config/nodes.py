"""Working with a configuration's nodes: copying them, and calling their `_target_`."""

import inspect
import secrets
import time
from pathlib import Path
from typing import Any

import hydra
import numpy as np
from omegaconf import DictConfig, OmegaConf

from feedline import HOME, keys
from feedline.config import schema
from feedline.errors import UserError

CONF = HOME / "conf"


def scaled(size: Any, factor: float) -> Any:
    """For conf/: ${scaled:${image_size},1.5} follows a size, which may also be [H,W]."""
    try:
        return np.rint(np.multiply(size, factor)).astype(int).tolist()
    except (TypeError, ValueError):  # null; or no size at all, which the schema will say
        return None


OmegaConf.register_new_resolver("scaled", scaled, replace=True)


def plain(node: DictConfig) -> Any:
    return OmegaConf.to_container(node, resolve=True)


def updated(node: DictConfig, changes: dict[str, Any]) -> DictConfig:
    """A read-only copy, with new values for these dotted keys."""
    node = DictConfig(plain(node))
    for key, value in changes.items():
        if "${" in str(value):  # it may come from a checkpoint, or from the data
            raise UserError(f"{key} would be {value}. Only conf/ and the command are interpolated.")
        OmegaConf.update(node, key, value, merge=False)
    OmegaConf.set_readonly(node, True)
    return node


def target_of(node: DictConfig) -> Any:
    hydra.utils.log.disabled = True  # it would print the error below a second time
    try:
        return hydra.utils.get_object(str(node.get("_target_")))
    except (ImportError, ValueError) as error:
        if isinstance(error.__cause__, UserError):  # such as an extra that is not installed
            raise error.__cause__ from None
        raise UserError(f"Cannot import _target_={node.get('_target_')}: {error}") from error


def instantiate(node: DictConfig, *args: Any, without: tuple[str, ...] = (), **kwargs: Any) -> Any:
    """Call the node's `_target_` with its other keys, less those in `without`, as arguments.

    Unlike hydra.utils.instantiate, this lets the target's own errors through unwrapped.
    """
    target, left_out = target_of(node), {"_target_", *without, *kwargs}
    options = {key: value for key, value in plain(node).items() if key not in left_out}
    keys.check_arguments(target, options, node._get_full_key(None))
    try:
        inspect.signature(target).bind(*args, **options, **kwargs)
    except TypeError as error:
        raise UserError(f"{node._target_} {error}. Check the keys given to it.") from error
    return target(*args, **options, **kwargs)


def new_folder() -> Path:
    """For a run or a sweep that names none."""
    return Path("runs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}")


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):  # the group itself too, which may be null in the other run
            flat |= {f"{prefix}{key}": "set"} | flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = list(value) if isinstance(value, tuple) else value
    return flat


def loader_names() -> list[str]:
    return sorted(path.stem for path in (CONF / "loader").glob("*.yaml"))


def loader_named(entry: Any, cfg: DictConfig, others: dict[str, Any] | None = None) -> DictConfig:
    """What loader=NAME would give. `entry` is the name, or has `name` and keys to change."""
    changes = plain(entry) if isinstance(entry, DictConfig) else {"name": entry}
    name, others = changes.get("name"), others or {}
    if name not in (names := [*others, *loader_names()]):
        raise UserError(f"There is no loader named {name}. There are: {', '.join(names)}.")
    node = others.get(name) or OmegaConf.load(CONF / "loader" / f"{name}.yaml")
    inside = DictConfig(plain(cfg) | {"loader": node})  # it may refer to other keys
    keys.check(schema.Loader, found := plain(inside.loader) | changes, "loader")
    return DictConfig({"loader": found}).loader


def has_cache(loader: DictConfig) -> bool:
    return "budget_gb" in loader
