"""The type and the range of every key. conf/ has their defaults and their meanings.

A key that you add to conf/ works without an entry here. Give it one to have it checked.
"""

import re
from pkgutil import iter_modules
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from feedline import PACKAGE
from feedline.augment.options import AugmentOptions, Share
from feedline.errors import UserError

Count = Annotated[int, Field(ge=1, lt=2**63)]
Side = Annotated[int, Field(ge=1, le=8192)]
Size = Side | Annotated[list[Side], Field(min_length=2, max_length=2)]
Colour = Annotated[list[Annotated[int, Field(ge=0, le=255)]], Field(min_length=3, max_length=3)]
Width = Annotated[int, Field(ge=1, le=4096)]
ShareBelow1 = Annotated[float, Field(ge=0, lt=1)]
Amount = Annotated[float, Field(ge=0, le=1e12)]
Positive = Annotated[float, Field(ge=1e-12, le=1e12)]
Signed = Annotated[float, Field(ge=-1e12, le=1e12)]
Fraction = Annotated[float, Field(ge=0.01, le=1)]
Text = Annotated[str, Field(min_length=1)]
Column = Text | int
Range = Annotated[list[Positive], Field(min_length=2, max_length=2)]


def files_in(folder: str) -> tuple[str, ...]:
    return tuple(module.name for module in iter_modules([str(PACKAGE / folder)]))


MODES = "train", *files_in("modes")


class Keys(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False, defer_build=True)


class Node(Keys):
    """A group that names the code to call. `BuiltInKeys` checks the keys that go to that code."""

    target: Text = Field(alias="_target_")


class Data(Node):
    root: Text
    classes: Text | None
    on_error: Literal["raise", "skip"]
    image_size: Size | None
    max_side: Count | Literal["auto"] | None
    background: Colour | Literal["auto"] | None
    max_value: Positive | None
    max_skipped: Share


class Loader(Keys):
    """Each loader has only some of these."""

    workers: Annotated[int, Field(ge=0, le=1024)] | None
    streams: Annotated[int, Field(ge=1, le=32)] = 1
    on_gpu: bool = False
    budget_gb: Amount | None = None
    max_side: Count | None = None
    seconds: Amount = 0
    candidates: Annotated[list[str | dict[str, Any]], Field(min_length=1)] = []


class FrozenNetwork(Node):
    weights: Text | None = None
    draws: Annotated[int, Field(ge=0, le=1_000_000)] = 0
    on_validation: bool = Field(False, alias="validate")


class Augment(AugmentOptions, Keys):
    model_config = Keys.model_config

    train: Node
    val: Node
    mean: Signed | list[Signed] | None
    std: Positive | list[Positive] | None
    interpolation: Literal["bilinear", "bicubic"] | None
    min_area: Annotated[float, Field(gt=0, le=1)]
    val_fraction: Fraction | None = None
    transform: Node | None
    model: FrozenNetwork | None


class Model(Node):
    static: bool = False


class Optim(Node):
    lr: Amount | Literal["auto"]


class Schedule(Keys):
    model_config = ConfigDict(extra="forbid")

    warmup_epochs: Amount
    decay: Literal["cosine", "step"]
    step_epochs: Positive
    step_factor: Share


class Predict(Keys):
    top_k: Count
    probabilities: bool
    embeddings: bool
    flip: bool


class Export(Keys):
    formats: Annotated[list[Text], Field(min_length=1)]


class Train(Keys):
    mode: Literal[MODES]  # type: ignore[valid-type]
    weights: Text | None
    run_dir: Text | None
    epochs: Annotated[int, Field(ge=1, le=10**9)]
    max_steps: Count | None
    batch_size: Count
    accumulate: Count
    image_size: Size | None
    val_image_size: Size | None
    seed: Annotated[int, Field(ge=0, lt=2**64)]
    label_smoothing: Share
    balance: Literal["loss", "sampling"] | None
    monitor: Text | None
    clip_grad: Positive | None
    decay_norms_and_biases: bool
    head_lr_scale: Amount
    layer_decay: Share
    patience: Count | None
    predict: Predict
    export: Export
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
    nproc: Annotated[int, Field(ge=1, le=256)] | None
    device: Literal["auto", "cuda", "cpu"]
    backend: Literal["auto", "gloo"]
    precision: Literal["auto", "bf16", "fp16", "fp32"]
    channels_last: bool
    compile: bool
    cuda_graph: bool | Literal["auto"]
    deterministic: bool
    start_method: Literal["fork", "forkserver", "spawn"] | None
    stall_timeout: Annotated[float, Field(ge=1)] | None
    log_every: Count
    profile: bool
    checkpoint_every: Count


