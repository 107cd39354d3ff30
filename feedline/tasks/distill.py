"""Distillation (Hinton et al., 2015): the model learns from the labels and from a frozen teacher.

The teacher is a run of your own, or one of timm's pretrained models. A pretrained model does not
know your classes, so the task trains a linear head on its features, beside the student.
"""

from pathlib import Path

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
from feedline.tasks.classification import Classification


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
    ) -> None:
        nn.Module.__init__(self)
        if isinstance(dataset.example_target, Tensor):
            raise UserError("task=distill needs class numbers, and these targets are floats.")
        Classification.__init__(self, len(dataset.classes), label_smoothing)
        self.temperature, self.share = temperature, share
        if "train" in dataset.sources:  # scoring and exporting need no teacher
            trusted = [trust] if isinstance(trust, str) else trust or []
            network, self.head, affine = load_teacher(teacher, dataset, trusted)
            self.teacher = network.requires_grad_(False).eval()
            scale = affine[0] / dataset.affine[0]  # from the student's normalisation to its own
            self.scale = nn.Buffer(scale[:, None, None])
            self.shift = nn.Buffer((affine[1] - scale * dataset.affine[1])[:, None, None])

    def step(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        student = model(batch.images).float()
        teacher = self.head(self.teacher(batch.images * self.scale + self.shift)).float()
        wanted = (teacher.detach() / self.temperature).softmax(dim=1)
        said = (student / self.temperature).log_softmax(dim=1)
        soft = F.kl_div(said, wanted, reduction="batchmean") * self.temperature**2
        hard = self.loss(student, batch.targets)
        loss = self.share * soft + (1 - self.share) * hard
        if teacher.requires_grad:  # only the new head learns from this part
            loss = loss + self.loss(teacher, batch.targets)
        return {"loss": loss, "label_loss": hard, "teacher_loss": soft}


def load_teacher(
    name: str, dataset: Dataset, trust: list[str]
) -> tuple[nn.Module, nn.Module, Tensor]:
    """Return the network, the head that it needs, and the scale and shift of its input."""
    if name.endswith(".pt"):
        try:
            run = feedline.load(Path(name), device="cpu", trust=trust)
        except Untrusted as error:
            if not error.targets:
                raise
            names = [*trust, *error.targets]
            advice = override_for(TRUST, names[0] if len(names) == 1 else names)
            raise UserError(
                f"task.teacher={name} calls code that conf/ does not name. If you trust it, add "
                f"this to the command: {advice}"
            ) from None
        if run.classes != dataset.classes:
            raise UserError(f"task.teacher={name} has other classes than this data.")
        return run.module, nn.Identity(), run.dataset.affine
    try:
        network = timm.create_model(name, pretrained=True, in_chans=dataset.shape[0], num_classes=0)
    except Exception as error:  # an unknown name, or a download: each has its own kind
        raise UserError(f"timm cannot make task.teacher={name}: {message_of(error)}") from error
    with torch.no_grad():
        features = network.eval()(torch.zeros(1, *dataset.shape)).shape[1]
    about = timm.data.resolve_model_data_config(network)
    mean, std = usual_statistics(dataset.shape[0], dataset.dtype, (about["mean"], about["std"]))
    affine = normalisation(dataset.shape[0], dataset.dtype, mean, std)
    return network, nn.Linear(features, len(dataset.classes)), affine
