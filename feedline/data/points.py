"""Moves a batch's boxes and keypoints as its images were moved, for every loader.

It works on the host, on all of a batch's points at once, so nothing waits for the GPU. The steps
are those of torchvision's transforms: a box is clipped after each.
"""

from typing import Any

import numpy as np

from feedline.data.batch import PerSample
from feedline.data.images.crops import shrunk_size
from feedline.data.images.decode import FLIPS

THINNEST = 1e-3  # pixels. Less of a box than this is rounding, and float32 may lose it


def decoded_sizes(frames: np.ndarray, max_side: int | None) -> np.ndarray:
    """Return each decoded image's height and width, from [N, 3] of `fields.FRAME`."""
    upright = np.where(frames[:, 2:] >= 5, frames[:, 1::-1], frames[:, :2])
    return np.array([shrunk_size(height, width, max_side) for height, width in upright.tolist()])


class Points:
    """All of a batch's boxes and keypoints in one table. Each argument has a row for each image."""

    def __init__(self, fields: dict[str, Any], frames: np.ndarray) -> None:
        nothing = [np.zeros((0, 4), np.float32)] * len(frames)
        boxes, self.keypoints = fields.get("boxes", nothing), fields.get("keypoints", nothing)
        corners = np.concatenate(boxes)[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(-1, 2)
        pairs = [each[..., :2].reshape(-1, 2) for each in self.keypoints]
        self.box_counts, self.pair_counts = list(map(len, boxes)), list(map(len, pairs))
        rows = np.arange(len(frames))

        self.xy = np.concatenate([corners, *pairs], dtype=float)  # four corners a box come first
        self.corners = self.xy[: len(corners)].reshape(-1, 4, 2)  # a view of those
        self.image = np.r_[rows.repeat(self.box_counts).repeat(4), rows.repeat(self.pair_counts)]
        self.size = frames[:, 1::-1]  # each image's width and height, as the steps leave it
        self.kept = np.ones(len(self.corners), bool)

    def per_point(self, by_image: np.ndarray) -> np.ndarray:
        return by_image.take(self.image, axis=0)

    def mirror(self, axis: int, chosen: np.ndarray) -> None:
        """Mirror the chosen images' x (axis 0) or y."""
        mirrored = self.per_point(self.size[:, axis]) - self.xy[:, axis]
        mirrored[4 * len(self.corners) :] -= 1  # a keypoint is a pixel, and a corner is its edge
        np.copyto(self.xy[:, axis], mirrored, where=self.per_point(chosen))

    def make_upright(self, orientations: np.ndarray) -> None:
        """Turn and mirror the images by their EXIF orientations, as `decode.upright` does."""
        if (orientations > 1).any():
            on_side = orientations[:, None] >= 5
            self.xy[:] = np.where(self.per_point(on_side), self.xy[:, ::-1], self.xy)
            self.size = np.where(on_side, self.size[:, ::-1], self.size)
            self.mirror(0, np.isin(orientations, [k for k in FLIPS if 2 in FLIPS[k]]))
            self.mirror(1, np.isin(orientations, [k for k in FLIPS if 1 in FLIPS[k]]))

    def resize(self, size: np.ndarray) -> None:
        self.xy *= self.per_point(size / self.size)
        self.size = size

    def cut(self, corner: np.ndarray, size: Any) -> None:
        """Take a window of each image, which may reach beyond it."""
        self.xy -= self.per_point(corner)
        self.size = np.broadcast_to(size, self.size.shape)
        self.clip()

    def crop(self, params: np.ndarray, out: tuple[int, int]) -> None:
        """Apply the crop parameters of images/crops.py, as `crop_one` does."""
        self.cut(params[:, 0:2], params[:, 2:4])
        self.resize(params[:, 4:6])
        self.cut(params[:, 6:8], out[::-1])
        self.mirror(0, params[:, 8] == 1)

    def rotate(self, degrees: np.ndarray) -> None:
        """Turn each image anticlockwise about its centre. A box becomes the one around it."""
        angles, centre = np.deg2rad(degrees), self.per_point(self.size / 2)
        cos, sin = self.per_point(np.cos(angles)), self.per_point(np.sin(angles))
        x, y = (self.xy - centre).T
        self.xy[:] = centre + np.column_stack([cos * x + sin * y, cos * y - sin * x])
        self.corners[:] = self.boxes()[:, [[0, 1], [2, 1], [0, 3], [2, 3]]]
        self.clip()

    def clip(self) -> None:
        """Clip the boxes to their images, and note those of which nothing is left."""
        limits = self.per_point(self.size)[: 4 * len(self.corners)].reshape(-1, 4, 2)
        self.corners.clip(0, limits, out=self.corners)
        self.kept &= (abs(self.corners[:, 3] - self.corners[:, 0]) > THINNEST).all(axis=1)

    def boxes(self) -> np.ndarray:
        return np.hstack([self.corners.min(axis=1), self.corners.max(axis=1)])

    def moved(self, fields: dict[str, Any], per_box: list[str]) -> dict[str, PerSample]:
        """Return the fields that have changed: the points, and all that lose a box's entry."""
        changed = {name: fields[name] for name in per_box}
        if "boxes" in fields:
            changed["boxes"] = by_image(self.boxes().astype(np.float32), self.box_counts)
        if "keypoints" in fields:
            changed["keypoints"] = PerSample(map(np.copy, self.keypoints))  # with any visibility
            pairs = by_image(self.xy[4 * len(self.corners) :], self.pair_counts)
            for own, xy in zip(changed["keypoints"], pairs):
                own[..., :2] = xy.reshape(own[..., :2].shape)
        kept = by_image(self.kept, self.box_counts)
        return changed | {name: PerSample(map(chosen, changed[name], kept)) for name in per_box}


def by_image(rows: np.ndarray, counts: list[int]) -> list[np.ndarray]:
    return [rows[end - count : end] for count, end in zip(counts, np.cumsum(counts).tolist())]


def chosen(entries: Any, kept: np.ndarray) -> Any:
    """Return the entries of an array or a list for which the mask `kept` is true."""
    if isinstance(entries, np.ndarray):
        return entries.compress(kept, axis=0)
    return [entry for entry, is_kept in zip(entries, kept) if is_kept]
