"""CLIP (Radford et al., 2021): images and their captions learn to pick each other out of a batch.

    python train.py --config-dir examples/conf experiment=clip
    python train.py --config-dir examples/conf experiment=clip data.root=SHARDS

It shows captions from shards as img2dataset writes them, which arrive as a list of strings. The
text encoder is a mean of word vectors. Any module that takes strings can replace it.
"""

import io
import json
import math
import re
import tarfile
import zlib
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor, nn

import feedline
from feedline.data.dataset import Dataset
from feedline.data.sources import shards
from feedline.files import create_once
from feedline.tasks import Task
from feedline.tasks.simclr import AllGather

COLOURS = "red", "green", "blue", "yellow", "white", "black", "orange", "purple"


class Words(nn.Module):
    """Embeds a caption as the mean vector of its words and pairs of words, found by their hash."""

    def __init__(self, vocabulary: int, embedding: int) -> None:
        super().__init__()
        self.vectors = nn.EmbeddingBag(vocabulary, embedding, padding_idx=0)
        self.vectors.weight.data *= 0.02  # so that a word that was never seen adds little

    def forward(self, captions: list[str]) -> Tensor:
        rows, device = self.vectors.num_embeddings, self.vectors.weight.device
        words = [re.findall(r"\w+", caption.lower()) or [""] for caption in captions]
        terms = [[*own, *map(" ".join, pairwise(own))] for own in words]
        numbers = [[1 + zlib.crc32(term.encode()) % (rows - 1) for term in own] for own in terms]
        padded = nn.utils.rnn.pad_sequence(list(map(torch.tensor, numbers)), batch_first=True)
        return self.vectors(padded.to(device, non_blocking=True))


class Clip(Task, nn.Module):
    def __init__(self, dataset: Dataset, embedding: int, vocabulary: int) -> None:
        super().__init__()
        self.outputs = embedding
        self.words = Words(vocabulary, embedding)  # these two are trained with the model
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def embed(self, model: nn.Module, batch: feedline.Batch) -> tuple[Tensor, Tensor]:
        return F.normalize(model(batch.images).float()), F.normalize(self.words(batch["txt"]))

    def step(self, model: nn.Module, batch: feedline.Batch) -> dict[str, Tensor]:
        images, texts = self.embed(model, batch)
        all_images, all_texts, own = images, texts, torch.arange(batch.size, device=images.device)
        if dist.is_initialized():  # the other ranks' pairs are negatives too
            all_images, all_texts = AllGather.apply(images), AllGather.apply(texts)
            own += dist.get_rank() * batch.size
        scale = self.log_scale.exp().clamp(max=100)
        to_text = F.cross_entropy(scale * images @ all_texts.T, own)
        to_image = F.cross_entropy(scale * texts @ all_images.T, own)
        return {"loss": (to_text + to_image) / 2}

    def evaluate(self, model: nn.Module, batch: feedline.Batch) -> dict[str, Any]:
        images, texts = self.embed(model, batch)
        return {"_image": images, "_text": texts, "_caption": batch["txt"]}  # kept for `totals`

    def totals(self, kept: dict[str, Any]) -> dict[str, float]:
        """Score how often an image's caption is the nearest of all that differ, or among five."""
        _, firsts, own = np.unique(kept["_caption"], return_index=True, return_inverse=True)
        texts = torch.from_numpy(kept["_text"][firsts])
        parts = torch.from_numpy(kept["_image"]).split(256)
        nearest = torch.cat([(part @ texts.T).topk(min(5, len(texts))).indices for part in parts])
        hits = nearest.numpy() == own[:, None]
        return {"recall_at_1": 100 * hits[:, 0].mean(), "recall_at_5": 100 * hits.any(1).mean()}


def splits(root: Path, classes: list[str] | None, training: bool, **keys: Any) -> Any:
    """Do as data=shards does, after drawing some shards if `root` is the demo's."""
    if Path(root).name == "captioned_shapes":
        create_once(Path(root), write_shapes)
    return shards.splits(root, classes, training, **keys)


def write_shapes(folder: Path, count: int = 1200) -> None:
    """Write pictures such as "a red square on blue" into two shards, as img2dataset would."""
    rng = np.random.default_rng(0)
    for number, keys in enumerate(np.array_split(range(count), 2)):
        with tarfile.open(folder / f"{number:05}.tar", "w") as tar:
            for key in keys:
                ink, paper = rng.choice(COLOURS, 2, replace=False)
                shape, sides = [("triangle", 3), ("square", 4)][key % 2]
                image, circle = Image.new("RGB", (48, 48), paper), (*rng.uniform(18, 30, 2), 16)
                ImageDraw.Draw(image).regular_polygon(circle, sides, fill=ink)
                image.save(jpeg := io.BytesIO(), "JPEG")
                caption = f"a {ink} {shape} on {paper}"
                about = json.dumps({"caption": caption, "width": 48, "height": 48})
                members = {"jpg": jpeg.getvalue(), "json": about.encode(), "txt": caption.encode()}
                for extension, data in members.items():
                    (member := tarfile.TarInfo(f"{key:09}.{extension}")).size = len(data)
                    tar.addfile(member, io.BytesIO(data))
