"""The record of what a run reads, which tells it from any other data wherever it lies.

It is a checkpoint's `data`. run/resume.py compares the samples, and `Dataset.depends_on` the rest.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feedline.censor import censored
from feedline.data import plan
from feedline.data.info import checksums, varying_fields
from feedline.data.samples import ignoring_bad_files
from feedline.data.sources import Source, for_each
from feedline.data.sources.index import Names, composed
from feedline.errors import UserError
from feedline.logs import log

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


def digest_of(content: str | Path | nn.Module | Source) -> str:
    """Return a hash of a file's bytes, a network's weights and buffers, or a source's samples."""
    if isinstance(content, Source):
        return hashlib.sha256(ascii(fingerprint(content, content.folder)).encode()).hexdigest()
    if isinstance(content, nn.Module):
        digest = hashlib.sha256()
        for value in content.state_dict().values():
            if isinstance(value, Tensor):
                digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()
    if not os.path.isfile(content):
        raise UserError(f"{content} is not a file.")
    with open(content, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(source: Source, root: str) -> dict[str, Any]:
    """Return a source's size, a hash of its names, and `probes`, without reading all of it.

    A probe is a sample's name, and a checksum for each of its fields: none, if it cannot be read.
    """
    is_random = "image" in (varying := varying_fields(source, same_seed=False))
    if varying and (varying := varying_fields(source, same_seed=True)):
        log.warning(
            f"Each read of {source.name(0)} and its like gives another {', '.join(sorted(varying))}"
            ", whatever the seed. For a run to repeat or resume exactly, draw from Python's, "
            "NumPy's or torch's generator."
        )

    def probe(index: int) -> tuple[str, dict[str, int], int]:
        name = relative_name(source, index, root)
        with ignoring_bad_files():
            return name, *checksums(source, index)
        return name, {}, 0

    probes, size = [], 0
    indices = plan.shuffled(len(source), "probes")[:MOST_SAMPLES].tolist()
    for name, fields, length in for_each(source, probe, indices):
        probes.append((name, {key: fields[key] for key in fields if key not in varying}))
        if (size := size + length) > MOST_BYTES:
            break
    names = digest_of_names(source, root)
    return {"size": len(source), "names": names, "probes": probes, "is_random": is_random}


def describe_data(sources: Mapping[str, Source], root: str) -> dict[str, Any]:
    """Return each split's fingerprint, and the held-out files' names if the data had no split."""
    val, held_out = sources["val"], None
    if val.folder == root:
        held_out = "\0".join(relative_name(val, index, root) for index in range(len(val)))
    splits = {split: fingerprint(source, root) for split, source in sources.items()}
    return censored(splits | {"held_out": held_out})
