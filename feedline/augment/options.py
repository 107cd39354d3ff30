"""The keys of batch augmentation, and the stages that they switch on. See conf/config.yaml."""

from typing import Annotated

import torch
from pydantic import BaseModel, ConfigDict, Field

from feedline.augment.colour import Blur, Gray, Jitter
from feedline.augment.erase import Erase
from feedline.augment.geometry import QuarterTurns, Rotate, VerticalFlip
from feedline.augment.mix import Mix
from feedline.augment.pad import PadAndCrop
from feedline.augment.stages import Stage
from feedline.augment.trivial import TrivialAugment
from feedline.data.dataset import Dataset
from feedline.errors import UserError

Share = Annotated[float, Field(ge=0, le=1)]
Alpha = Annotated[float, Field(ge=0, le=1000)]


class AugmentOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    vflip: Share = 0.0
    quarter_turns: bool = False
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    jitter: Share | Annotated[list[Share], Field(min_length=4, max_length=4)] = 0.0
    gray: Share = 0.0
    blur: Share = 0.0
    pad: Annotated[int, Field(ge=0, le=256)] = 0
    trivial: bool = False
    erase: Share = 0.0
    mixup: Alpha = 0.0
    cutmix: Alpha = 0.0

    def stages(self, dataset: Dataset, device: torch.device) -> dict[str, Stage]:
        """In the order in which they run."""
        self.check(dataset)
        scale, shift = dataset.affine.to(device)[:, :, None, None]
        jitter = self.jitter if isinstance(self.jitter, list) else [self.jitter] * 3 + [0]
        every: dict[str, Stage] = {
            "vflip": VerticalFlip(self.vflip),
            "quarter_turns": QuarterTurns(),
            "rotate": Rotate(self.rotate, black=shift),
            "jitter": Jitter(jitter, scale, shift),
            "gray": Gray(self.gray, scale, shift),
            "blur": Blur(self.blur),
            "pad": PadAndCrop(self.pad, black=shift),
            "trivial": TrivialAugment(scale, shift),
            "erase": Erase(self.erase),
            "mix": Mix(self.mixup, self.cutmix, len(dataset.classes)),
        }
        switches = dict(self) | {"mix": self.mixup or self.cutmix}
        return {name: stage for name, stage in every.items() if switches[name]}

    def check(self, dataset: Dataset) -> None:
        channels, height, width = dataset.shape
        for name in "jitter", "gray", "trivial":
            if getattr(self, name) and (dataset.dtype != torch.uint8 or channels not in (1, 3)):
                raise UserError(
                    f"augment.{name} needs uint8 gray or RGB. The data has {dataset.kind}."
                )
        if self.quarter_turns and height != width:
            raise UserError(f"augment.quarter_turns needs square images, not {height} x {width}.")
        unnamed = isinstance(dataset.example_target, int) and not dataset.classes
        if (self.mixup or self.cutmix) and unnamed:
            raise UserError("mixup and cutmix need to know the classes. Pass their names.")
