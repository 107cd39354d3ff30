"""What is saved holds no secret, since checkpoints and run folders get shared."""

import json
import re
from typing import Any

from omegaconf import DictConfig

from feedline.config.nodes import plain

URL = re.compile(r"(\w+://)(?:[^/\s?]*@|[^/\s:@]*:(?!\d+/)[^\s@?]*@)?([^\s?'\"]*)(?:\?[^\s'\"]*)?")
SECRET_KEY = "(?i:token|password|secret|(?:api|access|secret)_?key|authorization)"
WITHHELD = "???"  # OmegaConf's mark for a value that must be given


def without_credentials(text: str) -> str:
    """Each URL in it loses its user, its password and its query, which may be a signature."""
    return URL.sub(r"\1\2", text)


def without_secret_values(override: str) -> str:
    return re.sub(
        rf"({SECRET_KEY}[=:]\s*)(?!'?\$|true|false|null)('[^']*'|[^,}}]+)", r"\1???", override
    )


def for_saving(cfg: DictConfig, tree: dict[str, Any] | None = None) -> dict[str, Any]:
    """`cfg` as it may be written down; or `tree`, an earlier configuration, treated alike."""
    references = json.loads(cfg.given.references)

    def hidden(key: str, value: Any) -> Any:
        if key in references:
            return references[key]
        if isinstance(value, dict):
            return {name: hidden(f"{key}.{name}", each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [hidden(key, each) for each in value]
        if not isinstance(value, str) or "${" in value:
            return value
        return WITHHELD if re.search(f"{SECRET_KEY}$", key) else without_credentials(value)

    return {k: hidden(k, value) for k, value in (tree or plain(cfg)).items() if k != "given"}
