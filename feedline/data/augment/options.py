"""The keys of batch augmentation, and the stages that they switch on. See conf/config.yaml."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field

from feedline.data.augment.stages import Augment
from feedline.data.dataset import Dataset
from feedline.errors import UserError
from feedline.keys import Share

Alpha = Annotated[float, Field(ge=0, le=1000)]


class AugmentOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    vflip: Share = 0.0
    quarter_turns: bool = False
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    jitter: Share | Annotated[list[Share], Field(min_length=4, max_length=4)] = 0.0
    jitter_chance: Share = 1.0
    gray: Share = 0.0
    blur: Share = 0.0
    solarize: Share = 0.0
    pad: Annotated[int, Field(ge=0, le=256)] = 0
    trivial: bool = False
    erase: Share = 0.0
    mixup: Alpha = 0.0
    cutmix: Alpha = 0.0

    def assemble(self, dataset: Dataset, device: torch.device) -> Augment:
        if type(dataset) is Dataset:
            return Augment(dataset, device, self.stages(dataset, device, dataset.shape[1:]))
        return resolve_name("feedline.data.fields.augment:assemble")(self, dataset, device)

    def stages(self, dataset: Dataset, device: torch.device, size: Sequence[int]) -> dict[str, Any]:
        """Those that are switched on. Only their files are imported."""
        self.check(dataset, *size)
        scale, shift = dataset.affine.to(device)[:, :, None, None]
        jitter = self.jitter if isinstance(self.jitter, list) else [self.jitter] * 3 + [0]
        every: dict[str, tuple[Any, ...]] = {  # in the order of running: a class, and its arguments
            "vflip": ("geometry:VerticalFlip", self.vflip),
            "quarter_turns": ("geometry:QuarterTurns",),
            "rotate": ("geometry:Rotate", self.rotate, shift),
            "jitter": ("colour:Jitter", jitter, self.jitter_chance, scale, shift),
            "gray": ("colour:Gray", self.gray, scale, shift),
            "blur": ("colour:Blur", self.blur),
            "solarize": ("colour:Solarize", self.solarize, scale, shift),
            "pad": ("pad:PadAndCrop", self.pad, shift),
            "trivial": ("trivial:TrivialAugment", scale, shift),
            "erase": ("erase:Erase", self.erase),
            "mix": ("mix:Mix", self.mixup, self.cutmix, len(dataset.classes)),
        }
        switches = dict(self) | {"mix": self.mixup or self.cutmix}
        return {
            name: resolve_name(f"{__package__}.{stage}")(*arguments)
            for name, (stage, *arguments) in every.items()
            if switches[name]
        }

    def check(self, dataset: Dataset, height: int, width: int) -> None:
        channels = dataset.shape[0]
        for name in "jitter", "gray", "solarize", "trivial":
            if getattr(self, name) and (dataset.dtype != torch.uint8 or channels not in (1, 3)):
                raise UserError(
                    f"augment.{name} needs uint8 gray or RGB. The data has {dataset.kind}."
                )
        if self.quarter_turns and height != width:
            raise UserError(f"augment.quarter_turns needs square images, not {height} x {width}.")
        unnamed = isinstance(dataset.example_target, int) and not dataset.classes
        if (self.mixup or self.cutmix) and unnamed:
            raise UserError("mixup and cutmix need to know the classes. Pass their names.")
