"""From the command line and conf/ to a configuration that has been checked."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from feedline import keys
from feedline.checkpoint import Checkpoint
from feedline.config import schema
from feedline.config.nodes import CONF, plain, typed_keys, updated
from feedline.config.origin import last_checkpoint
from feedline.errors import UserError
from feedline.files import is_filled
from feedline.logs import log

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
    try:  # now, since Hydra prints a sweep's arguments and saves them
        for argument in sys.argv[1:]:
            refuse_credentials(argument if argument.lstrip("+").startswith("data.root") else "")
    except UserError as error:
        sys.exit(f"Error: {error}")
    sys.argv[1:] = map(quote_text, sys.argv[1:])
    hydra.main(str(CONF), name, version_base="1.3")(main)()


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
    sweeping = "," in value and {"-m", "--multirun"} & set(sys.argv)
    is_text = is_column or key.lstrip("+") in PATHS
    if not is_text or sweeping or re.match(r"""['"]|null$|$""", value):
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


def refuse_credentials(path: str) -> None:
    if re.search(r"://[^/:]*:[^@]*@|https?://[^/]*@|://.*\?", path):
        raise UserError(
            "This URL has a password or a query, which would be saved with the run. Give the "
            "credentials through the environment, such as AWS_ACCESS_KEY_ID or HF_TOKEN."
        )


def checked(cfg: DictConfig, sweep: Any = None) -> tuple[DictConfig, Checkpoint | None]:
    """A read-only copy with absolute paths, and the checkpoint that the command continues, if any.

    The copy has no ${...}, which a rank could not resolve.
    """
    try:
        if missing := sorted(OmegaConf.missing_keys(cfg)):
            raise UserError(f"{missing[0]} is not set. Add {missing[0]}=... to the command.")
        cfg = DictConfig(plain(cfg))
    except OmegaConfBaseException as error:
        raise UserError(str(error)) from error
    job = HydraConfig.get()
    keys.check(schema.Train, plain(cfg))

    changes: dict[str, Any] = {"loader.name": job.runtime.choices["loader"]}
    for key in PATHS:
        if (path := OmegaConf.select(cfg, key)) is not None:
            refuse_credentials(text := str(path))
            if key == "data.root" and "://" in text:
                changes[key] = text.rstrip("/")
            else:
                changes[key] = str(Path(os.path.expanduser(text)).absolute())
    overrides = list(job.overrides.task)
    if sweep:
        changes["run_dir"] = str(sweep.folder(changes.get("run_dir"), job.job.num, overrides))
    folders = [each.path for each in job.runtime.config_sources if each.schema == "file"]
    if own := [folder for folder in folders if Path(folder) != CONF]:  # from --config-dir
        changes["conf_dirs"] = own
    cfg = updated(cfg, changes)
    typed = [unquoted(each) for each in overrides if not each.startswith("run_dir=")]
    program = os.environ.get("FEEDLINE_PROGRAM", "python train.py").split()
    os.environ[COMMAND] = shlex.join([*program, *(f"--config-dir={d}" for d in own), *typed])

    if job.job.config_name != "config":
        if cfg.mode != "train":
            raise UserError(f"mode={cfg.mode} is for train.py, not {job.job.config_name}.py.")
        return cfg, None
    if last := last_checkpoint(cfg):
        from feedline.config.saved import continued

        cfg = continued(cfg, last, overrides, list(job.runtime.choices))
        keys.check(schema.Train, plain(cfg))
    else:
        check_root(cfg, overrides)
    return cfg, last


def check_root(cfg: DictConfig, overrides: list[str]) -> None:
    """The default source draws its images wherever data.root points, even after a typing error."""
    typed = typed_keys(overrides)
    by_default = "data" not in typed and cfg.data._target_.endswith(".demo.splits")
    if by_default and "data.root" in typed and cfg.mode not in ("predict", "export"):
        if not is_filled(Path(cfg.data.root)):
            raise UserError(
                f"data.root={cfg.data.root} holds no data. Check the path, and add data=folder. "
                "To have the demo images drawn there instead, add data=demo."
            )
        if cfg.image_size is None and cfg.mode == "train" and os.environ.get("RANK", "0") == "0":
            log.warning("Without data=folder, the images are cropped to the demo's 32 pixels.")
