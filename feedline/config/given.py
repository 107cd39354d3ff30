"""What the command itself set. `cfg.given` carries it to every rank, and is never saved."""

import json
import re
from collections.abc import Iterable
from typing import Any

from omegaconf import DictConfig, OmegaConf

from feedline.config.nodes import flatten


def record(cfg: DictConfig, overrides: list[str]) -> dict[str, Any]:
    """`cfg` still has its ${...}. A value from the environment is saved as that reference."""
    typed = [override.partition("=")[0].lstrip("+") for override in overrides]
    written = flatten(OmegaConf.to_container(cfg))
    named = {key: referred_to(key, str(value)) for key, value in written.items()}
    outside = {key for key, value in written.items() if "oc.env:" in str(value)}
    while more := {key for key in written.keys() - outside if overlap(named[key], outside)}:
        outside |= more
    # A number such as a seed is no secret, and a resumed run must be able to compare it.
    numbers = {key for key in outside if isinstance(OmegaConf.select(cfg, key), int | float)}
    hidden = [key for key in outside if key not in numbers or key.startswith("data.")]
    return {
        "typed": typed,
        "implied": [key for key in written if key in outside or overlap(named[key], typed)],
        "interpolated": [name for names in named.values() for name in names],
        "references": packed({key: written[key] for key in hidden}),
    }


def referred_to(key: str, value: str) -> list[str]:
    """The keys in its ${...}. Each leading dot there goes one level up from `key`."""
    found = re.findall(r"\$\{(\.*)([\w.]+)[\[}]", value)
    return [".".join([*key.split(".")[: -len(dots)], name]) for dots, name in found]


def overlap(keys: Iterable[str], others: Iterable[str]) -> bool:
    """Whether any of them is one of the others, holds it, or lies inside it."""
    return any(f"{a}.".startswith(f"{b}.") or b.startswith(f"{a}.") for a in keys for b in others)


def packed(references: dict[str, Any]) -> str:
    """As JSON that has no $, which OmegaConf would resolve."""
    return json.dumps(references).replace("$", r"\u0024")
