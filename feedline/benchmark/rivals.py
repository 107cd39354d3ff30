"""Other libraries' loaders, each set up as its makers intend, with the same crop and flip.

They have a loader's signature, but follow their own order and draws: `jobs` only gives them the
size and the number of the batches. None of them pauses between epochs, which a small data set
would exaggerate.
"""

import sys
from collections.abc import Iterator
from typing import Any

import timm.data
import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms
from torchvision.datasets import ImageFolder

from feedline import world
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.images.crops import RandomResizedCrop
from feedline.data.images.normalise import IMAGENET_MEAN, IMAGENET_STD
from feedline.data.plan import Job
from feedline.data.sources.index import Files
from feedline.data.workers import check_limits
from feedline.errors import UserError


def files_and_crop(dataset: Dataset) -> tuple[Files, Any]:
    files, crop = dataset.sources["train"], dataset.crops["train"]
    if not isinstance(files, Files) or not isinstance(crop, RandomResizedCrop):
        raise UserError("It runs only on a folder of images, with augment=crop.")
    if type(dataset) is not Dataset:
        raise UserError("It makes one view of an image and a class, so it cannot be compared here.")
    return files, crop


def imagefolder(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int
) -> Iterator[Batch]:
    """The loader of PyTorch's own ImageNet example."""
    (files, crop), batch_size = files_and_crop(dataset), len(next(jobs).indices)
    check_limits(workers, batch_size * 12 * dataset.shape[1] * dataset.shape[2])
    steps = [
        transforms.RandomResizedCrop(dataset.shape[1:], crop.scale, crop.ratios(dataset.shape[1:])),
        transforms.RandomHorizontalFlip(crop.flip),
        transforms.ToTensor(),
        transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
    ]
    photos = ImageFolder(files.folder, transforms.Compose(steps))
    sampler = RandomSampler(photos, num_samples=sys.maxsize)
    pin = device.type == "cuda"
    loader = DataLoader(photos, batch_size, sampler=sampler, num_workers=workers, pin_memory=pin)
    for (images, targets), _ in zip(loader, jobs):
        yield Batch(images.to(device, non_blocking=True), targets.to(device, non_blocking=True), {})


def timm_prefetcher(
    dataset: Dataset, jobs: Iterator[Job], device: torch.device, workers: int
) -> Iterator[Batch]:
    """uint8 batches from the workers, copied and normalised on a side stream."""
    (files, crop), batch_size = files_and_crop(dataset), len(next(jobs).indices)
    check_limits(workers, batch_size * 3 * dataset.shape[1] * dataset.shape[2])
    loader = timm.data.create_loader(
        timm.data.create_dataset("", files.folder, search_split=False),
        dataset.shape,
        batch_size,
        is_training=True,
        scale=crop.scale,
        ratio=crop.ratios(dataset.shape[1:]),
        hflip=crop.flip,
        color_jitter=None,  # type: ignore[arg-type]
        interpolation="bilinear",
        mean=IMAGENET_MEAN,
        std=IMAGENET_STD,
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


def dali(
    dataset: Dataset,
    jobs: Iterator[Job],
    device: torch.device,
    workers: int,
    hw_decoder_load: float = 0.65,
    share_of_workers: float = 0.75,
) -> Iterator[Batch]:
    """NVIDIA DALI's ResNet-50 pipeline, with the settings that made it fastest on an H100.

    The JPEG engines get `hw_decoder_load` of a batch, and its threads the rest. It does best with
    fewer threads than cores. 0.9 and 0.5 are about as good, and use less of the CPU.
    """
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    (files, crop), batch_size = files_and_crop(dataset), len(next(jobs).indices)
    on_gpu = device.type == "cuda"

    @pipeline_def(
        batch_size=batch_size,
        num_threads=max(round(share_of_workers * workers), 1),
        device_id=device.index,
        prefetch_queue_depth=3,
        exec_dynamic=True,
    )
    def pipeline() -> Any:
        data, labels = fn.readers.file(
            files=[files.name(index) for index in range(len(files))],
            labels=files.labels.tolist(),
            shard_id=world.rank(),
            num_shards=world.size(),
            shuffle_after_epoch=True,
            prefetch_queue_depth=4,
        )
        images = fn.decoders.image_random_crop(  # decodes only the part that the crop needs
            data,
            device="mixed" if on_gpu else "cpu",
            random_area=list(crop.scale),
            random_aspect_ratio=list(crop.ratios(dataset.shape[1:])),
            hw_decoder_load=hw_decoder_load,
            preallocate_width_hint=2500,  # or its buffers grow, and stall the GPU, as it goes
            preallocate_height_hint=2500,
        )
        images = fn.resize(images, size=dataset.shape[1:], antialias=True)
        images = fn.crop_mirror_normalize(
            images,
            dtype=types.FLOAT,
            output_layout="HWC",  # channels_last
            mean=[255 * value for value in IMAGENET_MEAN],
            std=[255 * value for value in IMAGENET_STD],
            mirror=fn.random.coin_flip(probability=crop.flip),
        )
        return images, labels.gpu() if on_gpu else labels

    for (batch,), _ in zip(DALIGenericIterator(pipeline(), ["images", "labels"]), jobs):
        yield Batch(batch["images"].permute(0, 3, 1, 2), batch["labels"].flatten().long(), {})
