"""DINO (Caron et al., 2021): a student learns to agree with a moving average of itself.

    python train.py --config-dir examples/conf experiment=dino

It shows a teacher (`setup` and `after_step`), many views, and a score that needs the training set.
Labels serve only that score.
"""

import copy
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import feedline
from feedline.data.dataset import Dataset
from feedline.tasks import Task

LARGE_VIEWS = 2  # they come first, and the teacher sees only these


class Head(nn.Module):
    """Compares an embedding with each of some learned prototypes, by their cosine."""

    def __init__(self, embedding: int, prototypes: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Linear(embedding, 512), nn.GELU(), nn.Linear(512, 128))
        self.prototypes = nn.Parameter(torch.randn(prototypes, 128))

    def forward(self, embeddings: Tensor) -> Tensor:
        return F.normalize(self.project(embeddings)) @ F.normalize(self.prototypes).T


class Dino(Task, nn.Module):
    def __init__(
        self,
        dataset: Dataset,
        embedding: int,
        prototypes: int,
        momentum: float,
        student_temperature: float,
        teacher_temperature: float,
        neighbours: int,
    ) -> None:
        super().__init__()
        self.dataset, self.outputs = dataset, embedding
        self.momentum, self.neighbours = momentum, neighbours
        self.temperatures = student_temperature, teacher_temperature
        self.head = Head(embedding, prototypes)  # trained with the model
        self.centre = nn.Buffer(torch.zeros(prototypes))
        self.bank: list[Tensor] = []  # the training set's embeddings and classes, for mode=eval too

    def setup(self, network: nn.Module) -> None:
        """Copy the student. A resumed run, or mode=eval, then gets the saved teacher's weights."""
        self.teacher = copy.deepcopy(nn.Sequential(network, self.head)).requires_grad_(False)

    def step(self, model: nn.Module, batch: feedline.Batch) -> dict[str, Tensor]:
        large, small = batch.images[:LARGE_VIEWS], batch.images[LARGE_VIEWS:]
        embeddings = torch.cat([model(torch.cat(views)) for views in (large, small) if views])
        student = self.head(embeddings).float()  # [views x N, prototypes]
        teacher = self.teacher(torch.cat(large)).float()
        said = (student / self.temperatures[0]).log_softmax(dim=1).split(batch.size)
        wanted = ((teacher - self.centre) / self.temperatures[1]).softmax(dim=1).split(batch.size)
        pairs = [(w, s) for i, w in enumerate(wanted) for j, s in enumerate(said) if i != j]
        loss = torch.stack([-(w * s).sum(dim=1).mean() for w, s in pairs]).mean()

        mean = teacher.mean(dim=0)  # taking it off keeps one prototype from winning everywhere
        if dist.is_initialized():
            dist.all_reduce(mean.div_(dist.get_world_size()))
        self.centre.lerp_(mean, 0.1)
        return {"loss": loss}

    def after_step(self, network: nn.Module, step: int) -> None:
        students = *network.parameters(), *self.head.parameters()
        for own, student in zip(self.teacher.parameters(), students, strict=True):
            own.lerp_(student, 1 - self.momentum)

    def forward(self, model: nn.Module, batch: feedline.Batch) -> Tensor:
        """Embed with the teacher, which scores better than the student."""
        return F.normalize(self.teacher[0](batch.images).float())

    def predictions(self, outputs: Tensor) -> dict[str, Tensor]:
        return {"embedding": outputs}

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"_embedding": outputs, "_class": targets}  # kept for `totals`

    def totals(self, kept: dict[str, Any]) -> dict[str, float]:
        """Score how often a validation image's nearest training images vote for its class."""
        if "train" in self.dataset.sources:
            self.bank = self.embed_training_set()
        points, classes = self.bank
        voted = [
            classes[(rows @ points.T).topk(self.neighbours).indices].mode().values
            for rows in torch.from_numpy(kept["_embedding"]).split(256)
        ]
        return {"knn": 100 * (torch.cat(voted).numpy() == kept["_class"]).mean()}

    def embed_training_set(self) -> list[Tensor]:
        """Return its embeddings and classes, with validation's crop. The ranks share the work."""
        dataset: Any = self.dataset
        loader = feedline.Loader(
            dataset.sources["train"],
            batch_size=256,
            split="val",
            device=self.centre.device,
            image_size=dataset.shapes["val"][1:],
            fraction=dataset.crops["val"].fraction,
            interpolation=dataset.interpolation,
            mean=dataset.mean,
            std=dataset.std,
            budget_gb=0,  # one pass gains nothing from a cache
        )
        with loader:
            parts = [(self(self.teacher, b).cpu(), b.targets.cpu()) for b in loader.batches()]
        shares = [parts] * (dist.get_world_size() if dist.is_initialized() else 1)
        if dist.is_initialized():
            dist.all_gather_object(shares, parts)
        return [torch.cat(column) for column in zip(*(part for each in shares for part in each))]
