"""Composes a run's configuration from conf/ and the command line, and checks it."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.utils import to_absolute_path
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from feedline import keys
from feedline.censor import censor_output, censored, remember, without_credentials
from feedline.checkpoints.storage import Checkpoint
from feedline.config import schema
from feedline.config.hints import check_typed_keys, explain
from feedline.config.inherit import inherit
from feedline.config.nodes import CONF, flatten, leaves, leaves_in_conf, plain, selected, updated
from feedline.config.secrets import find_secrets, public_override, remember_secrets, settings_in
from feedline.config.start import last_checkpoint
from feedline.errors import UserError

COMMAND = "FEEDLINE_COMMAND"  # the variable that tells spawned ranks how the run was started
UNSET = "."  # what conf/hydra/settings.yaml gives Hydra's folders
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
    """Call `main` with conf/`name`.yaml and the command line; with -m, once for each sweep job."""
    if sys.version_info >= (3, 14):  # its argparse rejects one of Hydra 1.3's help texts
        argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    sys.argv[1:] = map(quote_text, sys.argv[1:])
    remember_secrets([*os.environ.items(), *settings_in(sys.argv[1:])])
    censor_output()
    flags = get_args_parser().parse_args()
    if flags.cfg or flags.info or flags.help:  # these print the files' values, and run nothing
        remember_secrets(leaves_in_conf(filter(None, [flags.config_dir])))
    os.environ["HYDRA_FULL_ERROR"] = "1"  # it then raises its errors, and prints no advice
    try:
        hydra.main(str(CONF), name, version_base="1.3")(main)()
    except (HydraException, OmegaConfBaseException) as error:
        sys.exit(censored(f"Error: {explain(error)}"))
    except OSError as error:  # Hydra makes its output folder before `main` starts
        sys.exit(censored(f"Error: {error}"))


def sweeps() -> bool:
    """Return whether the command asks for a sweep."""
    return bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(sys.argv))


def compose(*arguments: str) -> DictConfig:
    """Return what train.py would make of these arguments, for scripts and tests."""
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        cfg = hydra.compose("config", list(map(quote_text, arguments)), return_hydra_config=True)
    HydraConfig.instance().set_config(cfg)
    return checked(OmegaConf.masked_copy(cfg, [str(key) for key in cfg if key != "hydra"]))[0]


def quote_text(argument: str) -> str:
    """Quote an argument's value if it is a path or a column. Hydra's grammar has no ~, ( or é."""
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
    """Remove the quotes that `quote_text` would put back."""
    bare = re.sub(r"='(.*)'$", r"=\1", override)
    return bare if quote_text(bare) == override else override


def checked(cfg: DictConfig) -> tuple[DictConfig, Checkpoint | None]:
    """Check Hydra's configuration. Return it, and the checkpoint that it continues, if any.

    The result is read-only, has absolute paths, and has no ${...}, which a rank could not resolve.
    It must run under Hydra. It also records the secrets, and puts the command in the environment.
    """
    hydra_cfg = HydraConfig.get()
    overrides: Any = OmegaConf.to_container(hydra_cfg.overrides.task)  # with each ${...} as typed
    try:
        if missing := sorted(OmegaConf.missing_keys(cfg)):
            raise UserError(f"{missing[0]} is not set. Add {missing[0]}=... to the command.")
        cfg = DictConfig(plain(cfg) | {"given": record_given(cfg, overrides)})
    except OmegaConfBaseException as error:
        raise UserError(str(error)) from error
    choices = {k: v for k, v in hydra_cfg.runtime.choices.items() if not re.search("[/@]", k)}
    if choices["model"] == "segmenter":
        choices["model"], cfg.model = chosen_segmenter(cfg)
    try:
        keys.check(schema.Train, plain(cfg))
    except UserError:  # its message quotes the value, which may be the wrong variable's
        for key, value in leaves(selected(plain(cfg), cfg.given.private, ())):
            remember(key, value, secret=True)
        raise

    changes = absolute_paths(cfg) | {"loader.name": choices["loader"], "choices": choices}
    if hydra_cfg.mode == RunMode.MULTIRUN or hydra_cfg.run.dir != UNSET:  # see feedline/jobs.py
        changes["run_dir"] = hydra_cfg.runtime.output_dir
    folders = [each.path for each in hydra_cfg.runtime.config_sources if each.schema == "file"]
    if own := [folder for folder in folders if Path(folder) != CONF]:  # from --config-dir
        changes["conf_dirs"] = own
    cfg = updated(cfg, changes)
    note_command(cfg, overrides)

    script = hydra_cfg.job.config_name
    if script != "config" and cfg.mode != "train":
        raise UserError(f"mode={cfg.mode} is for train.py, not {script}.py.")
    if script == "bench" and "loader" in cfg.given.typed:
        raise UserError(f"bench.py does not read loader. Type loaders={cfg.loader.name}.")

    cfg = updated(cfg, implied_folder(cfg))
    # A run that continues takes its keys now, since they include `nproc` and `device`.
    last = last_checkpoint(cfg) if script == "config" else None
    cfg = inherit(cfg, "resume", last) if last else cfg
    check_typed_keys(cfg, overrides)
    return cfg, last


def record_given(cfg: DictConfig, overrides: list[str]) -> dict[str, Any]:
    """Return `cfg.given`, the unsaved record of what the command set. Also record its secrets."""
    written = flatten(OmegaConf.to_container(cfg))
    pairs = [[key, name] for key, value in written.items() for name in referred_to(key, str(value))]
    return {
        "typed": [override.partition("=")[0].lstrip("+") for override in overrides],
        "interpolations": pairs,  # each is a key, and one that its ${...} refers to
        **find_secrets(cfg, pairs),
    }


def referred_to(key: str, value: str) -> list[str]:
    """Return the keys in a value's ${...}. Each leading dot there goes one level up from `key`."""
    found = re.findall(r"\$\{(?:oc\.select:)?(\.*)([\w.-]+)[\[,}]", value)
    return [".".join([*key.split(".")[: -len(dots)], name]) for dots, name in found]


def implied_folder(cfg: DictConfig) -> dict[str, Any]:
    """Return the keys of data=folder if the command has only a data.root, which is no demo's."""
    typed = set(cfg.given.typed)
    if cfg.choices.data != "demo" or "data.root" not in typed or typed & {"data", "data._target_"}:
        return {}
    folder = OmegaConf.merge(plain(cfg), {"data": OmegaConf.load(CONF / "data/folder.yaml")})
    changes = flatten(plain(folder.data), "data.") | {"choices.data": "folder"}
    return {key: value for key, value in changes.items() if key not in typed}


def chosen_segmenter(cfg: DictConfig) -> tuple[str, Any]:
    """Return the option that model=segmenter stands for, and its keys. Its file has the rule."""
    from feedline.data.sources.with_masks import DEMO  # here: other runs do not need that source

    given = {key: value for key, value in plain(cfg.model).items() if value is not None}
    is_demo = cfg.data.root == str(DEMO) and not given.keys() & {"decoder", "encoder"}
    option = "lraspp" if is_demo or given.keys() & {"_target_", "name"} else "unet"
    return option, OmegaConf.merge(OmegaConf.load(CONF / f"model/{option}.yaml"), given)


def absolute_paths(cfg: DictConfig) -> dict[str, Any]:
    """Return the keys of PATHS that are set, made absolute. Refuse a URL that has credentials."""
    paths = {key: str(path) for key in PATHS if (path := OmegaConf.select(cfg, key)) is not None}
    if any(without_credentials(path) != path for path in paths.values()):
        raise UserError(
            "This URL has a password or a query, which would be saved with the run. Give the "
            "credentials through the environment, such as AWS_ACCESS_KEY_ID or HF_TOKEN."
        )
    return {
        key: path.rstrip("/") if "://" in path else to_absolute_path(os.path.expanduser(path))
        for key, path in paths.items()
    }


def note_command(cfg: DictConfig, arguments: list[str]) -> None:
    """Put the command, without its secrets, in the environment, for command.txt and the report."""
    typed = [unquoted(public_override(a)) for a in arguments if not a.startswith("run_dir=")]
    folders = [f"--config-dir={folder}" for folder in cfg.get("conf_dirs", [])]
    program = os.environ.get("FEEDLINE_PROGRAM", "python train.py").split()
    os.environ[COMMAND] = shlex.join([*program, *folders, *typed])
