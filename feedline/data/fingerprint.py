"""Tells one data set from another, wherever it lies, without reading all of it."""

import hashlib
import os
from typing import Any

import numpy as np

from feedline.data import plan
from feedline.data.dataset import Dataset
from feedline.data.info import SourceInfo, checksum
from feedline.data.samples import ignoring_bad_files
from feedline.data.sources import Source, for_each
from feedline.data.sources.index import Names, composed

MOST_SAMPLES, MOST_BYTES = 256, 64 << 20  # that are read, for each split


def relative_name(source: Source, index: int, root: str) -> str:
    """Return a sample's name without `root`, so that it stays the same if the data moves."""
    return composed(source.name(index).removeprefix(f"{root}/"))


def digest_of_names(source: Source, root: str) -> str:
    """Return a hash of all the samples' names in order, and of their labels if they are known."""
    if isinstance(source.names, Names):  # the quick way
        text = composed(os.fsdecode(bytes(source.names.text)))
    else:
        text = "".join(relative_name(source, index, root) for index in range(len(source)))
    digest, labels = hashlib.sha256(os.fsencode(text)), source.labels
    if labels is not None:
        for start in range(0, len(labels), 500):  # All the rows at once could take gigabytes.
            digest.update(np.asarray(labels[start : start + 500], np.float64).tobytes())
    return digest.hexdigest()[:32]


def fingerprint(source: Source, root: str) -> dict[str, Any]:
    """Return a source's size, a hash of its names, and `probes`.

    Those are the names and the checksums of some samples from all over it.
    """
    probes, size = [], 0
    count = 0 if SourceInfo(source).is_random else MOST_SAMPLES

    def probe(index: int) -> tuple[str, int | None, int]:
        name = relative_name(source, index, root)
        with ignoring_bad_files():
            return name, *checksum(source, index)
        return name, None, 0

    indices = plan.shuffled(len(source), "probes")[:count].tolist()
    for name, content, length in for_each(source, probe, indices):
        probes.append((name, content))
        if (size := size + length) > MOST_BYTES:
            break
    return {"size": len(source), "names": digest_of_names(source, root), "probes": probes}


def describe_data(dataset: Dataset, root: str) -> dict[str, Any]:
    """Return each split's fingerprint, and the held-out files' names if the data had no split."""
    val, held_out = dataset.sources["val"], None
    if val.folder == root:
        held_out = "\0".join(relative_name(val, index, root) for index in range(len(val)))
    splits = {split: fingerprint(source, root) for split, source in dataset.sources.items()}
    return splits | {"held_out": held_out}