class Bench(Train):
    mode: Literal["train"]
    loaders: str | list[str | dict[str, Any]] | None
    steps: Count
    repeats: Count
    warmup_steps: Count
    alone_steps: Annotated[int, Field(ge=0)]


class Pack(Train):
    mode: Literal["train"]
    out: Text
    shard_mb: Annotated[float, Field(ge=0.001)]


class BuiltInKeys(Keys):
    """The keys of Feedline's own sources, crops, models and tasks, and of PyTorch's optimisers."""

    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.1
    listing: Literal["auto", 1, 2] = 2
    val_labels: Text | None = None
    index_dir: Text | None = None
    image_key: str | int | None = None
    target_key: str | int | None = None
    cache_dir: Text = "-"
    table: Text | None = None
    file_column: Column | None = None
    label_column: Column | Annotated[list[Column], Field(min_length=1)] | None = None
    split_column: Column | None = None
    group_column: Column | None = None
    image_column: Text | None = None
    separator: Text | None = None
    targets: Literal["auto", "classes", "multilabel", "regression"] = "auto"
    train: Node | None = None
    val: Node | None = None
    image_field: Text | None = None
    target_field: Text | None = None
    url: Text = "-"
    md5: Text | None = None
    scale: Range = []
    ratio: Range = []
    flip: Share = 0
    fraction: Fraction | None = None
    squash: bool = False
    name: Text = "-"
    pretrained: bool = False
    width: Width = 1
    dropout: Share = 0
    label_smoothing: Share = 0
    momentum: Amount = 0
    nesterov: bool = False
    weight_decay: Amount = 0
    betas: Annotated[list[ShareBelow1], Field(min_length=2, max_length=2)] = []
    fused: bool | None = None


SCRIPTS: dict[str | None, type[Train]] = {"bench": Bench, "pack": Pack}
BUILT_IN = re.compile(
    r"feedline\.data\.sources\.(demo|folder|imagenette|shards|tensors|table|parquet|from_torch)\."
    r"|feedline\.(data\.images|training\.tasks|models\.(from_timm|resnet9|small))\.|torch\.optim\."
)


def check(cfg: dict[str, Any], script: str | None) -> None:
    check_node(SCRIPTS.get(script, Train), cfg)
    nodes = {key: cfg[key] for key in ("data", "model", "optim", "task")}
    nodes |= {f"augment.{key}": cfg["augment"][key] for key in ("train", "val")}
    for key, node in nodes.items():
        if BUILT_IN.match(node["_target_"]):  # other code may mean other things by these names
            check_node(BuiltInKeys, node, key)


def check_node(keys: type[Keys], node: dict[str, Any], *path: str) -> None:
    try:
        keys.model_validate(node)
    except ValidationError as error:
        raise UserError(in_words(error.errors(), node, path)) from None


def in_words(faults: list[Any], value: Any, path: tuple[str, ...]) -> str:
    """The first wrong key, its value, and what is allowed. A choice of types has a fault each."""
    where: tuple[str, ...] = ()
    for name in faults[0]["loc"]:
        if not isinstance(value, dict) or name not in value:
            break
        where, value = (*where, name), value[name]
    if faults[0]["type"] == "missing":
        return f"{'.'.join((*path, *faults[0]['loc']))} is missing from the configuration."
    if faults[0]["type"] == "extra_forbidden":
        return f"There is no key {'.'.join((*path, *where))}."
    needs = (f["msg"].partition(" should ")[2] for f in faults if f["loc"][: len(where)] == where)
    allowed = dict.fromkeys(re.split(" or instance of | after ", need)[0] for need in needs)
    subject = "its items" if isinstance(faults[-1]["loc"][-1], int) else "it"
    return f"{'.'.join((*path, *where))}={value}: {subject} must {', or '.join(allowed)}."
