"""From the command line to a checked configuration, and from its nodes to objects."""

import argparse
import inspect
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from feedline import HOME
from feedline.errors import UserError

CONF = HOME / "conf"
CHOICES: dict[str, tuple[Any, ...]] = {
    "mode": ("train", "eval", "predict", "export", "check"),
    "device": ("auto", "cuda", "cpu"),
    "backend": ("auto", "gloo"),
    "precision": ("auto", "bf16", "fp16", "fp32"),
    "compile": (False, True),
    "cuda_graph": ("auto", False, True),
    "channels_last": (False, True),
    "profile": (False, True),
    "deterministic": (False, True),
    "decay_norms_and_biases": (False, True),
    "freeze_backbone": (False, True),
    "sync_batchnorm": (False, True),
    "augment.trivial": (False, True),
    "augment.interpolation": (None, "bilinear", "bicubic"),
    "start_method": (None, "fork", "forkserver", "spawn"),
    "schedule.decay": ("cosine", "step"),
    "data.on_error": ("raise", "skip"),
}
NUMBERS: dict[str, tuple[type, float, float]] = {  # the kind, the least and the most
    "epochs": (int, 1, math.inf),
    "max_steps": (int, 1, math.inf),
    "batch_size": (int, 1, math.inf),
    "accumulate": (int, 1, math.inf),
    "image_size": (int, 1, 8192),
    "val_image_size": (int, 1, 8192),
    "data.image_size": (int, 1, 8192),
    "seed": (int, 0, 2**63),
    "nproc": (int, 1, 256),
    "log_every": (int, 1, math.inf),
    "checkpoint_every": (int, 1, math.inf),
    "label_smoothing": (float, 0, 1),
    "clip_grad": (float, 1e-12, math.inf),
    "ema_decay": (float, 0, 0.9999999),
    "augment.pad": (int, 0, 256),
    "augment.erase": (float, 0, 1),
    "augment.mixup": (float, 0, 1000),
    "augment.cutmix": (float, 0, 1000),
    "optim.lr": (float, 0, math.inf),
    "schedule.warmup_epochs": (float, 0, math.inf),
    "schedule.step_epochs": (float, 1e-6, math.inf),
    "schedule.step_factor": (float, 0, 1),
}
OPTIONAL = (
    "max_steps",
    "nproc",
    "clip_grad",
    "ema_decay",
    "image_size",
    "val_image_size",
    "data.image_size",
)
LOADER_NUMBERS: dict[str, tuple[type, float, float]] = {  # for the loaders that have them
    "workers": (int, 0, 1024),
    "streams": (int, 1, 32),
    "budget_gb": (float, 0, math.inf),
    "max_side": (int, 1, math.inf),
    "seconds": (float, 0, math.inf),
}
PATHS = (
    "run_dir",
    "weights",
    "data.root",
    "data.classes",
    "data.val_labels",
    "augment.model.weights",
    "model.pretrained_cfg_overlay.file",
    "out",
)


def with_hydra(main: Callable[[DictConfig], None], name: str) -> None:
    """Call `main` with conf/`name`.yaml and the command line; with -m, once for each job."""
    if sys.version_info >= (3, 14):  # its argparse rejects one of Hydra 1.3's help texts
        argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    sys.argv[1:] = map(quote_path, sys.argv[1:])
    hydra.main(str(CONF), name, version_base="1.3")(main)()


def compose(*arguments: str) -> DictConfig:
    """The configuration that train.py would have with these arguments, for scripts and tests."""
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        cfg = hydra.compose("config", list(map(quote_path, arguments)), return_hydra_config=True)
    HydraConfig.instance().set_config(cfg)
    return resolve(OmegaConf.masked_copy(cfg, [str(key) for key in cfg if key != "hydra"]))


def quote_path(argument: str) -> str:
    """Let a path be typed as it is. Hydra's grammar has no ~, brackets or accented letters."""
    key, _, value = argument.partition("=")
    sweeping = "," in value and {"-m", "--multirun"} & set(sys.argv)
    if key.lstrip("+") not in PATHS or sweeping or re.match(r"""['"]|null$|$""", value):
        return argument
    return "{}='{}'".format(key, value.replace("'", r"\'"))


