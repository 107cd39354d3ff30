"""Faster R-CNN (Ren et al., 2015) from torchvision, on a COCO JSON file, with COCO's mAP.

    python train.py --config-dir examples/conf experiment=detection
    python train.py --config-dir examples/conf experiment=detection data.root=PATH

It shows boxes, which follow their images' crops and flips, and a model that returns no tensor.
PATH has train/ and val/, each with its images and one JSON file. The score needs pycocotools.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import timm
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

import feedline
from feedline.data.dataset import Dataset
from feedline.files import create_once
from feedline.tasks import Task

SHAPES = "rectangle", "ellipse"


class Coco:
    """A source of the images that a folder's JSON file lists. Label 0 is the background."""

    list_fields = ("iscrowd",)  # even if all images have as many boxes

    def __init__(self, folder: Path, classes: list[str] | None) -> None:
        (file,) = folder.glob("*.json")
        content = json.loads(file.read_text(encoding="utf-8"))
        names = {each["id"]: each["name"] for each in content["categories"]}
        self.classes = classes or sorted(set(names.values()))
        self.files = [folder / image["file_name"] for image in content["images"]]
        by_image = defaultdict(list)
        for each in content["annotations"]:
            label = 1 + self.classes.index(names[each["category_id"]])
            by_image[each["image_id"]].append([*each["bbox"], label, each.get("iscrowd", 0)])
        self.objects = [np.reshape(by_image[image["id"]], (-1, 6)) for image in content["images"]]

    def __len__(self) -> int:
        return len(self.files)

    def name(self, index: int) -> str:
        return str(self.files[index])

    def read(self, index: int) -> dict[str, Any]:
        corners, sizes, rest = np.hsplit(self.objects[index], 3)
        labels, iscrowd = rest.T.astype(np.int64)
        image, boxes = self.files[index].read_bytes(), np.hstack([corners, corners + sizes])
        return {"image": image, "boxes": boxes, "labels": labels, "iscrowd": iscrowd}


def splits(root: Path, classes: list[str] | None, training: bool) -> dict[str, Coco]:
    if root.name == "boxed_shapes":  # the demo's
        create_once(root, write_shapes)
    sources = {"train": Coco(root / "train", classes)} if training else {}
    return sources | {"val": Coco(root / "val", sources["train"].classes if training else classes)}


def create(channels: int, outputs: int, backbone: str, pretrained: bool, **options: Any) -> Any:
    """Return a Faster R-CNN on a timm ResNet's features, at an eighth of the image's size."""
    resnet: Any = timm.create_model(backbone, pretrained=pretrained, in_chans=channels)
    features = nn.Sequential(*list(resnet.children())[:6])  # up to layer2
    features.out_channels = width = resnet.feature_info[2]["num_chs"]
    detector = FasterRCNN(
        features,
        image_mean=[0] * channels,  # the loader has normalised the images
        image_std=[1] * channels,
        rpn_anchor_generator=AnchorGenerator([[16, 32, 64, 128]], [[0.5, 1, 2]]),
        box_head=TwoMLPHead(width * 7 * 7, 256),
        box_predictor=FastRCNNPredictor(256, outputs),
        **options,
    )
    detector.transform.resize = unchanged  # and has given them their size
    return detector


def unchanged(image: Tensor, target: Any) -> tuple[Tensor, Any]:
    return image, target


class Detection(Task):
    def __init__(self, dataset: Dataset) -> None:
        self.outputs = 1 + len(dataset.classes)

    def step(self, model: nn.Module, batch: feedline.Batch) -> dict[str, Tensor]:
        targets = [  # a box around a crowd is no example of one object
            {"boxes": boxes[iscrowd == 0], "labels": labels[iscrowd == 0]}
            for boxes, labels, iscrowd in zip(batch["boxes"], batch["labels"], batch["iscrowd"])
        ]
        losses = model(list(batch.images), targets)
        return {"loss": sum(losses.values()), **losses}

    def evaluate(self, model: nn.Module, batch: feedline.Batch) -> dict[str, Any]:
        names = "boxes", "labels", "iscrowd"
        wanted = [{name: batch[name][row] for name in names} for row in range(batch.size)]
        return {"_found": model(list(batch.images)), "_wanted": wanted}  # kept for `totals`

    def totals(self, kept: dict[str, Any]) -> dict[str, float]:
        metric = MeanAveragePrecision(sync_on_compute=False)  # `kept` has all ranks' images
        metric.update(kept["_found"], kept["_wanted"])
        scores = metric.compute()
        return {"box_map": 100 * scores["map"].item(), "box_map_50": 100 * scores["map_50"].item()}


def write_shapes(root: Path, counts: tuple[int, int] = (128, 32)) -> None:
    """Draw images with up to three shapes each, and list those as COCO does."""
    rng = np.random.default_rng(0)
    for split, count in zip(("train", "val"), counts):
        (root / split).mkdir()
        images, objects = [], list[Any]()
        for number in range(count):
            image = Image.new("RGB", (96, 80), tuple(rng.integers(0, 80, 3)))
            for kind in rng.integers(2, size=number % 4).tolist():
                x, y, width, height = rng.integers([0, 0, 18, 18], [64, 48, 32, 32]).tolist()
                draw = getattr(ImageDraw.Draw(image), SHAPES[kind])
                draw([x, y, x + width - 1, y + height - 1], tuple(rng.integers(120, 256, 3)))
                box = {"bbox": [x, y, width, height], "category_id": kind}
                objects.append({"id": 1 + len(objects), "image_id": number, **box})
            image.save(root / split / f"{number}.jpg")
            images.append({"id": number, "file_name": f"{number}.jpg"})
        kinds = [{"id": kind, "name": name} for kind, name in enumerate(SHAPES)]
        content = {"images": images, "annotations": objects, "categories": kinds}
        (root / split / "annotations.json").write_text(json.dumps(content))
