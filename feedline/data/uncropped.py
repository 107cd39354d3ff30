"""The stages for loaders that move uncropped images, and crop a whole batch on the device.

decode_all  ->  Decoded  ->  finish
"""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function
from torch.utils._pytree import tree_map

from feedline.data.batch import Batch, Sample
from feedline.data.dataset import Dataset
from feedline.data.images.crops import crop_one, shrink
from feedline.data.images.decoded import Decoded
from feedline.data.plan import Job
from feedline.data.transfer import to_device
from feedline.logs import log

PART_BYTES = 256 << 20  # of full-size pixels at once, in each worker or thread


def decode_all(dataset: Dataset, job: Job) -> Decoded:
    return Decoded.of({i: dataset.sample_of(job, i, each) for i, each in dataset.read_all(job)})


def finish(dataset: Dataset, job: Job, decoded: Decoded) -> Batch:
    """Crop and normalise a job's full-size images together, on the device that they are on."""
    rows = np.flatnonzero(np.isin(job.indices, list(decoded.skipped))).tolist()
    skipped = {row: decoded.skipped[job.indices[row]] for row in rows}
    with record_function("crop"):
        decoded, device = decoded.select(job.indices), decoded.blocks[0].device
        if hasattr(dataset, "finish"):  # see fields/dataset.py
            return dataset.finish(job, decoded, skipped)
        views = dataset.views(job, decoded.rows["size"])
        views[:, :2] -= decoded.rows["corner"]
        out, affine = dataset.shapes[job.split][1:], to_device(dataset.affine, device)
        images = crop_many(decoded, views, out, affine, dataset.interpolation)
        targets = to_device(torch.from_numpy(decoded.rows["target"].copy()), device)
    return Batch(images, targets, skipped)


def needed(dataset: Dataset, job: Job, decoded: Decoded) -> Decoded:
    """Those parts of whole images that the job's crops will read."""
    held = replace(job, indices=decoded.rows["index"])
    boxes = np.stack(dataset.view_tables(held, decoded.rows["size"]))[:, :, :4]  # [view, N, 4]
    corners, ends = boxes[..., :2].min(axis=0), (boxes[..., :2] + boxes[..., 2:]).max(axis=0)
    return decoded.cut(np.hstack([corners, ends - corners]))


def join(parts: list[Batch]) -> Batch:
    """One batch from those of a job's `parts`."""
    if len(parts) == 1:
        return parts[0]
    size = parts[0].size
    rows = {
        k * size + row: name for k, each in enumerate(parts) for row, name in each.skipped.items()
    }
    contents = [(each.images, each.targets, each.fields) for each in parts]
    images, targets, fields = tree_map(
        lambda *each: None if each[0] is None else torch.cat(each), *contents
    )
    return Batch(images, targets, rows, fields)


def parts(dataset: Dataset, job: Job, shrunk: bool = True) -> list[Job]:
    """The job itself, or for large photos, parts of it that can be held uncropped."""
    return job.parts(
        max(1, PART_BYTES // (dataset.decoded_bytes if shrunk else dataset.full_bytes))
    )


def crop_many(
    decoded: Decoded, views: np.ndarray, out: tuple[int, int], affine: Tensor, mode: str
) -> Tensor:
    """float32 [N, C, *out] from images of any sizes, on the device that they are on."""
    if affine.is_cuda and kernel_works(affine.device):
        from feedline.data.images.kernel import fused_crop

        return fused_crop(decoded, views, out, affine, mode)
    return torch.stack(
        [crop_one(*pair, out, affine, mode) for pair in zip(decoded.images(), views)]
    )


@cache
def kernel_works(device: torch.device) -> bool:
    """Triton may be absent. It also needs a C compiler and Python's headers when it first runs."""
    try:
        from feedline.data.images.kernel import fused_crop

        pixel = Decoded.of({0: Sample(torch.empty(1, 1, 1, device=device), 0)})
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
    """`shrink` for each image. What decoding it cost is then spread over fewer bytes."""
    if not max_side or not decoded or decoded.rows["size"].max() <= max_side:
        return decoded
    small = decoded.map(lambda image: shrink(image, max_side))
    small.rows["cost"] = decoded.rows["cost"] * decoded.lengths() / small.lengths()
    return small
