"""What a run says about its data before it starts, and what it refuses then."""

from typing import Any

import numpy as np

from feedline import world
from feedline.data import masks, plan, samples
from feedline.data.dataset import Dataset
from feedline.data.fingerprint import digest_of_names
from feedline.data.images.formats import read_header
from feedline.data.mask_survey import survey
from feedline.data.sources.index import few
from feedline.errors import UserError
from feedline.logs import log

LOPSIDED = 5  # the largest class over the smallest
MASKS_TRIED = 256  # of a source that has not looked at its own


def announce(dataset: Dataset, is_balanced: bool) -> None:
    """Say what the data holds, and warn of what could make its scores mislead."""
    sizes = " and ".join(f"{len(source):,} {split}" for split, source in dataset.sources.items())
    task = "no targets" if dataset.example_target is None else "float targets"
    if dataset.classes:
        task = f"{len(dataset.classes):,} classes: {few(dataset.classes)}"
    log.info(f"{sizes if ' and ' in sizes else sizes.removesuffix(' val')} samples; {task}.")
    labels = dataset.sources["train"].labels if "train" in dataset.sources else None
    if isinstance(labels, np.ndarray) and labels.ndim == 1 and not is_balanced:
        counts = np.unique(labels[labels >= 0], return_counts=True)[1]
        if counts.max() >= LOPSIDED * counts.min():
            log.info(
                f"The classes have from {counts.min():,} to {counts.max():,} samples, so top-1 may "
                "hide a rare one. Consider balance=loss or balance=sampling, with monitor=f1."
            )
    if "train" in dataset.sources and (absent := not_validated(dataset)):
        log.info(f"Warning: validation has no sample of {few(absent)}, so its scores may mislead.")
    if dataset.has_mask and dataset.classes and "target" not in dataset.names:
        total = sum(pixels := class_pixels(dataset)) or 1
        shares = (f"{name} ({n / total:.2%})" for name, n in zip(dataset.classes, pixels))
        if "train" in dataset.sources:
            log.info(f"The training pixels, by class: {', '.join(shares)}.")
    if dataset.max_side and dataset.decoded_bytes < dataset.full_bytes:
        log.info(f"Larger images are shrunk to data.max_side={dataset.max_side} pixels.")


def class_pixels(dataset: Dataset) -> list[int]:
    """Return each class's number of pixels in the first split. All ranks must call it.

    data=masks has counted them all. Any other source has some of its masks read and checked here.
    """
    source, classes = dataset.info.source, len(dataset.classes)
    if counted := getattr(source, "class_pixels", None):
        return list(counted)

    def read(index: int) -> tuple[Any, masks.Geometry]:
        sample = samples.read(source, index)
        mask = read_header(sample["mask"]) if isinstance(sample["mask"], bytes) else sample["mask"]
        return mask, masks.geometry_of(sample["image"])

    coding = masks.Coding(black_and_white=dataset.black_and_white)
    order = plan.shuffled(len(source), "masks").tolist()
    found = survey(source, read, coding, order[:MASKS_TRIED])
    if np.count_nonzero(found.by_class(coding, classes)) < 2:  # the second may only be rare
        found += survey(source, read, coding, order[MASKS_TRIED:])
    try:
        found.settle(coding, classes)
        found.refuse_one_class(coding, classes)
        if found.are_upright() and "either" in found.files:
            raise UserError(
                f"Some masks fit upright photos, so that of {found.examples['either']} may too."
            )
    except UserError as error:
        raise UserError(
            f"{error}\nOnly data=masks has keys for this. In a source or a Dataset of your own, "
            "return each mask as an array of class numbers, and its image upright, as from "
            "Pillow's ImageOps.exif_transpose."
        ) from None
    return found.by_class(coding, classes)


def check_range(dataset: Dataset) -> None:
    """Refuse 16-bit files that would decode to dark images, unless data.max_value is set."""
    words = (
        "16-bit images here use little of their range, and would be dark. Set data.max_value to "
        "the value that stands for white: 4095 for 12 bits, or 65535 if they really are dark."
    )
    if not dataset.max_value and (share := dataset.info.dark_share()):
        if share > 0.9:  # some among ordinary photos say nothing of the data's range
            raise UserError(f"The {words}")
        log.info(f"Some {words}")


def not_validated(dataset: Dataset) -> list[str]:
    """Return the classes that no validation sample has, if the source lists its labels."""
    labels = dataset.sources["val"].labels
    if labels is None or labels.dtype.kind == "f":
        return []
    present = set(np.unique(labels) if labels.ndim == 1 else np.flatnonzero(labels.any(axis=0)))
    return [name for number, name in enumerate(dataset.classes) if number not in present]


def compare_ranks(dataset: Dataset, root: str) -> None:
    """Refuse ranks that see different data, since they would take unequal steps, and hang."""
    if world.size() == 1:
        return
    sizes = ", ".join(f"{len(source):,} {split}" for split, source in dataset.sources.items())
    digests = [digest_of_names(source, root) for source in dataset.sources.values()]
    first, *others = world.gather((sizes, digests, dataset.classes))
    for rank, other in enumerate(others, 1):
        if other != first:
            raise UserError(
                f"Rank {rank} sees other data than rank 0: {other[0]} samples against {first[0]}, "
                "with different names or labels. Give every machine the same files."
            )


def compare_dependencies(dataset: Dataset) -> None:
    """Refuse ranks that have read different files or networks for one key."""
    first, *others = world.gather(dataset.dependencies)
    for rank, other in enumerate(others, 1):
        if keys := [key for key in other if first.get(key, other[key]) != other[key]]:
            raise UserError(
                f"Rank {rank} has another {keys[0]} than rank 0. Give every machine the same files."
            )


def labels_of(dataset: Dataset) -> Any:
    """Return the training targets: [N] classes, with -1 for a bad file; or [N, K] without any."""
    if dataset.example_target is None or np.ndim(dataset.example_target) > 1:
        raise UserError("balance needs a class, or labels, for each whole sample. Leave it out.")
    source, targets = dataset.sources["train"], {}
    if source.labels is not None:
        return np.asarray(source.labels) if source.labels.ndim == 1 else source.labels
    log.info("Reading all the training samples, to count their classes.")
    for index in range(len(source)):
        try:
            targets[index] = samples.read(source, index)["target"]
        except Exception:
            dataset.decode("train", index)  # which names the file, unless bad ones are skipped
    if np.ndim(dataset.example_target):
        return np.array(list(targets.values()))
    return np.array([targets.get(index, -1) for index in range(len(source))])
