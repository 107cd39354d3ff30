"""mode=eval: mode=predict on labelled samples, with scores.

A folder that has no splits is scored whole, unless it is the one that the model was trained on.
Then only the files that its run held out are scored.
"""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig

from feedline.checkpoint import Checkpoint
from feedline.config.origin import Origin
from feedline.data.fingerprint import relative_name
from feedline.data.sources.index import Files
from feedline.data.survey import checksum
from feedline.errors import UserError
from feedline.logs import log
from feedline.modes import predict
from feedline.training.inputs import make_sources


def run(cfg: DictConfig, origin: Origin, device: torch.device) -> None:
    sources, saved = make_sources(cfg, origin), origin.trained
    if saved and not saved["classes"]:
        compare_columns(saved["config"]["data"].get("label_column"), cfg.data.get("label_column"))
    files: Any = sources["val"]
    if saved and getattr(files, "folder", None) == cfg.data.root and hasattr(files, "subset"):
        if saved["data"]:
            sources["val"] = unseen(files, saved)
        else:
            from feedline.migrations import held_out_in_format_1

            sources["val"] = held_out_in_format_1(files, saved)
    predict.run(cfg, origin, device, sources)


def compare_columns(trained_on: Any, given: Any) -> None:
    """A regression's outputs have no names, so they meet the columns by their order alone."""
    if trained_on is None or given is None:
        return
    then, now = (
        [str(name).strip().casefold() for name in np.ravel(each)] for each in (trained_on, given)
    )
    both = f"model was trained on {trained_on}, and data.label_column is {given}"
    if any(name in then and name != old for old, name in zip(then, now)):
        raise UserError(f"The {both}. List the columns in the order that it was trained on.")
    if then != now:
        log.info(f"Warning: the {both}.")


def unseen(files: Files, saved: Checkpoint) -> Files:
    """A file is recognised by its content and the end of its path, so it may have moved."""
    by_name = defaultdict(list)
    for index in range(len(files)):
        name = relative_name(files, index, files.folder)
        by_name[name.rpartition("/")[2]].append((f"/{name}", index))

    def places(name: str) -> list[int]:
        alike = by_name.get(name.rpartition("/")[2], [])
        exact = [index for own, index in alike if own == f"/{name}"]
        return exact or [
            k for own, k in alike if own.endswith(f"/{name}") or f"/{name}".endswith(own)
        ]

    train, val, held_out = (saved["data"][key] for key in ("train", "val", "held_out"))
    probes, found = train["probes"], 0
    for name, content in probes:
        with suppress(OSError, ValueError):
            found += any(checksum(files, index)[0] == content for index in places(name))
    # A source that reads at random has no probes, and is known only by its size.
    is_own = found > len(probes) / 2 if probes else len(files) == train["size"] + val["size"]
    if held_out and is_own:
        names = held_out.split("\0")
        if not (present := [each[0] for each in map(places, names) if len(each) == 1]):
            raise UserError(
                f"{files.folder} has the run's training files, but none that it held out."
            )
        log.info(
            f"The model was trained on this data, so only the {len(present):,} samples of the "
            f"{len(names):,} that its run held out are scored."
        )
        return files.subset(np.isin(np.arange(len(files)), present))
    if found:
        log.info(
            f"Warning: the model was trained on files in this folder ({found} of {len(probes)} "
            "that were tried are here), so these scores flatter it."
        )
    return files