def resolve(cfg: DictConfig) -> DictConfig:
    """A checked copy with no interpolations, which a spawned rank could not resolve."""
    if missing := sorted(OmegaConf.missing_keys(cfg)):
        raise UserError(f"{missing[0]} is not set. Add {missing[0]}=... to the command.")
    try:
        cfg = DictConfig(plain(cfg))
    except OmegaConfBaseException as error:
        raise UserError(str(error)) from error
    for key in PATHS:
        if (path := OmegaConf.select(cfg, key)) is not None:
            OmegaConf.update(cfg, key, str(Path(str(path)).expanduser().absolute()))
    job = HydraConfig.get()
    cfg.loader.name = job.runtime.choices["loader"]
    if job.mode == RunMode.MULTIRUN and cfg.run_dir:
        cfg.run_dir = str(Path(cfg.run_dir, str(job.job.num)))
    check(cfg)
    return cfg


def check(cfg: DictConfig) -> None:
    for key, choices in CHOICES.items():
        if (value := OmegaConf.select(cfg, key)) not in choices:
            listed = ", ".join("null" if c is None else str(c).lower() for c in choices)
            raise UserError(f"{key}={value} is not one of: {listed}.")
    for key, rule in NUMBERS.items():
        if (value := OmegaConf.select(cfg, key)) is not None or key not in OPTIONAL:
            check_number(key, value, *rule)
    if cfg.data.max_side not in (None, "auto"):
        check_number("data.max_side", cfg.data.max_side, int, 1)
    check_loader(cfg.loader)


def check_loader(loader: DictConfig) -> None:
    for key, rule in LOADER_NUMBERS.items():
        if loader.get(key) is not None:
            check_number(f"loader.{key}", loader[key], *rule)


def check_number(key: str, value: Any, kind: type, least: float, most: float = math.inf) -> None:
    if type(value) not in (int, kind) or not least <= value <= most:
        noun = "a whole number" if kind is int else "a number"
        limits = f"at least {least}" + (f" and at most {most}" if most < math.inf else "")
        raise UserError(f"{key}={value}: it must be {noun}, {limits}.")


def loader_names() -> list[str]:
    return sorted(path.stem for path in (CONF / "loader").glob("*.yaml"))


def loader_named(entry: Any, cfg: DictConfig, others: dict[str, Any] | None = None) -> DictConfig:
    """What loader=NAME would give. `entry` is the name, or has `name` and keys to change."""
    changes = plain(entry) if isinstance(entry, DictConfig) else {"name": entry}
    name, others = changes.get("name"), others or {}
    if name not in (names := [*others, *loader_names()]):
        raise UserError(f"There is no loader named {name}. There are: {', '.join(names)}.")
    node = others.get(name) or OmegaConf.load(CONF / "loader" / f"{name}.yaml")
    inside = DictConfig(plain(cfg) | {"loader": node})  # it may refer to other keys
    loader = DictConfig(plain(inside.loader) | changes)
    check_loader(loader)
    return loader


def has_cache(loader: DictConfig) -> bool:
    return "budget_gb" in loader


def plain(node: DictConfig) -> Any:
    return OmegaConf.to_container(node, resolve=True)


def build(node: DictConfig, *args: Any, without: tuple[str, ...] = (), **kwargs: Any) -> Any:
    """Call the node's `_target_` with its other keys, less those in `without`, as arguments.

    Unlike hydra.utils.instantiate, this lets the target's own errors through unwrapped.
    """
    options = {key: value for key, value in plain(node).items() if key not in without} | kwargs
    hydra.utils.log.disabled = True  # it would print the error below a second time
    try:
        target = hydra.utils.get_object(options.pop("_target_"))
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot import _target_={node._target_}: {error}") from error
    try:
        inspect.signature(target).bind(*args, **options)
    except TypeError as error:
        raise UserError(f"{node._target_} {error}. Check the keys given to it.") from error
    return target(*args, **options)
