"""For segmentation: an image under its labelled mask, beside the same under the predicted one."""

import numpy as np
import torch
import torch.nn.functional as F

from feedline.data.dataset import Dataset
from feedline.data.images.normalise import to_unit_range
from feedline.data.plan import Job
from feedline.report import pictures
from feedline.run.mask_files import COLOURS


def overlay(dataset: Dataset, index: int, predicted: np.ndarray) -> str:
    batch = dataset.make_on_cpu(Job("val", 0, np.array([index])))
    image, labelled = to_unit_range(batch.images[0, :3].mean(dim=0)), batch["mask"][0]
    enlarged = F.interpolate(torch.from_numpy(predicted)[None, None], image.shape)[0, 0].long()
    tints = torch.from_numpy(COLOURS)[torch.cat([labelled, enlarged], dim=1)].permute(2, 0, 1)
    return pictures.thumbnail((127 * image.repeat(1, 2) + tints / 2).byte())
