"""Names a key that is unknown, or that nothing reads, with the one that was probably meant."""

import re
import sys
from difflib import get_close_matches
from pathlib import Path

from omegaconf import DictConfig

from feedline import HOME, PACKAGE
from feedline.config import schema
from feedline.config.given import overlap
from feedline.config.saved import leaves_in_conf
from feedline.errors import UserError


def explain(error: Exception) -> str:
    """For what Hydra could not parse or compose."""
    if bare := [word for word in sys.argv[1:2] if get_close_matches(word, ["doctor"], cutoff=0.7)]:
        return f"{bare[0]} is not a command. Did you mean `feedline doctor`?"
    if not (unknown := re.match(r"Could not override '([\w.]+)'\.\nTo append", str(error))):
        return str(error).strip()
    key, (group, _, name) = unknown[1], unknown[1].partition(".")
    files = sorted((HOME / "conf" / group).glob("*.yaml"))
    if owners := [f"{group}={f.stem}" for f in files if re.search(f"(?m)^{name}:", f.read_text())]:
        return f"{key} belongs to {' and '.join(owners)}. Choose that too."
    if likely := namesakes(key) or get_close_matches(key, known_keys(), cutoff=0.75):
        return f"There is no key {key}. Did you mean {' or '.join(likely)}?"
    return f"There is no key {key}. To add one, for a _target_ or your own code, type +{key}=..."


def known_keys() -> list[str]:
    return sorted({key for key, _ in leaves_in_conf(DictConfig({})) if "defaults" not in key})


def namesakes(key: str) -> list[str]:
    name = key.rpartition(".")[2]
    return [other for other in known_keys() if other != key and other.rpartition(".")[2] == name]


def check_read(cfg: DictConfig, doubtful: list[str]) -> None:
    """A key counts as read if another refers to it, or the script or the package spells it out."""
    script = Path(sys.argv[0])
    folders = PACKAGE, HOME / "data", HOME / "models"
    files = [*script.parent.glob("*.py"), *(f for folder in folders for f in folder.rglob("*.py"))]
    code = "".join(file.read_text(errors="replace") for file in files if file != Path(__file__))
    for key in doubtful:
        parent, name = f"cfg.{key}".split(".")[-2:]
        reading = rf"""(?<!")\b{parent}(\.|\[["']|\.get\(["']){re.escape(name)}\b"""
        if overlap([key], cfg.given.interpolated) or re.search(reading, code):
            continue
        if key in schema.NOT_ALWAYS_READ:
            raise UserError(f"Nothing reads {key} with this task and these crops. Leave it out.")
        if likely := namesakes(key):
            raise UserError(f"Nothing reads {key}. Did you mean {' or '.join(likely)}?")
        print(f"Warning: no code seems to read the key {key}.", file=sys.stderr)
