"""Keeps secrets out of what is saved, since checkpoints and run folders get shared."""

import json
import os
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from feedline.censor import KNOWN, WITHHELD, without_credentials
from feedline.config.nodes import Tree, flatten, overlap, plain

# How the name of a secret ends, once it has no capitals, dashes, underscores or plural.
ENDINGS = (
    *("token", "password", "passphrase", "secret", "credential", "auth", "authorization"),
    *("apikey", "accesskey", "secretkey", "privatekey", "accountkey"),
)
REFERENCE = re.compile(r"\$\{[\w.:]+\}$")  # it has no default, which could be the secret


def public(key: str, value: Any) -> Any:
    """Return the value as it may be written down, without any secret in it."""
    if isinstance(value, dict):
        return {name: public(f"{key}.{name}", each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [public(key, each) for each in value]
    names = re.sub("[-_]", "", key).lower().split(".")
    is_secret = any(name.removesuffix("s").endswith(ENDINGS) for name in names)
    if not isinstance(value, str):  # class_token=true and num_tokens=16384 are only settings
        is_code = isinstance(value, int) and value > 999 and not key.endswith("tokens")
        return WITHHELD if is_secret and is_code else value
    if REFERENCE.search(value.rpartition("@")[0] or value):  # in a URL, the login ends at the @
        return value
    return WITHHELD if is_secret or "Bearer " in value else without_credentials(value)


def public_override(override: str) -> str:
    """Return an argument of the command as it may be written down."""
    key = override.partition("=")[0]
    value = OverridesParser.create().parse_override(override).value()
    return override if public(key, value) == value else f"{key}={public(key, value)}"


def find_secrets(cfg: DictConfig, links: list[list[str]]) -> dict[str, Any]:
    """Add the secrets of `cfg`, which still has its ${...}, to KNOWN, and return their keys.

    `private` lists the keys that hold a secret, read the environment, or refer to one that does.
    `references` has them as they were written, which is how they are saved.
    """
    written, values = flatten(OmegaConf.to_container(cfg)), flatten(plain(cfg))
    private = {k for k, v in written.items() if "oc.env:" in str(v) or public(k, v) != v}
    while more := {key for key, name in links if overlap([name], private)} - private:
        private |= more
    # A number such as a seed is no secret, and a resumed run must be able to compare it.
    hidden = [k for k in private if k.startswith("data.") or not isinstance(values[k], int | float)]
    KNOWN.update(str(values[key]) for key in hidden)
    KNOWN.update(os.getenv(name, "") for name in re.findall(r"oc\.env:(\w+)", str(written)))
    return {"private": sorted(private), "references": packed({key: written[key] for key in hidden})}


def references_after(cfg: DictConfig, merged: Tree) -> str:
    """Return `given.references` for `merged`, which is `cfg` with keys from a checkpoint."""
    values = flatten(merged)
    inherited = {key: value for key, value in values.items() if "${" in str(value)}
    own = {key: value for key, value in json.loads(cfg.given.references).items() if key in values}
    return packed(inherited | own)


def packed(references: dict[str, Any]) -> str:
    """Return them as JSON that has no $, which OmegaConf would resolve."""
    return json.dumps(references).replace("$", r"\u0024")


def for_saving(cfg: DictConfig, tree: Tree | None = None) -> Tree:
    """Return `cfg` as it may be written down, or else `tree`, an earlier configuration."""
    references = json.loads(cfg.given.references)

    def saved(key: str, value: Any) -> Any:
        if isinstance(value, dict) and key not in references:
            return {name: saved(f"{key}.{name}", each) for name, each in value.items()}
        return public(key, references.get(key, value))

    return {k: saved(k, value) for k, value in (tree or plain(cfg)).items() if k != "given"}
