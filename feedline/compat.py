"""Everything that keeps an earlier release's names and files working. A fork may ignore it.

`MOVED` is the one table of old names. Importing one of them gives what has taken its place.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

IMAGES = "crops", "decode", "decoded", "jpeg", "kernel", "normalise", "nvjpeg", "resize"
MOVED = {  # within the package. A colon comes between a module and a name in it
    **{f"data.{name}": f"data.images.{name}" for name in IMAGES},
    "data.decode:EXTENSIONS": "data.images.formats:EXTENSIONS",
    "data.sources.once": "files",
    "notes": "logs",
    "modes.tables": "report.tables",
    "modes.check:check_data": "modes.check:run",
    "modes.export:export": "modes.export:run",
    "modes.label": "modes.predict",
    "modes.label:label": "modes.predict:run",
    "runtime.augmentation": "training.augmentation",
    "runtime.auto": "speed.auto",
    "runtime.average": "training.ema",
    "runtime.average:Average": "training.ema:ModelEma",
    "runtime.checkpoint": "checkpoint",
    "runtime.clock": "speed.clock",
    "runtime.config": "config.nodes",
    "runtime.config:build": "config.nodes:instantiate",
    "runtime.config:check_number": "compat:check_number",
    "runtime.config:compose": "compat:compose",
    "runtime.folder": "run.folder",
    "runtime.folder:claim": "compat:claim",
    "runtime.folder:claim_for_results": "compat:claim_for_results",
    "runtime.graph": "training.cuda_graph",
    "runtime.inputs": "training.inputs",
    "runtime.inputs:make_dataset": "compat:make_dataset",
    "runtime.journal": "run.metrics",
    "runtime.journal:Journal": "run.metrics:MetricsWriter",
    "runtime.launch": "launch.launcher",
    "runtime.launch:launch": "compat:launch",
    "runtime.learner": "training.learner",
    "runtime.network": "training.network",
    "runtime.optimizer": "training.optimizer",
    "runtime.process": "launch.rank",
    "runtime.progress": "run.progress",
    "runtime.record": "run.summary",
    "runtime.record:Record": "run.summary:Totals",
    "runtime.resume": "run.resume",
    "runtime.run": "run.tracker",
    "runtime.run:Run": "compat:Run",
    "runtime.schedule": "training.schedule",
    "runtime.scores": "training.scores",
    "runtime.setup": "training.inputs",
    "runtime.setup:assemble": "compat:assemble",
    "runtime.setup:prepare_step": "compat:prepare_step",
    "runtime.setup:warm_up": "training.rehearsal:warm_up",
    "runtime.signals": "launch.signals",
    "runtime.task": "training.tasks",
    "runtime.timing": "speed.timing",
    "runtime.trace": "speed.profiler",
    "data.readers:Found": "data.readers:Reply",
}
NEW_IN_RECIPES = {"head_lr_scale": 1.0, "layer_decay": 1.0}  # as the first release's runs had them


def current(name: str) -> Any:
    return resolve_name(f"feedline.{name}")


def old_attribute(module: str, name: str) -> Any:
    if new := MOVED.get(f"{module}:{name}"):
        return current(new)
    if module in MOVED and not name.startswith("__"):
        return getattr(current(MOVED[module]), name)
    raise AttributeError(f"module 'feedline.{module}' has no attribute {name!r}")


class OldNames:
    """An import hook that answers only for the modules in `MOVED`."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("feedline."):
            return None
        short, real = name.removeprefix("feedline."), PathFinder.find_spec(name, path)
        if real is None and (short in MOVED or short == "runtime"):
            return ModuleSpec(name, self, is_package=short == "runtime")  # type: ignore[arg-type]
        if real and real.loader and any(key.startswith(f"{short}:") for key in MOVED):
            real.loader.create_module = self.create_module  # type: ignore[method-assign]
            return real  # it is still there, but a name in it has changed
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = partial(old_attribute, spec.name.removeprefix("feedline."))
        return module

    def exec_module(self, module: ModuleType) -> None:
        """An old module has no code of its own."""


def install() -> None:
    sys.meta_path.insert(0, OldNames())


def current_targets(tree: Any) -> Any:
    """A configuration with today's name in each `_target_`."""
    if not isinstance(tree, dict):
        return tree
    tree = {key: current_targets(value) for key, value in tree.items()}
    if isinstance(target := tree.get("_target_"), str) and target.startswith("feedline."):
        module, _, name = target.removeprefix("feedline.").rpartition(".")
        new = MOVED.get(f"{module}:{name}") or f"{MOVED.get(module, module)}:{name}"
        tree["_target_"] = f"feedline.{new.replace(':', '.')}".replace("..", ".")
    return tree


