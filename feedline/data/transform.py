"""augment.transform: a function of the user's own, for each decoded training image.

torchvision and others draw from global generators. Those are seeded from the plan for each image,
so that the result is the same in any worker, and after a restart.
"""

import random
import threading
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from feedline.errors import UserError

TURN = threading.Lock()  # the generators are the whole process's


def transformed(transform: Any, image: Tensor, seed: int) -> Tensor:
    with TURN:
        before = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        try:
            result = call(transform, image, seed)
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])
            torch.set_rng_state(before[2])
    if isinstance(result, Image.Image | np.ndarray):
        result = torch.tensor(np.atleast_3d(np.array(result))).permute(2, 0, 1)
    kind = (result.dtype, result.shape[:-2]) if isinstance(result, Tensor) else None
    if kind != (image.dtype, image.shape[:-2]):
        raise UserError(
            f"augment.transform must give back a {len(image)}-channel {image.dtype} image. Leave "
            "out ToTensor and Normalize, since the loader crops and normalises afterwards."
        )
    return result.as_subclass(Tensor).contiguous()


def call(transform: Any, image: Tensor, seed: int) -> Any:
    if not hasattr(transform, "set_random_state"):
        return transform(image.clone())  # a source may hand out its own memory
    transform.set_random_state(np.random.default_rng(seed), random.Random(seed))  # Albumentations
    return transform(image=image.permute(1, 2, 0).numpy().copy())["image"]
