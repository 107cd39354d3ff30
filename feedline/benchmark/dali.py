"""NVIDIA DALI as a rival. For one plain view, this is its own ResNet-50 pipeline.

With colours it does less than Feedline: one `color_twist` stands for the jitter and the gray, and
nothing is solarised.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIGenericIterator

from feedline import world
from feedline.benchmark.rivals import View, as_batch, files_and_views
from feedline.data.augment.colour import RADIUS, SIGMA
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.images.normalise import IMAGENET_MEAN, IMAGENET_STD
from feedline.data.plan import Job

CHOICES = 200  # of the values that a random setting takes


def load(
    dataset: Dataset,
    jobs: Iterator[Job],
    device: torch.device,
    workers: int,
    colour: dict[str, Any],
    engines: bool = True,
    hw_decoder_load: float = 0.65,
    share_of_workers: float = 0.75,
) -> Iterator[Batch]:
    """Yield batches from DALI. The defaults are those that made it fastest on an H100.

    The JPEG engines get `hw_decoder_load` of a batch, and its threads the rest. It does best with
    fewer threads than cores. 0.9 and 0.5 are about as good, and use less of the CPU.
    """
    (files, views), batch_size = files_and_views(dataset, colour), len(next(jobs).indices)
    on_gpu, every = device.type == "cuda", range(len(files))
    resizing = {"interp_type": types.INTERP_CUBIC} if dataset.interpolation == "bicubic" else {}
    decoding = {
        "device": "mixed" if on_gpu else "cpu",
        "hw_decoder_load": hw_decoder_load * engines,
        "preallocate_width_hint": 2500,  # or its buffers grow, and stall the GPU, as it goes
        "preallocate_height_hint": 2500,
    }

    def read(paths: list[str]) -> Any:
        return fn.readers.file(
            files=paths,
            labels=[0] * len(paths) if files.labels is None else files.labels.tolist(),
            shard_id=world.rank(),
            num_shards=world.size(),
            shuffle_after_epoch=True,  # which gives two readers the same order
            prefetch_queue_depth=4,
        )

    @pipeline_def(
        batch_size=batch_size,
        num_threads=max(round(share_of_workers * workers), 1),
        device_id=device.index,
        prefetch_queue_depth=3,
        exec_dynamic=True,
    )
    def pipeline() -> Any:
        (data, targets), view = read([files.name(index) for index in every]), views[0]
        flips = [fn.random.coin_flip(probability=each.crop.flip) for each in views]
        if dataset.has_mask:
            corner, sides = fn.random_crop_generator(fn.peek_image_shape(data), **crop_keys(view))
            corner, end = (fn.cast(each, dtype=types.FLOAT) for each in (corner, corner + sides))
            box = {"roi_start": corner, "roi_end": end, "size": view.size}
            crops = [fn.resize(fn.decoders.image(data, **decoding), **box, **resizing)]
            masks = read([files.mask_path(index) for index in every])[0]
            masks = fn.decoders.image(masks, output_type=types.GRAY, device=decoding["device"])
            masks = fn.resize(masks, **box, interp_type=types.INTERP_NN, antialias=False)
            targets = fn.flip(masks, horizontal=flips[0])
        elif len(views) == 1:  # it then decodes only the part that the crop needs
            images = fn.decoders.image_random_crop(data, **decoding, **crop_keys(view))
            crops = [fn.resize(images, size=view.size, **resizing)]
        else:
            images = fn.decoders.image(data, **decoding)
            crops = [
                fn.random_resized_crop(images, size=v.size, **crop_keys(v), **resizing)
                for v in views
            ]
        return targets.gpu() if on_gpu else targets, *map(add_last_steps, crops, views, flips)

    names = [str(number) for number in range(1 + len(views))]
    for (batch,), _ in zip(DALIGenericIterator(pipeline(), names), jobs):
        targets, *images = (batch[name] for name in names)
        images = [each.permute(0, 3, 1, 2) for each in images]
        yield as_batch(dataset, images, targets[..., 0].long())


def crop_keys(view: View) -> dict[str, Any]:
    """Return DALI's arguments for a view's random crop."""
    ratios = view.crop.ratios(view.size)
    return {"random_area": list(view.crop.scale), "random_aspect_ratio": list(ratios)}


def add_last_steps(images: Any, view: View, flip: Any) -> Any:
    """Add a view's colour changes, flip and normalisation to the pipeline."""

    def sometimes(chance: float, low: float, high: float, usual: float, zeros: float = 0) -> Any:
        """Draw from a list. Arithmetic on several draws would take far more of DALI's time."""
        drawn = np.linspace(low, high, round(CHOICES * chance * (1 - zeros))).tolist()
        drawn += [0.0] * round(CHOICES * zeros)
        return fn.random.uniform(values=drawn + [float(usual)] * (CHOICES - len(drawn)))

    if any(view.strengths) or view.gray:
        (light, contrast, colour, hue), chance = view.strengths, view.jitter_chance
        images = fn.color_twist(
            images,
            brightness=sometimes(chance, max(1 - light, 0), 1 + light, 1),
            contrast=sometimes(chance, max(1 - contrast, 0), 1 + contrast, 1),
            saturation=sometimes(chance, max(1 - colour, 0), 1 + colour, 1, zeros=view.gray),
            hue=sometimes(chance, -360 * hue, 360 * hue, 0),
        )
    if view.blur:
        sigma = sometimes(view.blur, *SIGMA, SIGMA[0])
        images = fn.gaussian_blur(images, sigma=sigma, window_size=2 * RADIUS + 1)
    return fn.crop_mirror_normalize(
        images,
        dtype=types.FLOAT,
        output_layout="HWC",  # channels_last
        mean=[255 * value for value in IMAGENET_MEAN],
        std=[255 * value for value in IMAGENET_STD],
        mirror=flip,
    )
