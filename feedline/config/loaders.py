"""The settings of a loader that the command did not choose, as for loader=auto and bench.py."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from feedline import keys
from feedline.config import schema
from feedline.config.nodes import CONF, plain
from feedline.errors import UserError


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