def upgrade(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint as this release would have written it."""
    config = current_targets(checkpoint["config"])
    if checkpoint["format"] == 1:  # these settings give the files and the pixels that it had
        old = {"max_side": None, "background": None, "max_value": None, "max_skipped": 1.0}
        config["data"] = old | config["data"]
        if config["data"]["_target_"] == "feedline.data.sources.folder.splits":
            config["data"]["listing"] = 1
        config |= {"balance": None, "monitor": None} | NEW_IN_RECIPES
        off = {"jitter": 0.0, "gray": 0.0, "rotate": 0.0, "vflip": 0.0, "blur": 0.0}
        config["augment"] |= off | {"quarter_turns": False, "transform": None}
        config["augment"]["min_area"] = config["augment"]["train"].get("scale", [0.08])[0]
    return {"data": None} | checkpoint | {"config": config}


# The first release's train.py, bench.py and pack.py run on the functions below. They could change
# their configuration, and left the process group and the DDP wrapper to the package.


def writable(cfg: Any) -> Any:
    return type(cfg)(current("config.nodes:plain")(cfg))


def compose(*arguments: str) -> Any:
    return writable(current("config.command_line:compose")(*arguments))


def resolve_in_place(cfg: Any) -> None:
    cfg.update(current("config.nodes:plain")(current("config.resolve:resolve")(cfg)))


def launch(entry: Callable[..., None], name: str) -> None:
    current("launch.launcher:launch")(partial(with_writable, entry), ddp_setup, name)


def with_writable(entry: Callable[..., None], cfg: Any, device: Any) -> None:
    entry(writable(cfg), device)


def ddp_setup(cfg: Any, store: Any, rank: int, world_size: int) -> None:
    nccl = current("launch.rank:usable_gpus")(cfg) and cfg.backend == "auto"
    import_module("torch.distributed").init_process_group(
        "cpu:gloo,cuda:nccl" if nccl else "gloo", store=store, rank=rank, world_size=world_size
    )


def claim(cfg: Any) -> Any:
    cfg.update(current("config.resolve:run_folder")(cfg))
    return current("run.folder:claim")(cfg)


def claim_for_results(cfg: Any) -> Any:
    cfg.update(current("config.resolve:run_folder")(cfg))
    return current("run.folder:claim_for_results")(cfg)


def make_dataset(cfg: Any) -> Any:
    resolve_in_place(cfg)
    return current("training.inputs:make_dataset")(cfg)


def assemble(cfg: Any, device: Any) -> tuple[Any, Any, Any]:
    from contextlib import nullcontext

    import torch

    from feedline import world

    dataset, training = make_dataset(cfg), cfg.mode == "train"
    plan = current("training.inputs:make_plan")(cfg, dataset, world.rank(), world.size())
    learner = current("training.setup:make_learner")(cfg, dataset, plan, device)
    if ddp := training and world.in_group():
        wrapper = torch.nn.parallel.DistributedDataParallel
        learner.model = wrapper(learner.model, gradient_as_bucket_view=True)
    if training and cfg.compile:
        learner.model = torch.compile(learner.model)
    learner.average, learner.state = learner.ema, learner.state_dict
    learner.restore = learner.load_state_dict
    learner.rehearsal = partial(current("training.rehearsal:rehearsal"), learner)
    learner.all_reduce = lambda on: nullcontext() if on or not ddp else learner.model.no_sync()
    return dataset, plan, learner


def prepare_step(learner: Any, train_step: Any) -> Any:
    learner.take_step = current("training.setup:prepare_step")(learner, train_step)
    return learner.take_step


@cache
def old_run() -> type:
    class Run(current("run.tracker:Run")):  # type: ignore[misc]
        def recording(self) -> Any:
            self.time_ceiling(self.learner.take_step)
            return super().recording(self.learner.cfg.loader)

    return Run


def __getattr__(name: str) -> type:
    """`Run` is made on first use, so that importing this file does not import PyTorch."""
    if name == "Run":
        return old_run()
    raise AttributeError(name)


def check_number(key: str, value: Any, kind: type, least: float, most: float = 1e308) -> None:
    if type(value) not in (int, kind) or not least <= value <= most:
        noun = "a whole number" if kind is int else "a number"
        limit = f", and at most {most}" if most < 1e308 else ""
        raise current("errors:UserError")(
            f"{key}={value}: it must be {noun}, at least {least}{limit}."
        )
