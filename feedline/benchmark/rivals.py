"""Other libraries' loaders, each set up as its makers intend, with the same crops and colours.

They have a loader's signature, but follow their own order and draws: `jobs` only gives them the
size and the number of the batches. None of them pauses between epochs, which a small data set
would exaggerate. DALI's is in dali.py.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import timm.data
import torch
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms, tv_tensors
from torchvision.datasets.folder import default_loader
from torchvision.transforms import InterpolationMode, v2

from feedline import world
from feedline.data.augment.colour import RADIUS, SIGMA
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.images.crops import RandomResizedCrop
from feedline.data.images.normalise import IMAGENET_MEAN, IMAGENET_STD
from feedline.data.plan import Job
from feedline.data.sources.index import Files
from feedline.data.workers import check_limits
from feedline.errors import UserError


@dataclass
class View:
    """One view's crop and colour settings, for a rival to copy."""

    crop: Any  # a RandomResizedCrop
    size: Any
    jitter: Any = 0.0
    jitter_chance: float = 1.0
    gray: float = 0.0
    blur: float = 0.0
    solarize: float = 0.0

    @property
    def strengths(self) -> list[float]:
        """The jitter of brightness, contrast, saturation and hue."""
        return list(self.jitter) if isinstance(self.jitter, list) else [self.jitter] * 3 + [0]


def files_and_views(dataset: Dataset, colour: dict[str, Any]) -> tuple[Any, list[View]]:
    """Return the training files and their views, or refuse data that no rival can load.

    `colour` has the run's values of View's last five keys.
    """
    files = dataset.sources["train"]
    views = [
        View(crop, size, **{key: options.get(key, value) for key, value in colour.items()})
        for crop, size, options in dataset.views_of("train")
    ]
    has_usual_crops = all(isinstance(view.crop, RandomResizedCrop) for view in views)
    if not (isinstance(files, Files) and has_usual_crops):
        raise UserError("It runs only on a folder of images, with random resized crops.")
    names = set(dataset.names)
    if names - {"image", "target", "mask"} or ("mask" in names and dataset.train_views):
        raise UserError("It makes views of an image, or one view with a mask, and no other fields.")
    return files, views


def as_batch(dataset: Dataset, images: list[Any], targets: Any) -> Batch:
    """Make a Batch from a rival's views, and its targets or masks."""
    if dataset.has_mask:  # a rival may give levels for classes
        return Batch(images[0], None, {}, {"mask": targets.long() % len(dataset.classes)})
    return Batch(images if dataset.train_views else images[0], targets, {})


class Photos(torch.utils.data.Dataset[Any]):
    """torchvision's ImageFolder, with a transform for each view. Its v2 moves a mask along."""

    def __init__(self, dataset: Dataset, colour: dict[str, Any]) -> None:
        self.files, views = files_and_views(dataset, colour)
        self.has_mask, mode = dataset.has_mask, dataset.interpolation
        self.transforms = [self.transform(view, InterpolationMode(mode)) for view in views]

    def transform(self, view: View, mode: InterpolationMode) -> Any:
        kit: Any = v2 if self.has_mask else transforms
        optional = [
            (kit.ColorJitter(*view.strengths), view.jitter_chance * any(view.strengths)),
            (kit.Grayscale(3), view.gray),
            (kit.GaussianBlur(2 * RADIUS + 1, SIGMA), view.blur),
            (kit.RandomSolarize(128, p=1), view.solarize),
        ]
        steps = [
            kit.RandomResizedCrop(view.size, view.crop.scale, view.crop.ratios(view.size), mode),
            kit.RandomHorizontalFlip(view.crop.flip),
            *(kit.RandomApply([step], chance) for step, chance in optional if chance),
        ]
        to_float = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
        steps += to_float if self.has_mask else [transforms.ToTensor()]
        return kit.Compose([*steps, kit.Normalize(IMAGENET_MEAN, IMAGENET_STD)])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[list[Any], Any]:
        image = default_loader(self.files.name(index))
        if self.has_mask:
            mask = tv_tensors.Mask(Image.open(self.files.mask_path(index)))
            image, mask = self.transforms[0](image, mask)
            return [image], mask[0]
        target = 0 if self.files.labels is None else self.files.target(index)
        return [transform(image) for transform in self.transforms], target


def imagefolder(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int, colour: Any
) -> Iterator[Batch]:
    """Yield batches from the loader of PyTorch's own ImageNet example."""
    photos, batch_size = Photos(dataset, colour), len(next(jobs).indices)
    check_limits(workers, batch_size * dataset.output_bytes)
    sampler = RandomSampler(photos, num_samples=sys.maxsize)
    pin = device.type == "cuda"
    loader = DataLoader(photos, batch_size, sampler=sampler, num_workers=workers, pin_memory=pin)
    for (views, targets), _ in zip(loader, jobs):
        views = [images.to(device, non_blocking=True) for images in views]
        yield as_batch(dataset, views, targets.to(device, non_blocking=True))


def timm_prefetcher(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int
) -> Iterator[Batch]:
    """Yield batches from timm's loader, which copies uint8 and normalises on a side stream."""
    if dataset.train_views or dataset.names != ["image", "target"]:
        raise UserError("It makes one view of an image and a class, so it cannot be compared here.")
    (files, (view,)), batch_size = files_and_views(dataset, {}), len(next(jobs).indices)
    check_limits(workers, batch_size * dataset.output_bytes // 4)
    loader = timm.data.create_loader(
        timm.data.create_dataset("", files.folder, search_split=False),
        dataset.shape,
        batch_size,
        is_training=True,
        scale=view.crop.scale,  # type: ignore[arg-type]
        ratio=view.crop.ratios(view.size),  # type: ignore[arg-type]
        hflip=view.crop.flip,
        color_jitter=None,  # type: ignore[arg-type]
        interpolation=dataset.interpolation,
        num_workers=workers,
        persistent_workers=workers > 0,
        distributed=world.size() > 1,
        pin_memory=device.type == "cuda",
        device=device,
        use_prefetcher=True,
        use_multi_epochs_loader=True,
    )
    while True:
        for (images, targets), _ in zip(loader, jobs):
            yield Batch(images, targets, {})
