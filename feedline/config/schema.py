"""The type and the range of the core's keys. conf/ has their defaults and their meanings.

A source, a loader, a model, a task or a mode checks its own: see feedline/keys.py. A key that you
add to conf/ works without an entry here. Give it one to have it checked.
"""

from pkgutil import iter_modules
from typing import Annotated, Any, Literal

from pydantic import Field

from feedline import PACKAGE, keys
from feedline.data.augment import AugmentOptions
from feedline.keys import Amount, Count, Fraction, Keys, Node, Positive, Share, ShareBelow1, Text

Signed = Annotated[float, Field(ge=-1e12, le=1e12)]
INFERENCE = "eval", "predict", "export"  # the modes that use trained weights as they are


def files_in(folder: str) -> tuple[str, ...]:
    """Return the names of the modules in one of the library's folders."""
    return tuple(module.name for module in iter_modules([str(PACKAGE / folder)]))


MODES = "train", *files_in("modes")


class Data(Node):
    root: Text
    classes: Text | None
    on_error: Literal["raise", "skip"]
    image_size: keys.Size | None
    max_side: Count | Literal["auto"] | None
    background: keys.Colour | Literal["auto"] | None
    max_value: Positive | None
    max_skipped: Share


class Loader(Keys):
    workers: Annotated[int, Field(ge=0, le=1024)] | None


class Augment(AugmentOptions, Keys):
    model_config = Keys.model_config

    train: Node
    val: Node
    mean: Signed | list[Signed] | None
    std: Positive | list[Positive] | None
    interpolation: Literal["bilinear", "bicubic"] | None
    min_area: Annotated[float, Field(gt=0, le=1)]
    val_fraction: Fraction | None = None
    views: Count | Annotated[list[dict[str, Any]], Field(min_length=1)] | None = None
    transform: Node | None
    model: Node | None


class Model(Node):
    static: bool | None = None
    pretrained: bool | str | None = False


class Optim(Node):
    lr: Amount | Literal["auto"]


class Schedule(Keys):
    warmup_epochs: Amount
    decay: Literal["cosine", "linear", "step"]
    step_epochs: Positive
    step_factor: Share


class Train(Keys):
    """The whole of conf/config.yaml."""

    mode: Literal[MODES]  # type: ignore[valid-type]
    accept_changed_data: bool
    weights: Text | None
    run_dir: Text | None
    epochs: Annotated[int, Field(ge=1, le=10**9)]
    max_steps: Count | None
    validate_every: Count | None
    batch_size: Count
    accumulate: Count
    image_size: keys.Size | None
    val_image_size: keys.Size | None
    image_size_schedule: list[Any] | None
    seed: Annotated[int, Field(ge=0, lt=2**64)]
    label_smoothing: Share
    balance: Literal["loss", "sampling"] | None
    sampler: Node | None
    monitor: Text | None
    monitor_mode: Literal["min", "max"] | None
    clip_grad: Positive | None
    decay_norms_and_biases: bool
    head_lr_scale: Amount
    layer_decay: Share | Literal["auto"]
    patience: Count | None
    report: bool
    ema_decay: ShareBelow1 | None
    freeze_backbone: bool
    sync_batchnorm: bool
    data: Data
    loader: Loader
    augment: Augment
    model: Model
    optim: Optim
    task: Node
    schedule: Schedule
    scheduler: Node | None
    nproc: Annotated[int, Field(ge=1, le=256)] | None
    device: Literal["auto", "cuda", "cpu"]
    backend: Literal["auto", "gloo"]
    precision: Literal["auto", "bf16", "fp16", "fp32"]
    channels_last: bool
    compile: bool | Literal["auto"]
    cuda_graph: bool | Literal["auto"]
    deterministic: bool
    start_method: Literal["fork", "forkserver", "spawn"] | None
    stall_timeout: Annotated[float, Field(ge=1)] | None
    log_every: Count
    profile: bool
    checkpoint_every: Count
