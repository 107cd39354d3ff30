"""What the command itself set. `cfg.given` carries it to every rank, and is never saved."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any

from omegaconf import DictConfig, OmegaConf

from feedline.config.nodes import flatten, plain
from feedline.config.secrets import KNOWN, public


def record(cfg: DictConfig, overrides: list[str]) -> dict[str, Any]:
    """`cfg` still has its ${...}. A private key is saved as it was written, less any secret."""
    written, values = flatten(OmegaConf.to_container(cfg)), flatten(plain(cfg))
    links = [[key, name] for key, value in written.items() for name in referred_to(key, str(value))]
    private = {k for k, v in written.items() if "oc.env:" in str(v) or public(k, v) != v}
    while more := {key for key, name in links if overlap([name], private)} - private:
        private |= more
    # A number such as a seed is no secret, and a resumed run must be able to compare it.
    hidden = [k for k in private if k.startswith("data.") or not isinstance(values[k], int | float)]
    KNOWN.update(str(values[key]) for key in hidden)
    KNOWN.update(os.getenv(name, "") for name in re.findall(r"oc\.env:(\w+)", str(written)))
    return {
        "typed": [override.partition("=")[0].lstrip("+") for override in overrides],
        "links": links,  # each is a key, and one that its ${...} refers to
        "private": sorted(private),
        "references": packed({key: written[key] for key in hidden}),
    }


def referred_to(key: str, value: str) -> list[str]:
    """The keys in its ${...}. Each leading dot there goes one level up from `key`."""
    found = re.findall(r"\$\{(?:oc\.select:)?(\.*)([\w.-]+)[\[,}]", value)
    return [".".join([*key.split(".")[: -len(dots)], name]) for dots, name in found]


def overlap(keys: Iterable[str], others: Iterable[str]) -> bool:
    """Whether any of them is one of the others, holds it, or lies inside it."""
    return any(f"{a}.".startswith(f"{b}.") or b.startswith(f"{a}.") for a in keys for b in others)


def packed(references: dict[str, Any]) -> str:
    """As JSON that has no $, which OmegaConf would resolve."""
    return json.dumps(references).replace("$", r"\u0024")
