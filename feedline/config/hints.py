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
from feedline.config.secrets import public
from feedline.data.urls import without_credentials
from feedline.errors import UserError

READ_IN_MODES = {"predict": ("predict", "eval"), "export": ("export",)}


def explain(error: Exception) -> str:
    """For what Hydra could not parse or compose."""
    if bare := [word for word in sys.argv[1:2] if get_close_matches(word, ["doctor"], cutoff=0.7)]:
        return f"{bare[0]} is not a command. Did you mean `feedline doctor`?"
    if not (unknown := re.match(r"Could not override '([\w.-]+)'\.\nTo append", str(error))):
        return without_secrets(str(error).strip())
    key, (group, _, name) = unknown[1], unknown[1].partition(".")
    files = sorted((HOME / "conf" / group).glob("*.yaml"))
    if owners := [f"{group}={f.stem}" for f in files if re.search(f"(?m)^{name}:", f.read_text())]:
        return f"{key} belongs to {' and '.join(owners)}. Choose that too."
    if likely := namesakes(key) or get_close_matches(key, known_keys(), cutoff=0.75):
        return f"There is no key {key}. Did you mean {' or '.join(likely)}?"
    return f"There is no key {key}. To add one, for a _target_ or your own code, type +{key}=..."


def without_secrets(message: str) -> str:
    """Hydra's messages quote the command, which it may have failed to parse."""
    for key, _, value in (word.partition("=") for word in sys.argv[1:]):
        if value and (hidden := public(key, value)) != value:
            message = message.replace(value, hidden)
    return without_credentials(message)


def known_keys() -> list[str]:
    return sorted({key for key, _ in leaves_in_conf(DictConfig({})) if "defaults" not in key})


def namesakes(key: str) -> list[str]:
    name = key.rpartition(".")[2]
    return [other for other in known_keys() if other != key and other.rpartition(".")[2] == name]


def check_read(cfg: DictConfig, unknown: list[str]) -> None:
    referred_to = [name for _, name in cfg.given.links]
    for key in cfg.given.typed:
        section, _, name = key.partition(".")
        if overlap([key], referred_to):
            continue
        if section == "schedule" and name in schema.Schedule.model_fields and cfg.mode == "train":
            check_schedule(cfg, key)
        elif section in READ_IN_MODES and name and key not in known_keys():
            unknown.append(key)
        elif section in READ_IN_MODES and cfg.mode not in READ_IN_MODES[section]:
            raise UserError(f"Nothing reads {key} with mode={cfg.mode}. Add mode={section}.")
        elif key in schema.READ_BY_REFERENCE and not is_in_code(key):
            raise unread(key)
    for key in unknown:
        if overlap([key], referred_to) or is_in_code(key):
            continue
        if likely := namesakes(key):
            raise UserError(f"Nothing reads {key}. Did you mean {' or '.join(likely)}?")
        print(f"Warning: no code seems to read the key {key}.", file=sys.stderr)


def check_schedule(cfg: DictConfig, key: str) -> None:
    if cfg.scheduler:
        raise UserError(f"scheduler replaces schedule, so nothing reads {key}. Leave it out.")
    # A sweep over the decay gives these keys to all its jobs.
    is_idle = cfg.schedule.decay != "step" and "schedule.decay" not in cfg.given.typed
    if is_idle and key.startswith("schedule.step_"):
        raise UserError(f"Nothing reads {key} without schedule.decay=step. Add that.")


def unread(key: str) -> UserError:
    return UserError(f"Nothing reads {key} with this task and these crops. Leave it out.")


def is_in_code(key: str) -> bool:
    """Whether the script or the package spells it out, as in cfg.a.b, cfg["a"] or cfg.get("a")."""
    parent, name = f"cfg.{key}".split(".")[-2:]
    reading = rf"""(?<!")\b{parent}(\.|\[["']|\.get\(["']){re.escape(name)}\b"""
    folders = PACKAGE, HOME / "data", HOME / "models"
    files = [*Path(sys.argv[0]).parent.glob("*.py"), *(f for d in folders for f in d.rglob("*.py"))]
    others = (file for file in files if file != Path(__file__))
    return any(re.search(reading, file.read_text(errors="replace")) for file in others)
