"""How far each loader's pixels are from Pillow's, on your own photos, in levels of 255.

python tools/measure_pixels.py data=folder data.root=PATH
"""

import sys

import numpy as np

from feedline.config.nodes import loader_named
from feedline.data.plan import Job
from tests.photos import levels_apart, pillow, training_crop, validation_crop
from tests.running import assemble

if __name__ == "__main__":
    workload = assemble(*sys.argv[1:], "batch_size=1")
    cfg, dataset = workload.cfg, workload.dataset
    val = dataset.sources["train"] = dataset.sources["val"]  # the same photos for both crops
    indices = np.arange(min(len(val), 500))
    jobs = [Job("train", 0, indices), Job("val", 0, indices)]
    pictures = [pillow(val.name(index)) for index in indices]
    views = dataset.crop_params(jobs[0], np.array([picture.size[::-1] for picture in pictures]))[0]
    references = [
        [training_crop(picture, view, cfg.image_size) for picture, view in zip(pictures, views)],
        [validation_crop(picture, cfg.image_size) for picture in pictures],
    ]
    for name in "pinned", "gpu_preprocess", "gpu_decode":  # one for each way to make pixels
        loader = loader_named(name, cfg)
        loader.workers = 2
        with workload.loading(loader, iter(jobs)) as batches:
            for job, batch, reference in zip(jobs, batches, references):
                apart = list(map(levels_apart, batch.images, reference))
                print(
                    f"{name}, {job.split}: mean {np.mean(apart):.2f}, worst photo {max(apart):.2f}"
                )
