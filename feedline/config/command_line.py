"""From the command line and conf/ to a configuration that has been checked."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from feedline import keys
from feedline.checkpoints.storage import Checkpoint
from feedline.config import given, schema
from feedline.config.nodes import CONF, plain, updated
from feedline.config.secrets import public_override
from feedline.config.start import last_checkpoint
from feedline.data.urls import without_credentials
from feedline.errors import UserError

COMMAND = "FEEDLINE_COMMAND"  # the variable that tells spawned ranks how the job was started
PATHS = (
    "run_dir",
    "weights",
    "data.root",
    "data.classes",
    "data.val_labels",
    "data.table",
    "augment.model.weights",
    "model.pretrained_cfg_overlay.file",
    "out",
)


def with_hydra(main: Callable[[DictConfig], Any], name: str) -> None:
    """Call `main` with conf/`name`.yaml and the command line; with -m, once for each job."""
    if sys.version_info >= (3, 14):  # its argparse rejects one of Hydra 1.3's help texts
        argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    sys.argv[1:] = map(quote_text, sys.argv[1:])
    os.environ["HYDRA_FULL_ERROR"] = "1"  # it then raises its errors, and prints no advice
    try:
        with import_module("feedline.config.sweep").unrecorded() if sweeps() else nullcontext():
            hydra.main(str(CONF), name, version_base="1.3")(main)()
    except (CompactHydraException, OmegaConfBaseException) as error:
        from feedline.config.hints import explain

        sys.exit(f"Error: {explain(error)}")


def sweeps() -> bool:
    return bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(sys.argv))


def compose(*arguments: str) -> DictConfig:
    """What train.py would make of these arguments, for scripts and tests."""
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        cfg = hydra.compose("config", list(map(quote_text, arguments)), return_hydra_config=True)
    HydraConfig.instance().set_config(cfg)
    return checked(OmegaConf.masked_copy(cfg, [str(key) for key in cfg if key != "hydra"]))[0]


def quote_text(argument: str) -> str:
    """Let paths and column names be typed as they are. Hydra's grammar has no ~, ( or é."""
    key, _, value = argument.partition("=")
    is_column = key.lstrip("+").startswith("data.") and key.endswith("_column")
    is_text = is_column or key.lstrip("+") in (*PATHS, "data.path_prefix")
    if not is_text or ("," in value and sweeps()) or re.match(r"""['"]|null$|false$|$""", value):
        return argument
    if not (is_column and value[0] + value[-1] == "[]"):
        return f"{key}={quoted(value)}"
    if re.search(r"""[\[,]\s*['"\]]""", value):  # the list is empty, or has its quotes
        return argument
    return f"{key}=[{','.join(quoted(name.strip()) for name in value[1:-1].split(','))}]"


def quoted(text: str) -> str:
    return "'{}'".format(text.replace("'", r"\'"))


def unquoted(override: str) -> str:
    """Without the quotes that `quote_text` would put back."""
    bare = re.sub(r"='(.*)'$", r"=\1", override)
    return bare if quote_text(bare) == override else override


def checked(cfg: DictConfig, sweep: Any = None) -> tuple[DictConfig, Checkpoint | None]:
    """A read-only copy with absolute paths, and the checkpoint that the command continues, if any.

    The copy has no ${...}, which a rank could not resolve.
    """
    job = HydraConfig.get()
    overrides: Any = OmegaConf.to_container(job.overrides.task)  # with each ${...} as typed
    try:
        if missing := sorted(OmegaConf.missing_keys(cfg)):
            raise UserError(f"{missing[0]} is not set. Add {missing[0]}=... to the command.")
        cfg = DictConfig(plain(cfg) | {"given": given.record(cfg, overrides)})
    except OmegaConfBaseException as error:
        raise UserError(str(error)) from error
    keys.check(schema.Train, plain(cfg))

    choices = {k: v for k, v in job.runtime.choices.items() if not re.search("[/@]", k)}
    changes = absolute_paths(cfg) | {"loader.name": choices["loader"], "choices": choices}
    if sweep:
        changes["run_dir"] = str(sweep.folder(changes.get("run_dir"), job.job.num, overrides))
    folders = [each.path for each in job.runtime.config_sources if each.schema == "file"]
    if own := [folder for folder in folders if Path(folder) != CONF]:  # from --config-dir
        changes["conf_dirs"] = own
    cfg = updated(cfg, changes)
    note_command(cfg, overrides)

    script, typed = job.job.config_name, cfg.given.typed
    if script != "config" and cfg.mode != "train":
        raise UserError(f"mode={cfg.mode} is for train.py, not {script}.py.")
    if script == "bench" and "loader" in typed:
        raise UserError(f"bench.py does not read loader. Type loaders={cfg.loader.name}.")
    if last := last_checkpoint(cfg) if script == "config" else None:
        from feedline.config.inherit import for_resuming

        cfg = for_resuming(cfg, last)
    elif cfg.choices.data == "demo" and "data.root" in typed and "data" not in typed:
        from feedline.config.inherit import for_own_folder

        cfg = for_own_folder(cfg)
    check_keys_are_read(cfg)
    return cfg, last


def absolute_paths(cfg: DictConfig) -> dict[str, Any]:
    paths = {key: str(path) for key in PATHS if (path := OmegaConf.select(cfg, key)) is not None}
    if any(without_credentials(path) != path for path in paths.values()):
        raise UserError(
            "This URL has a password or a query, which would be saved with the run. Give the "
            "credentials through the environment, such as AWS_ACCESS_KEY_ID or HF_TOKEN."
        )
    return {
        key: path.rstrip("/") if "://" in path else str(Path(os.path.expanduser(path)).absolute())
        for key, path in paths.items()
    }


def note_command(cfg: DictConfig, arguments: list[str]) -> None:
    """For command.txt and the report."""
    typed = [unquoted(public_override(a)) for a in arguments if not a.startswith("run_dir=")]
    folders = [f"--config-dir={folder}" for folder in cfg.get("conf_dirs", [])]
    program = os.environ.get("FEEDLINE_PROGRAM", "python train.py").split()
    os.environ[COMMAND] = shlex.join([*program, *folders, *typed])


def check_keys_are_read(cfg: DictConfig) -> None:
    """A `_target_` refuses an argument that it does not take. This is for all the other keys."""
    unknown = set(cfg) - {*schema.Train.model_fields, *schema.CHECKED_ELSEWHERE}
    for name, section in ("schedule", schema.Schedule), ("augment", schema.Augment):
        unknown |= {f"{name}.{key!s}" for key in cfg[name] if key not in section.model_fields}
    if unknown or given.overlap(cfg.given.typed, schema.NOT_ALWAYS_READ):
        from feedline.config.hints import check_read

        check_read(cfg, sorted(map(str, unknown)))
