"""The stages for loaders that move uncropped images, and crop a whole batch on the device.

decode_all  ->  Decoded  ->  finish
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function
from torch.utils._pytree import tree_map, tree_map_only

from feedline.data import samples
from feedline.data.batch import Batch, PerSample
from feedline.data.dataset import Dataset
from feedline.data.images.crops import crop_one, shrink
from feedline.data.images.decoded import Decoded
from feedline.data.masks import IGNORE, source_pixels
from feedline.data.plan import Job
from feedline.data.transfer import to_device
from feedline.logs import log

PART_BYTES = 256 << 20  # of full-size pixels at once, in each worker or thread

Fetch = Callable[[Job], Decoded]  # gives a job's uncropped samples, on the device


def decode_all(dataset: Dataset, job: Job) -> Decoded:
    """Decode a job's samples on the CPU. A mask becomes one more channel of its image."""
    decoded, skipped = {}, {}
    for index, (sample, bad_file) in zip(job.indices.tolist(), dataset.decode_each(job)):
        decoded[index] = samples.pixels_of(sample), samples.record_of(sample, dataset.fields.lists)
        if bad_file:
            skipped[index] = bad_file
    return replace(Decoded.of(decoded), skipped=skipped)


def make_batch(dataset: Dataset, job: Job, fetch: Fetch) -> Batch:
    """Fetch and finish each of a job's `parts` in turn, and concatenate them."""
    made = [finish(dataset, part, fetch(part.distinct())) for part in parts(dataset, job)]
    if len(made) == 1:
        return made[0]
    size = made[0].size
    rows = {
        k * size + row: name for k, each in enumerate(made) for row, name in each.skipped.items()
    }
    return Batch.of(tree_map(joined, *(each.as_dict() for each in made)), rows)


def joined(*pieces: Any) -> Tensor | PerSample:
    return torch.cat(pieces) if isinstance(pieces[0], Tensor) else PerSample(chain(*pieces))


def finish(dataset: Dataset, job: Job, decoded: Decoded) -> Batch:
    """Crop and normalise a job's full-size images together, on the device that they are on."""
    rows = np.flatnonzero(np.isin(job.indices, list(decoded.skipped))).tolist()
    skipped = {row: decoded.skipped[job.indices[row]] for row in rows}
    with record_function("crop"):
        decoded, device = decoded.select(job.indices), decoded.blocks[0].device
        cropped = crop_views(dataset, job, decoded) if dataset.has_image else {}
        fields = samples.unpack(decoded.rows["record"])
        fields = tree_map_only(Tensor, lambda tensor: to_device(tensor, device), fields)
    return Batch.of(fields | cropped, skipped)


def crop_views(dataset: Dataset, job: Job, decoded: Decoded) -> dict[str, Any]:
    """Return the batch's "image" and any "mask". `decoded` has the job's samples, in its order."""
    affine, colours = to_device(dataset.affine, decoded.blocks[0].device), decoded
    if dataset.has_mask:
        colours = replace(decoded, rows=decoded.rows.copy())
        colours.rows["shape"][:, 0] -= 1
    made = defaultdict(list)
    tables = dataset.crop_params(job, decoded.rows["size"])
    for view, params in zip(dataset.views_of(job.split, job.size), tables):
        params[:, :2] -= decoded.rows["corner"]
        made["image"].append(crop_many(colours, params, view.size, affine, dataset.interpolation))
        if dataset.has_mask:
            made["mask"].append(crop_masks(decoded, params, view.size))
    return {name: dataset.as_field(job.split, by_view) for name, by_view in made.items()}


def needed(dataset: Dataset, job: Job, decoded: Decoded) -> Decoded:
    """Narrow whole images to the parts that the job's crops will read."""
    if job.repeats is not None:  # an image may then get several crops
        return decoded
    held = job.only(decoded.rows["index"])
    boxes = np.stack(dataset.crop_params(held, decoded.rows["size"]))[:, :, :4]  # [view, N, 4]
    corners, ends = boxes[..., :2].min(axis=0), (boxes[..., :2] + boxes[..., 2:]).max(axis=0)
    return decoded.cut(np.hstack([corners, ends - corners]))


def parts(dataset: Dataset, job: Job, shrunk: bool = True) -> list[Job]:
    """Split a job into parts that can be held uncropped. Unless the photos are large, it is one."""
    return job.parts(
        max(1, PART_BYTES // (dataset.decoded_bytes if shrunk else dataset.full_bytes))
    )


def crop_many(
    decoded: Decoded, params: np.ndarray, out: tuple[int, int], affine: Tensor, mode: str
) -> Tensor:
    """Crop and normalise images of any sizes to float32 [N, C, *out], on their own device."""
    if affine.is_cuda and kernel_works(affine.device):
        from feedline.data.images.kernel import fused_crop

        return fused_crop(decoded, params, out, affine, mode)
    return torch.stack(
        [crop_one(*pair, out, affine, mode) for pair in zip(decoded.images(), params)]
    )


def crop_masks(decoded: Decoded, params: np.ndarray, out: Sequence[int]) -> Tensor:
    """Crop each image's last channel to int64 [N, *out], with one lookup for each block."""
    table, device = decoded.rows, decoded.blocks[0].device
    rows, columns = source_pixels(params, out)
    channel, row, column = table["strides"].T[:, :, None]
    start = table["offset"][:, None] + (table["shape"][:, :1] - 1) * channel
    never = -(2**50)  # a sum with this in it is negative
    down = np.where(rows < 0, never, start + rows * row)
    across = np.where(columns < 0, never, columns * column)

    masks = torch.empty(len(table), *out, dtype=torch.int64, device=device)
    for number in np.unique(table["block"]):
        own, block = np.flatnonzero(table["block"] == number), decoded.blocks[number]
        which, y, x = (
            to_device(torch.from_numpy(a), device) for a in (own, down[own], across[own])
        )
        places = y[:, :, None] + x[:, None, :]
        values = block.as_strided((block.numel(),), (1,))[places.clamp(min=0)]
        masks[which] = values.long().masked_fill_(places < 0, IGNORE)
    return masks


@cache
def kernel_works(device: torch.device) -> bool:
    """Return whether Triton runs here. At first it needs a C compiler and Python's headers."""
    try:
        from feedline.data.images.kernel import fused_crop

        pixel = Decoded.of({0: (torch.empty(1, 1, 1, device=device), 0)})
        whole = np.array([[0, 0, 1, 1, 1, 1, 0, 0, 0]])
        fused_crop(pixel, whole, (1, 1), torch.empty(2, 1, device=device), "bilinear")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.warning(
            "Triton cannot run here, so plain PyTorch crops the images, which is slower. It needs "
            f"a C compiler and Python.h. ({str(error).splitlines()[0]:.200})"
        )
        return False
    return True


def shrink_all(decoded: Decoded, max_side: int | None) -> Decoded:
    """Shrink each image to `max_side`. The cost of decoding it is then spread over fewer bytes."""
    if not max_side or not decoded or decoded.rows["size"].max() <= max_side:
        return decoded
    small = decoded.map(lambda image: shrink(image, max_side))
    small.rows["cost"] = decoded.rows["cost"] * decoded.lengths() / small.lengths()
    return small
