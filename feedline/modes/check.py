"""mode=check: decodes every sample, and reports what would stop a run or spoil its result.

It writes nothing.
"""

import hashlib
import os
import pickle
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import IO, NamedTuple

import numpy as np
import torch
from omegaconf import DictConfig
from torch.utils.data import DataLoader

from feedline import world
from feedline.config.nodes import updated
from feedline.config.start import StartingPoint
from feedline.data.dataset import Dataset
from feedline.data.plan import Job
from feedline.data.samples import pixels_of
from feedline.data.workers import job_options
from feedline.errors import MissingLibrary, UserError
from feedline.logs import log
from feedline.run.test_split import add_test_split
from feedline.stall import StallTimer
from feedline.training.inputs import make_dataset, workers_of

NARROW = 32  # levels of 255, between an image's darkest and brightest pixels
LISTED = 20  # examples of each warning


class Finding(NamedTuple):
    split: str
    number: int  # of the sample
    fault: str = ""
    label: str = ""
    digest: bytes = b""  # of the pixels
    spread: float = np.inf  # between the darkest and the brightest of them


def run(cfg: DictConfig, start: StartingPoint, device: torch.device) -> None:
    """Read every sample, on all ranks together. Print the counts, and refuse any bad files."""
    changes = {"data.index_dir": None} if "index_dir" in cfg.data else {}
    # Whole images, since the decoder that shrinks them does not report damage.
    whole = {"data.max_side": None} if cfg.image_size else {}
    dataset = make_dataset(cfg := updated(cfg, changes | whole), start)
    add_test_split(cfg, dataset.sources)
    sizes = {split: len(source) for split, source in dataset.sources.items()}
    log.info(f"Reading all {sum(sizes.values()):,} samples.")
    shares = (Job(s, 0, np.arange(world.rank(), size, world.size())) for s, size in sizes.items())
    jobs = (part for share in shares for part in share.parts(32))
    options = job_options(partial(inspect_all, dataset), jobs, workers_of(cfg.loader), 0)
    mine = []
    with closing(StallTimer(cfg.stall_timeout)) as timer, timer.waiting():
        for findings in DataLoader(**options, collate_fn=list):
            mine += findings
            timer.reset()
    findings = sorted(finding for share in world.gather(mine) for finding in share)

    readable = [each for each in findings if not each.fault]
    show_counts(readable, dataset)
    warnings = show_warnings(readable, dataset)
    for fault in (faults := sorted(each.fault for each in findings if each.fault)):
        log.info(f"Bad: {fault}")
    world.gather(None)  # rank 0 has printed it all
    if faults:
        raise UserError(
            f"{len(faults):,} bad file(s), listed above. Mend or remove them, or, for those that "
            "cannot be read, pass data.on_error=skip."
        )
    log.info("Every sample can be read" + ", but see the warnings above" * bool(warnings) + ".")


def inspect_all(dataset: Dataset, job: Job) -> list[Finding]:
    with captured_stderr() as complaints:
        return [inspect(dataset, job.split, index, complaints) for index in job.indices.tolist()]


def inspect(dataset: Dataset, split: str, index: int, complaints: IO[bytes]) -> Finding:
    """Decode one sample, and return what is wrong with it, or else its label and digest."""
    name, earlier = dataset.sources[split].name(index), complaints.seek(0, os.SEEK_END)
    try:
        sample = dataset.read(split, index)
    except MissingLibrary:
        raise
    except UserError as error:  # it names the file itself
        return Finding(split, index, str(error).splitlines()[0])
    except Exception as error:
        return Finding(split, index, f"{name}: {error}")
    complaints.seek(earlier)
    if damage := [line for line in complaints if line.startswith(b"Corrupt JPEG data")]:
        reason = damage[0].decode().strip()
        return Finding(split, index, f"{name}: it decodes, but is damaged ({reason})")
    image = pixels_of(sample)
    if not image.isfinite().all():
        return Finding(split, index, f"{name}: it has values that are NaN or infinite")
    if not dataset.has_image:
        digest = hashlib.sha256(pickle.dumps(sorted(sample.items()))).digest()[:16]
        return Finding(split, index, digest=digest)
    target = sample["target"].tolist() if "target" in sample else None
    pixels = image.contiguous().numpy()
    spread = float(np.ptp(pixels, axis=(1, 2)).max())
    if spread and image.dtype != torch.uint8:  # NARROW is in levels of 255
        spread = np.inf
    label = dataset.classes[target] if isinstance(target, int) else str(target)
    digest = hashlib.sha256(pixels.data).digest()[:16]
    return Finding(split, index, label=label, digest=digest, spread=spread)


@contextmanager
def captured_stderr() -> Iterator[IO[bytes]]:
    """Collect standard error in a file: libjpeg forgives some damage, and only prints it there."""
    original = os.dup(2)
    with tempfile.TemporaryFile(buffering=0) as file:
        os.dup2(file.fileno(), 2)
        try:
            yield file
        finally:
            os.dup2(original, 2)
            os.close(original)


def show_counts(findings: list[Finding], dataset: Dataset) -> None:
    """Print a table of the readable samples, by class and split."""
    by_class = isinstance(dataset.example_target, int)
    counts = Counter((each.split, each.label if by_class else "all") for each in findings)
    names = dataset.classes if by_class else ["all"]
    width = max(map(len, ["class", *names]))
    log.info("class".ljust(width) + "".join(f"{split:>10}" for split in dataset.sources))
    for name in names:
        log.info(name.ljust(width) + "".join(f"{counts[s, name]:>10,}" for s in dataset.sources))


def show_warnings(findings: list[Finding], dataset: Dataset) -> int:
    """Print what can be read but would make a result mislead, and count those cases."""
    alike = defaultdict(list)
    for each in findings:
        alike[each.digest].append(each)
    groups = [group for group in alike.values() if len(group) > 1]
    narrow = f"within a range of under {NARROW} levels (for 16-bit files, see data.max_value)"
    leaks = [(group, {each.split for each in group}) for group in groups]
    conflicts = [group for group in groups if len({each.label for each in group}) > 1]
    cases = {
        "identical in training and validation": [g for g, s in leaks if s >= {"train", "val"}],
        "identical in the test split and another": [g for g, s in leaks if s > {"test"}],
        "identical, but with different labels": conflicts,
        "blank": [[each] for each in findings if each.spread == 0],
        narrow: [[each] for each in findings if 0 < each.spread < NARROW],
    }
    for what, found in cases.items():
        if found:
            log.info(f"Warning: {len(found):,} image(s) are {what}:")
        for group in found[:LISTED]:
            shown = {(each.split, each.label): each for each in group}.values()
            log.info("  " + " = ".join(dataset.sources[f.split].name(f.number) for f in shown))
        if found[LISTED:]:
            log.info(f"  and {len(found) - LISTED:,} more")
    return sum(map(len, cases.values()))
