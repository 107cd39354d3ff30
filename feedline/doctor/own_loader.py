"""What to try, or else to advise, for a script that already trains from feedline.Loader."""

import copy
from typing import Any

from feedline.data.images.encoded import BASELINE, shares_of_kinds
from feedline.data.loader import Loader
from feedline.data.workers import MOST_WORKERS
from feedline.doctor.advice import LARGE_PHOTO, Suggestion

FASTEST = "gpu_decode", "cached", "resident"


def better(loader: Loader, cores: int) -> tuple[Suggestion, Loader | None]:
    """A change, and a copy of the loader with it, if its gain would show at once."""
    other, dataset = copy.copy(loader), loader._dataset
    slow_strategy = loader.strategy not in (None, "auto", *FASTEST) and loader.device.type == "cuda"
    few_workers = loader.workers is not None and loader.workers < min(cores, MOST_WORKERS)
    if keywords := ["strategy"] * slow_strategy + ["workers"] * few_workers:
        vars(other).update(dict.fromkeys(keywords))
        words = f"Leave out the loader's {' and '.join(keywords)}, so that it chooses."
        return Suggestion("loader_settings", words, "ladder"), other
    if dataset.transform is not None:
        other._dataset = copy.copy(dataset)
        other._dataset.transform = None
        words = "transform= runs on the CPU, one image at a time. Use keywords such as jitter=."
        return Suggestion("slow_transform", words, "transform"), other
    return without_a_trial(loader), None


def without_a_trial(loader: Any) -> Suggestion:
    dataset = loader._dataset
    if (megapixels := dataset.decoded_bytes / 3e6) > LARGE_PHOTO:
        side = round(2.5 * max(dataset.shape[1:]))
        words = (
            f'The photos have {megapixels:.1f} megapixels. Pass max_side={side}, strategy="cached".'
        )
        return Suggestion("large_photos", words, "slow_files")
    if loader._chosen in FASTEST[1:] and not loader.state_dict()["epoch"]:
        words = "None, perhaps: the loader's cache was still filling, so later epochs are faster."
        return Suggestion("first_epoch", words, "slow_files")
    if loader._chosen in FASTEST[1:]:
        words = (
            "If the loader's cache cannot hold all the images, raise budget_gb or pass max_side."
        )
        return Suggestion("small_cache", words, "slow_files")
    if (slow := 1 - shares_of_kinds(dataset.info)[BASELINE]) > 0.2:
        words = f"{slow:.0%} of the samples are not baseline JPEG files, so cores must make them."
    else:
        words = "The storage, the decoder or the cores cannot keep up."
    words += ' Unless your source changes its images, pass strategy="cached" and a large budget_gb.'
    return Suggestion("uncached", words, "slow_files")
