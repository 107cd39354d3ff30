"""Distillation (Hinton et al., 2015): the model learns from the labels and from a frozen teacher.

The teacher is a run of your own, or one of timm's pretrained models. A pretrained model does not
know your classes, so the task trains a linear head on its features, beside the student.
Either sees the student's crop, but at its own size and with its own normalisation.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import feedline
from feedline import keys
from feedline.config.saved import TRUST, Untrusted, override_for
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.images.normalise import normalisation, usual_statistics
from feedline.errors import UserError, message_of
from feedline.logs import silenced
from feedline.tasks.classification import Classification

PREPROCESSED = (
    "task.teacher={} would get the outputs of augment.model, which it was not trained on. Leave "
    "augment.model out, or choose a teacher that had the same one, image_size and normalisation."
)


class Teacher(NamedTuple):
    """A frozen network, and the preprocessing that it was trained with."""

    network: nn.Module
    head: nn.Module
    affine: Tensor  # [2, C]: the scale and the shift of its normalisation
    size: tuple[int, ...]
    interpolation: str
    preprocess: nn.Module  # its run's augment.model, unless the loader applies that


@keys.checked
class Distill(Classification, nn.Module):
    """Trains on a blend of two losses. It scores and predicts as `Classification` does."""

    def __init__(
        self,
        dataset: Dataset,
        teacher: keys.Text,
        temperature: keys.Positive,
        share: keys.Share,
        label_smoothing: keys.Share,
        trust: keys.Text | list[keys.Text] | None = None,
        teacher_size: keys.Size | None = None,
    ) -> None:
        nn.Module.__init__(self)
        if isinstance(dataset.example_target, Tensor):
            raise UserError("task=distill needs class numbers, and these targets are floats.")
        Classification.__init__(self, len(dataset.classes), label_smoothing)
        self.temperature, self.share = temperature, share
        if "train" not in dataset.sources:  # scoring and exporting need no teacher
            return
        if teacher.endswith(".pt"):
            own = from_run(teacher, dataset, [trust] if isinstance(trust, str) else trust or [])
        else:
            own = from_timm(teacher, dataset)
        self.teacher = own.network.requires_grad_(False).eval()
        self.preprocess, self.head = own.preprocess, own.head
        dataset.depends_on("task.teacher", self.teacher)

        self.size = tuple(np.broadcast_to(teacher_size or own.size, 2).tolist())
        self.interpolation = own.interpolation
        scale = own.affine[0] / dataset.affine[0]  # from the student's normalisation to its own
        self.scale = nn.Buffer(scale[:, None, None])
        self.shift = nn.Buffer((own.affine[1] - scale * dataset.affine[1])[:, None, None])
        self.as_they_are = dataset.preprocessed  # the loader has then done all of that

    def for_teacher(self, images: Tensor) -> Tensor:
        """Return the student's images with the teacher's preprocessing."""
        if self.as_they_are:
            return images
        images = images * self.scale + self.shift
        if images.shape[2:] != self.size:
            images = F.interpolate(images, self.size, mode=self.interpolation, antialias=True)
        return self.preprocess(images)

    def step(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        student = model(batch.images).float()
        teacher = self.head(self.teacher(self.for_teacher(batch.images))).float()
        wanted = (teacher.detach() / self.temperature).softmax(dim=1)
        said = (student / self.temperature).log_softmax(dim=1)
        soft = F.kl_div(said, wanted, reduction="batchmean") * self.temperature**2
        hard = self.loss(student, batch.targets)
        loss = self.share * soft + (1 - self.share) * hard
        if teacher.requires_grad:  # only the new head learns from this part
            loss = loss + self.loss(teacher, batch.targets)
        return {"loss": loss, "label_loss": hard, "teacher_loss": soft}


def from_run(path: str, dataset: Dataset, trust: list[str]) -> Teacher:
    """Load a checkpoint as the teacher, or refuse one whose images cannot be made from these."""
    try:
        with silenced():  # its lines would seem to be about this run
            run = feedline.load(Path(path), device="cpu", trust=trust)
    except Untrusted as error:
        if not error.targets:
            raise
        names = [*trust, *error.targets]
        advice = override_for(TRUST, names[0] if len(names) == 1 else names)
        raise UserError(
            f"task.teacher={path} calls code that conf/ does not name. If you trust it, add "
            f"this to the command: {advice}"
        ) from None
    except UserError as error:
        raise UserError(f"Cannot load task.teacher. {error}") from error
    own, frozen = run.dataset, run.trained.augment.last_stages.get("model")
    if run.classes != dataset.classes:
        raise UserError(f"task.teacher={path} has other classes than this data.")
    if (own.shape[0], own.dtype) != (dataset.shape[0], dataset.dtype):
        raise UserError(
            f"task.teacher={path} takes {own.shape[0]}-channel {own.dtype} images, and these are "
            f"{dataset.shape[0]}-channel {dataset.dtype}."
        )
    preprocess: nn.Module = nn.Identity()
    if dataset.preprocessed:
        if not own.preprocessed or preprocessing(own) != preprocessing(dataset):
            raise UserError(PREPROCESSED.format(path))
    elif frozen and frozen.draws:
        raise UserError(f"task.teacher={path} needs its augment.model, which takes random draws.")
    elif frozen:
        preprocess = frozen.network  # type: ignore[attr-defined]
    return Teacher(
        run.module, nn.Identity(), own.affine, own.shape[1:], own.interpolation, preprocess
    )


def preprocessing(dataset: Dataset) -> tuple[object, ...]:
    """Return what decides the images that come out of a data set's frozen network."""
    return dataset.shape, dataset.affine.tolist(), dataset.dependencies["augment.model.weights"]


def from_timm(name: str, dataset: Dataset) -> Teacher:
    """Make one of timm's pretrained models the teacher, with a new head."""
    channels = dataset.shape[0]
    if dataset.preprocessed:
        raise UserError(PREPROCESSED.format(name))
    try:
        network = timm.create_model(name, pretrained=True, in_chans=channels, num_classes=0)
    except Exception as error:  # an unknown name, or a download: each has its own kind
        raise UserError(f"timm cannot make task.teacher={name}: {message_of(error)}") from error
    about = timm.data.resolve_model_data_config(network)
    size = about["input_size"][1:]
    with torch.no_grad():
        features = network.eval()(torch.zeros(1, channels, *size)).shape[1]
    mean, std = usual_statistics(channels, dataset.dtype, (about["mean"], about["std"]))
    affine = normalisation(channels, dataset.dtype, mean, std)
    head = nn.Linear(features, len(dataset.classes))
    return Teacher(network, head, affine, size, about["interpolation"], nn.Identity())
