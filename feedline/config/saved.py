"""Checks the settings of a checkpoint, which may have come from anyone.

A checkpoint is data. It may choose among the code that conf/ or the command names for the same
purpose, and it can name no other.
"""

import json
import re
import shlex
from collections.abc import Container
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from feedline.censor import WITHHELD
from feedline.config.nodes import Tree, flatten, is_under, leaves, leaves_in_conf, plain
from feedline.errors import UserError

DECODING = "data.max_side", "data.background", "data.max_value"
# The keys that describe a model and its input.
TRAINED_MODEL = "model", "task", "image_size", "val_image_size", "augment", *DECODING
TRUST = "task.trust"  # it lets a teacher's checkpoint call code, so it is checked like a `_target_`


class Untrusted(UserError):
    """A checkpoint has settings that the user must repeat. `targets` is the code among them."""

    targets: list[str]


def trusted(settings: Tree, cfg: DictConfig, path: Path | str, also: Container[str] = ()) -> None:
    """Raise `Untrusted` unless `settings`, from the checkpoint at `path`, are safe to use.

    They may call the code that conf/, `cfg` or `also` names.
    """
    new = set(leaves(settings)) - set(leaves(plain(cfg)))
    code = {(key, value) for key, value in new if is_key_of_code(key) and value not in also}
    private = {(key, value) for key, value in new if "${" in value or value == WITHHELD}
    if code or private:
        in_conf = set(leaves_in_conf(cfg.get("conf_dirs", [])))
        code -= in_conf
        # A reference in conf/ that has a default, as for a cache's folder, is to no secret.
        private -= {(key, value) for key, value in in_conf if re.match(r"\$\{oc.env:\w+,", value)}
    if not (code or private):
        return

    lines = []
    if code:
        lines.append(
            f"{path} asks for {as_text(code)}, which neither conf/ nor the command names. A "
            "checkpoint cannot choose what code runs."
        )
    if private:
        lines.append(
            f"{path} has {as_text(private)}. Nothing in a checkpoint is interpolated, and it keeps "
            "no secret."
        )
    overrides = overrides_for({key for key, _ in code | private}, settings)
    lines.append(f"If you trust that, add this to the command: {' '.join(overrides)}")
    targets = sorted({value for _, value in code})
    if targets:
        lines.append(f"In Python, pass trust={targets} to feedline.load.")
    error = Untrusted("\n".join(lines))
    error.targets = targets
    raise error


def is_key_of_code(key: str) -> bool:
    return key.endswith("._target_") or is_under(key, [TRUST])


def as_text(pairs: set[tuple[str, str]]) -> str:
    return ", ".join(f"{key}={value}" for key, value in sorted(pairs))


def overrides_for(keys: set[str], settings: Tree) -> list[str]:
    """Return the arguments that repeat these keys. One inside a list needs the whole list."""
    return [
        override_for(name, value)
        for name, value in flatten(settings).items()
        if name in keys or (isinstance(value, list) and any(is_under(key, [name]) for key in keys))
    ]


def override_for(key: str, value: Any) -> str:
    """Return the argument that sets a key, quoted for a shell."""
    return shlex.quote(f"++{key}={as_typed(value)}")


def as_typed(value: Any) -> str:
    """Write a value in the grammar of Hydra's command line."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{as_typed(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(as_typed, value)) + "]"
    if value == WITHHELD:
        return "VALUE"
    needs_no_quotes = re.fullmatch(r"[A-Za-z_]\w*(\.\w+)+|\$\{[\w.:]+\}", str(value))
    return value if needs_no_quotes else json.dumps(value, ensure_ascii=False, default=str)
