"""The report's charts and thumbnails, each as a data URL."""

import base64
import io
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from feedline.data.images.crops import shrink
from feedline.data.images.normalise import to_unit_range
from feedline.run.tables import COLOURS

SIDE, POINTS = 160, 2000  # of a thumbnail; and at most, in a chart
BLUE, ORANGE = "#1f6fb2", "#d9730d"


def as_data_url(content: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def thumbnail(image: Tensor) -> str:
    """Return a small JPEG of [C, H, W]. A float image is stretched to the whole range."""
    image = shrink(image[: 3 if len(image) == 3 else 1].contiguous(), SIDE)
    if image.is_floating_point():
        image = (255 * to_unit_range(image)).byte()
    pixels = image.expand(3, -1, -1).permute(1, 2, 0).numpy()
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=88)
    return as_data_url(file, "jpeg")


def of_batch(images: Tensor) -> list[str]:
    """Return the images' thumbnails, all on one scale, so that a change of brightness shows."""
    return list(map(thumbnail, (255 * to_unit_range(images)).byte()))


def new_axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(4.4, 2.9), dpi=150, layout="constrained").subplots()
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return axes


def chart_as_data_url(axes: Any) -> str:
    axes.figure.savefig(file := io.BytesIO(), format="png")
    return as_data_url(file, "png")


def curves(history: list[dict[str, float]], scores: list[str]) -> list[str]:
    """Return charts of the loss, and of these validation scores."""
    lines = {"loss": ["train/loss", "val/loss"], "validation": [f"val/{s}" for s in scores]}
    charts = []
    for title, tags in lines.items():
        axes = new_axes("step", title)
        for tag in tags:
            points = [(line["step"], line[tag]) for line in history if tag in line]
            points = points[::-1][:: len(points) // POINTS + 1]
            axes.plot(*zip(*points), marker="." if len(points) < 40 else "", label=tag)
        if tags:
            axes.legend(frameon=False)
            charts.append(chart_as_data_url(axes))
    return charts


def scatter(actual: np.ndarray, estimate: np.ndarray, number: int) -> str:
    """Return a chart of one target's predictions against its true values, as a data URL."""
    axes, every = new_axes(f"target {number}", "predicted"), len(actual) // POINTS + 1
    axes.scatter(actual[::every], estimate[::every], s=9, alpha=0.5, color=BLUE)
    axes.axline((actual[0], actual[0]), slope=1, color=ORANGE, linewidth=1)
    return chart_as_data_url(axes)


def overlay(image: Tensor, labelled: Tensor, predicted: np.ndarray) -> str:
    """Return a thumbnail of an image twice: under its mask, and under the prediction."""
    image = to_unit_range(shrink(image[:3], SIDE).float().mean(dim=0))
    masks = labelled.byte(), torch.from_numpy(predicted)
    both = [F.interpolate(mask[None, None], image.shape)[0, 0].long() for mask in masks]
    tints = torch.from_numpy(COLOURS)[torch.cat(both, dim=1)].permute(2, 0, 1)
    return thumbnail((127 * image.repeat(1, 2) + tints / 2).byte())
