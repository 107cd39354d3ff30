"""Refuses a typed key that is unknown or would have no effect, and names the one that was meant."""

import re
import sys
from difflib import get_close_matches

from omegaconf import DictConfig

from feedline.censor import public
from feedline.config import schema
from feedline.config.nodes import CONF, flatten, leaves_in_conf, overlap, plain
from feedline.errors import UserError

READ_IN_MODES = {"predict": ("predict", "eval"), "export": ("export",)}
# These only take effect through a ${...} in the option of a group, such as conf/task/auto.yaml.
READ_BY_REFERENCE = "label_smoothing", "augment.min_area", "augment.val_fraction"
# In any other section, a `_target_` gets the keys, and refuses those that it does not take.
PLAIN_SECTIONS = "schedule", "augment", "predict", "export"


def explain(error: Exception) -> str:
    """Return the message for a command that Hydra could not parse or compose."""
    if bare := [word for word in sys.argv[1:2] if get_close_matches(word, ["doctor"], cutoff=0.7)]:
        return f"{bare[0]} is not a command. Did you mean `feedline doctor`?"
    if not (unknown := re.match(r"Could not override '([\w.-]+)'\.\nTo append", str(error))):
        return str(error).strip()
    key, (group, _, name) = unknown[1], unknown[1].partition(".")
    files = sorted((CONF / group).glob("*.yaml"))
    if owners := [f"{group}={f.stem}" for f in files if re.search(f"(?m)^{name}:", f.read_text())]:
        return f"{key} belongs to {' and '.join(owners)}. Choose that too."
    declared = declared_keys()
    if likely := namesakes(key, declared) or get_close_matches(key, declared, cutoff=0.75):
        return f"There is no key {key}. Did you mean {' or '.join(likely)}?"
    return f"There is no key {key}. To add one, for a _target_ or your own code, type +{key}=..."


def declared_keys() -> list[str]:
    """Return the keys that any file in conf/ declares."""
    return sorted({key for key, _ in leaves_in_conf() if "defaults" not in key})


def namesakes(key: str, others: list[str]) -> list[str]:
    """Return the keys that have the same name in another section, as optim.lr for lr."""
    name = key.rpartition(".")[2]
    return [other for other in others if other != key and other.rpartition(".")[2] == name]


def check_typed_keys(cfg: DictConfig, overrides: list[str]) -> None:
    """Refuse the typed keys that can have no effect. One that a ${...} refers to always has one."""
    referred_to = [name for _, name in cfg.given.interpolations]
    for key, override in zip(cfg.given.typed, overrides):
        section, _, name = key.partition(".")
        if overlap([key], referred_to) or key in cfg.choices:
            continue
        if override.startswith("+"):
            check_added_key(cfg, key, override)
        if section == "schedule" and name in schema.Schedule.model_fields:
            check_schedule_key(cfg, key)
        if section in READ_IN_MODES and cfg.mode not in READ_IN_MODES[section]:
            raise UserError(
                f"Feedline does not read {key} with mode={cfg.mode}. Add mode={section}."
            )
    check_references(cfg)


def check_added_key(cfg: DictConfig, key: str, override: str) -> None:
    """Refuse a +key that has the name of another key of this run, and note any other new one."""
    section, *names = key.split(".")
    if section == "augment" and names and names[0] in schema.Augment.model_fields:
        return
    if section in PLAIN_SECTIONS and names:
        key = f"{section}.{names[0]}"
    elif section in schema.Train.model_fields:
        return
    else:
        key = section  # the keys inside a section of one's own may have any names
    declared = declared_keys()
    if override.startswith("++") and overlap([key], declared):  # it replaces a value
        return
    in_this_run = flatten(plain(cfg))
    if likely := [other for other in namesakes(key, declared) if other in in_this_run]:
        value = public(key, override.partition("=")[2])
        raise UserError(
            f"+{key} adds a key that Feedline does not read. Did you mean {' or '.join(likely)}? "
            f"Then type {likely[0]}={value} in its place.\n"
            "If the key is your own, declare it in conf/config.yaml, and leave out the +."
        )
    print(
        f"Note: {key} is not one of Feedline's keys, so it is left to your code.", file=sys.stderr
    )


def check_schedule_key(cfg: DictConfig, key: str) -> None:
    """Refuse a key of the built-in schedule that this run's schedule does not use."""
    if cfg.mode != "train":
        return
    if cfg.scheduler:
        raise UserError(f"scheduler replaces schedule, so nothing reads {key}. Leave it out.")
    # A sweep over the decay gives these keys to all its jobs.
    is_idle = cfg.schedule.decay != "step" and "schedule.decay" not in cfg.given.typed
    if is_idle and key.startswith("schedule.step_"):
        raise UserError(f"Nothing reads {key} without schedule.decay=step. Add that.")


def check_references(cfg: DictConfig) -> None:
    """Refuse a typed key of READ_BY_REFERENCE if no key of this run refers to it."""
    in_this_run = flatten(plain(cfg))
    referred_to = {name for key, name in cfg.given.interpolations if key in in_this_run}
    for key in READ_BY_REFERENCE:
        if key in cfg.given.typed and not overlap([key], referred_to):
            raise UserError(
                f"Nothing reads {key} with this task and these crops: none of their keys is "
                f"${{{key}}}. Leave it out."
            )
