"""Working with a configuration's nodes: finding their keys, copying them, and calling them."""

import inspect
import io
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import hydra
import numpy as np
from omegaconf import DictConfig, OmegaConf

from feedline import HOME, keys
from feedline.config import schema
from feedline.errors import UserError

CONF = HOME / "conf"
Tree = dict[str, Any]  # a configuration, or a section of one, as plain values


def scaled(size: Any, factor: float) -> int | list[int] | None:
    """Multiply a size, which may be [H,W]. conf/ calls it as ${scaled:${image_size},1.5}."""
    try:
        return np.rint(np.multiply(size, factor)).astype(int).tolist()
    except (TypeError, ValueError):  # null; or no size at all, which the schema will say
        return None


OmegaConf.register_new_resolver("scaled", scaled, replace=True)


def plain(node: DictConfig) -> Any:
    """Return the node as dicts and lists, with each ${...} resolved."""
    return OmegaConf.to_container(node, resolve=True)


def updated(node: DictConfig, changes: dict[str, Any]) -> DictConfig:
    """Return a read-only copy, with new values for these dotted keys."""
    node = DictConfig(plain(node))
    for key, value in changes.items():
        if "${" in str(value):  # it may come from a checkpoint, or from the data
            raise UserError(f"{key} would be {value}. Only conf/ and the command are interpolated.")
        OmegaConf.update(node, key, value, merge=False)
    OmegaConf.set_readonly(node, True)
    return node


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Return whether a dotted key is one of `sections`, or lies inside one. "" holds every key."""
    return any(not section or f"{key}.".startswith(f"{section}.") for section in sections)


def overlap(keys: Collection[str], others: Collection[str]) -> bool:
    """Return whether any of `keys` is one of the others, holds it, or lies inside it."""
    return any(is_under(key, others) for key in keys) or any(is_under(key, keys) for key in others)


def selected(tree: Tree, keys: Collection[str], without: Collection[str], prefix: str = "") -> Tree:
    """Return the part of `tree` that is under one of `keys`, and under none of `without`."""
    part = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if overlap([key], keys) and not is_under(key, without):
            is_section = isinstance(value, dict)
            part[name] = selected(value, keys, without, f"{key}.") if is_section else value
    return part


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Return the values by their dotted keys. A list is one value, and a section's is "set"."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):  # the section itself too, which may be null in the other run
            flat |= {f"{prefix}{key}": "set"} | flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = list(value) if isinstance(value, tuple) else value
    return flat


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each plain value, those inside lists too, as text and with its dotted key."""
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


def leaves_in_conf(other_folders: Iterable[str] = ()) -> Iterator[tuple[str, str]]:
    """Yield the `leaves` of every file in conf/, whether or not this run has chosen it."""
    for folder in CONF, *map(Path, other_folders):
        for file in folder.rglob("*.yaml"):
            group = ".".join(file.parent.relative_to(folder).parts)
            yield from leaves_in_yaml(file.read_bytes(), group)


@cache  # a command asks several times, and parsing is slow
def leaves_in_yaml(content: bytes, group: str) -> list[tuple[str, str]]:
    tree = OmegaConf.to_container(OmegaConf.load(io.BytesIO(content)))
    return list(leaves(tree, "" if b"@package _global_" in content else group))


def target_of(node: DictConfig) -> Any:
    """Import and return what the node's `_target_` names."""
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


def loader_names() -> list[str]:
    """Return the options of `loader=`."""
    return sorted(path.stem for path in (CONF / "loader").glob("*.yaml"))


def loader_named(entry: Any, cfg: DictConfig, others: dict[str, Any] | None = None) -> DictConfig:
    """Return the section that loader=NAME would give.

    `entry` is the name, or has `name` and keys to change. `others` are further options, by name.
    """
    changes = plain(entry) if isinstance(entry, DictConfig) else {"name": entry}
    name, others = changes.get("name"), others or {}
    if name not in (names := [*others, *loader_names()]):
        raise UserError(f"There is no loader named {name}. There are: {', '.join(names)}.")
    node = others.get(name) or OmegaConf.load(CONF / "loader" / f"{name}.yaml")
    inside = DictConfig(plain(cfg) | {"loader": node})  # it may refer to other keys
    keys.check(schema.Loader, found := plain(inside.loader) | changes, "loader")
    return DictConfig({"loader": found}).loader


def has_cache(loader: DictConfig) -> bool:
    """Return whether this loader keeps the images that it decodes."""
    return "budget_gb" in loader
