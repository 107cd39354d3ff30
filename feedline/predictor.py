"""feedline.load: a trained model as a Python function of image files or Pillow images."""

import copy
import os
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from omegaconf import DictConfig
from PIL import Image
from torch import Tensor

from feedline import world
from feedline.config.nodes import selected, updated
from feedline.config.saved import TRAINED_MODEL, TRUST, trusted
from feedline.config.start import StartingPoint, as_trained, load_run
from feedline.data.dataset import Dataset
from feedline.data.plan import Job
from feedline.data.sources.unlabelled import Given, Input
from feedline.errors import UserError
from feedline.training.inputs import augmented, make_dataset
from feedline.training.trained import Trained, without_data
from feedline.training.whole_images import WholeImage


class Predictions(NamedTuple):
    labels: list[Any]  # for each image: its class, its list of labels, its numbers or its mask
    probabilities: Tensor | None  # [N, classes], on the CPU. Regression and masks have none


class Predictor:
    """Labels images with a trained model, and the preprocessing that it was trained with."""

    def __init__(self, cfg: DictConfig, start: StartingPoint, device: torch.device) -> None:
        self.dataset, self.device = make_dataset(cfg, start, without_data(start)), device
        self.trained = Trained(cfg, start, augmented(cfg, self.dataset, device))
        self.classes = self.dataset.classes
        self.task, self.module = self.trained.task, self.trained.network

    @torch.no_grad()
    def __call__(self, images: Input | Iterable[Input], batch_size: int = 64) -> Predictions:
        """Predict for one image, or for many. Either way the result has an entry for each."""
        if not isinstance(batch_size, Integral) or batch_size < 1:
            raise UserError(f"batch_size must be a whole number above 0, and is {batch_size!r}.")
        one = isinstance(images, str | os.PathLike | Image.Image | Tensor)
        given: Any = [images] if one else list(images)  # type: ignore[arg-type]
        for image in given:
            self.check(image)
        dataset = copy.copy(self.dataset)
        dataset.sources = {"val": Given(given, dataset.example_target, self.classes)}
        if self.task.per_pixel:
            return Predictions([self.mask(dataset, k, batch_size) for k in range(len(given))], None)
        parts = []
        for job in Job("val", 0, np.arange(len(given))).parts(batch_size):
            batch = dataset.make_on_cpu(job).to(self.device)
            parts.append(self.trained(self.trained.augment(batch, job)))
        outputs = torch.cat(parts or [torch.zeros(0, self.task.outputs, device=self.device)])
        if "predicted" not in (columns := self.task.predictions(outputs)):
            raise UserError(
                f"This model predicts no labels. For each image's {', '.join(columns)}, use "
                "mode=predict. The network itself is this object's `module`."
            )
        predicted = columns["predicted"].cpu()
        if self.classes and predicted.ndim == 1 and not predicted.is_floating_point():
            return Predictions([self.classes[k] for k in predicted], outputs.softmax(dim=1).cpu())
        from feedline.tasks.multilabel import MultiLabel  # here: a fork may have deleted it

        if isinstance(self.task, MultiLabel):
            names = self.classes or range(self.task.outputs)
            present = [[name for name, p in zip(names, row) if p > 0.5] for row in predicted]
            return Predictions(present, predicted)
        return Predictions(predicted.tolist(), None)

    def mask(self, dataset: Dataset, index: int, batch_size: int) -> np.ndarray:
        """Return each pixel's class, as uint8 [H, W] of the upright image's own size."""
        image = WholeImage(self.task, dataset, index)
        for tiles in image.batches(self.trained.augment, batch_size):
            image.add(self.trained(tiles))
        return image.results(tiles)[1]["mask"][0].cpu().numpy()

    def check(self, image: Input) -> None:
        """Refuse an input that is not an image of the kind that the model takes."""
        channels, dtype = self.dataset.shape[0], self.dataset.dtype
        if isinstance(image, str | os.PathLike):
            if not os.path.isfile(image):
                raise UserError(f"{os.fspath(image)} is not a file.")
        elif isinstance(image, Tensor):
            if image.ndim != 3 or len(image) != channels or image.dtype != dtype:
                raise UserError(
                    f"This model takes a tensor as [{channels}, H, W] in {dtype}, before any "
                    f"normalising. It got {list(image.shape)} in {image.dtype}."
                )
        elif not isinstance(image, Image.Image):
            raise UserError("Give paths, Pillow images or tensors. Image.fromarray takes an array.")


def device_named(name: torch.device | str | int | None) -> torch.device:
    """Return the device of that name or number, or by default a GPU if there is one."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name is None:
        return torch.device("cuda" if gpus else "cpu")
    known = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    known += ["mps"] if torch.backends.mps.is_available() else []
    text = f"cuda:{name}" if isinstance(name, int) else str(name)
    if not {text, f"{text}:0", text.removesuffix(":0")} & set(known):  # "cuda" and "cpu:0" too
        raise UserError(f"device={name!r} is not available. Choose from: {', '.join(known)}.")
    return torch.device(text)


def load(
    path: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    trust: str | Iterable[str] = (),
) -> Predictor:
    """Open a checkpoint as a `Predictor`. It may call the `_target_`s listed in `trust`."""
    path = Path(path).expanduser().absolute()
    content = load_run(path, "model")
    kept = selected(content["config"], TRAINED_MODEL, without=[TRUST])
    trusted(kept, DictConfig({}), path, also={trust} if isinstance(trust, str) else set(trust))
    rest = {"mode": "export", "weights": str(path), "run_dir": None, "seed": 0, "balance": None}
    rest |= {"freeze_backbone": False, "sync_batchnorm": False, "precision": "auto"}
    rest |= {"accumulate": 1, "batch_size": 2, "channels_last": False}
    rest |= {"data.root": ".", "data.classes": None, "data.on_error": "raise"}
    cfg = updated(DictConfig(kept), rest)
    chosen = device_named(device)
    with world.alone(), torch.random.fork_rng([chosen] if chosen.type == "cuda" else []):
        return Predictor(cfg, as_trained(content), chosen)
