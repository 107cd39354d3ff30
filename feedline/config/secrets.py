"""What is saved holds no secret, since checkpoints and run folders get shared."""

import json
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from feedline.config.nodes import plain
from feedline.data.urls import without_credentials

# How the name of a secret ends, once it has no capitals, dashes, underscores or plural.
ENDINGS = (
    *("token", "password", "passphrase", "secret", "credential", "auth", "authorization"),
    *("apikey", "accesskey", "secretkey", "privatekey", "accountkey"),
)
REFERENCE = re.compile(r"\$\{[\w.:]+\}$")  # it has no default, which could be the secret
WITHHELD = "???"  # OmegaConf's mark for a value that must be given
KNOWN: set[str] = set()  # the secrets that this process was given, which an error may quote


def public(key: str, value: Any) -> Any:
    """The value as it may be written down."""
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
    """The same for an argument of the command."""
    key, value = (
        override.partition("=")[0],
        OverridesParser.create().parse_override(override).value(),
    )
    return override if public(key, value) == value else f"{key}={public(key, value)}"


def for_saving(cfg: DictConfig, tree: dict[str, Any] | None = None) -> dict[str, Any]:
    """`cfg` as it may be written down; or `tree`, an earlier configuration, treated alike."""
    references = json.loads(cfg.given.references)

    def saved(key: str, value: Any) -> Any:
        if isinstance(value, dict) and key not in references:
            return {name: saved(f"{key}.{name}", each) for name, each in value.items()}
        return public(key, references.get(key, value))

    return {k: saved(k, value) for k, value in (tree or plain(cfg)).items() if k != "given"}
