"""Finds the secrets in a run's settings, and says how those settings may be saved."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from feedline.censor import KNOWN, public, remember
from feedline.config.nodes import Tree, flatten, leaves, leaves_in_conf, overlap, plain

VARIABLE = re.compile(r"oc\.env:(\w+)")


def settings_in(arguments: Iterable[str]) -> list[tuple[str, str]]:
    """Return the `leaves` of a command's arguments, with each value of a sweep over a list."""
    found = []
    for argument in arguments:
        key, _, value = argument.partition("=")
        with suppress(HydraException):  # Hydra's own message will quote it
            override = OverridesParser.create().parse_override(argument)
            if override.is_choice_sweep():
                found += settings_in(f"{key}={each}" for each in override.sweep_string_iterator())
                continue
            value = override.value()  # type: ignore[assignment]
        found += leaves(value, key.lstrip("+"))
    return found


def remember_secrets(settings: Iterable[tuple[str, str]]) -> None:
    """Add the secrets in these `leaves`, which still have their ${...}, to censor.KNOWN.

    A variable that a key of the user's own reads is one too, whatever its name, unless it is part
    of a path. The keys that conf/ declares hold paths and names, which messages need.
    """
    for key, value in settings:
        remember(key, value)
        for name in VARIABLE.findall(value):
            is_own = not value.startswith("/") and key not in dict(leaves_in_conf())
            remember(key, os.getenv(name, ""), secret=is_own)


def public_override(override: str) -> str:
    """Return an argument of the command as it may be written down."""
    key = override.partition("=")[0]
    value = OverridesParser.create().parse_override(override).value()
    return override if public(key, value) == value else f"{key}={public(key, value)}"


def find_secrets(cfg: DictConfig, interpolations: list[list[str]]) -> dict[str, Any]:
    """Add the secrets of the unresolved `cfg` to censor.KNOWN, and return a dict of their keys.

    `private` lists the keys that hold a secret, read the environment, or refer to one that does.
    `references` has them as they were written, which is how they are saved.
    """
    written, values = flatten(OmegaConf.to_container(cfg)), flatten(plain(cfg))
    remember_secrets([*leaves(OmegaConf.to_container(cfg)), *leaves(plain(cfg))])
    # A word in the run's own folders, such as $USER, is no secret, and advice has to name them.
    folders = [os.getcwd(), str(values.get("run_dir")), str(values.get("data.root"))]
    KNOWN.difference_update([s for s in KNOWN for f in folders if s in f and "://" not in f])
    private = {k for k, v in written.items() if "oc.env:" in str(v) or public(k, v) != v}
    while more := {key for key, name in interpolations if overlap([name], private)} - private:
        private |= more
    # A number such as a seed is no secret, and a resumed run must be able to compare it.
    hidden = [k for k in private if k.startswith("data.") or not isinstance(values[k], int | float)]
    return {"private": sorted(private), "references": as_json({k: written[k] for k in hidden})}


def references_after(cfg: DictConfig, merged: Tree) -> str:
    """Return `given.references` for `merged`, which is `cfg` with keys from a checkpoint."""
    values = flatten(merged)
    inherited = {key: value for key, value in values.items() if "${" in str(value)}
    own = {key: value for key, value in json.loads(cfg.given.references).items() if key in values}
    return as_json(inherited | own)


def as_json(references: dict[str, Any]) -> str:
    """Return JSON in which each $ is escaped, or OmegaConf would resolve it."""
    return json.dumps(references).replace("$", r"\u0024")


def for_saving(cfg: DictConfig, tree: Tree | None = None) -> Tree:
    """Return `cfg` as it may be written down, or else `tree`, an earlier configuration."""
    references = json.loads(cfg.given.references)

    def saved(key: str, value: Any) -> Any:
        if isinstance(value, dict) and key not in references:
            return {name: saved(f"{key}.{name}", each) for name, each in value.items()}
        return public(key, references.get(key, value))

    return {k: saved(k, value) for k, value in (tree or plain(cfg)).items() if k != "given"}
