"""Working with a configuration's nodes: copying them, and calling their `_target_`."""

import inspect
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf

from feedline import HOME
from feedline.config import schema
from feedline.errors import UserError

CONF = HOME / "conf"


def plain(node: DictConfig) -> Any:
    return OmegaConf.to_container(node, resolve=True)


def updated(node: DictConfig, changes: dict[str, Any]) -> DictConfig:
    """A read-only copy, with new values for these dotted keys."""
    node = DictConfig(plain(node))
    for key, value in changes.items():
        OmegaConf.update(node, key, value, merge=False)
    OmegaConf.set_readonly(node, True)
    return node


def instantiate(node: DictConfig, *args: Any, without: tuple[str, ...] = (), **kwargs: Any) -> Any:
    """Call the node's `_target_` with its other keys, less those in `without`, as arguments.

    Unlike hydra.utils.instantiate, this lets the target's own errors through unwrapped.
    """
    options = {key: value for key, value in plain(node).items() if key not in without} | kwargs
    hydra.utils.log.disabled = True  # it would print the error below a second time
    try:
        target = hydra.utils.get_object(str(options.pop("_target_")))
    except (ImportError, ValueError, KeyError) as error:
        raise UserError(f"Cannot import _target_={node.get('_target_')}: {error}") from error
    try:
        inspect.signature(target).bind(*args, **options)
    except TypeError as error:
        raise UserError(f"{node._target_} {error}. Check the keys given to it.") from error
    return target(*args, **options)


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
    loader = DictConfig(plain(inside.loader) | changes)
    schema.check_node(schema.Loader, plain(loader), "loader")
    return loader


def has_cache(loader: DictConfig) -> bool:
    return "budget_gb" in loader
