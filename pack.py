"""Packs a data set's image files into tar shards, for data=shards and for the webdataset library.

    python pack.py data.root=PATH out=PATH

The files are copied as they are, but for those larger than any data.max_side, which are shrunk.
With data=shards and no `out`, it only adds the index by which shards are read from a URL.
"""

import io
import re
import tarfile
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from omegaconf import DictConfig
from PIL import Image
from pydantic import Field
from torch.utils.data import DataLoader
from tqdm import tqdm

from feedline import keys, machine, world
from feedline.commands import run_command
from feedline.config.nodes import plain
from feedline.config.start import StartingPoint
from feedline.data import masks, samples
from feedline.data.fields import PER_BOX, POINTS
from feedline.data.images.decode import decode_image
from feedline.data.images.formats import EXTENSIONS, Options, header_of
from feedline.data.info import SourceInfo
from feedline.data.plan import Job, shuffled
from feedline.data.points import Points
from feedline.data.samples import Sample, ignoring_bad_files
from feedline.data.sources import Source
from feedline.data.sources.by_range import write_index
from feedline.data.sources.classes import numbers_disagree
from feedline.data.sources.index import few
from feedline.data.sources.tar_index import INDEX
from feedline.data.workers import job_options
from feedline.errors import UserError
from feedline.files import create_once, is_filled, writing
from feedline.logs import log
from feedline.run.test_split import add_test_split
from feedline.training import inputs

LOSSY = "JPEG", "MPO", "WEBP", "AVIF", "HEIF"  # their copies are JPEGs, and any other's a PNG
MEMBERS = {"mask": "mask.png"} | {name: f"{name}.npy" for name in PER_BOX}  # by field
AT_ONCE = 16  # samples that a worker takes

Members = dict[str, bytes]  # a sample's files in the shard, by name


class PackKeys(keys.Keys):
    out: keys.Text | None
    shard_mb: Annotated[float, Field(ge=0.001)]


def pack(cfg: DictConfig, start: StartingPoint, _device: torch.device) -> None:
    keys.check(PackKeys, plain(cfg))
    if cfg.out is None and cfg.choices.data == "shards":
        return index_only(cfg)
    if cfg.out is None:
        raise UserError("Give the folder to create, as out=PATH.")
    out, sources = Path(cfg.out), inputs.make_sources(cfg, start)
    if is_filled(out) or out.is_file():
        raise UserError(f"{out} is not empty. Choose another folder for out.")
    add_test_split(cfg, sources)
    info = SourceInfo(sources["train"])
    fields = further_members(info.first)
    black_and_white = "mask" in info.first and info.has_black_and_white_masks()

    def fill(folder: Path) -> None:
        classes = "".join(f"{name}\n" for name in sources["val"].classes)
        (folder / "classes.txt").write_text(classes, encoding="utf-8")
        for split, source in sources.items():
            packed = in_workers(source, partial(members_of, source, cfg, black_and_white))
            with tqdm(packed, split, len(source), leave=False, mininterval=1) as progress:
                count = write_shards(iter(progress), folder / split, cfg.shard_mb * 1e6)
            log.info(f"{split}: {len(source):,} samples in {count} shard(s).")
        write_index(folder, fields)

    with writing(out):
        world.from_rank_zero(lambda: create_once(out, fill))
    if not fields and numbers_disagree(classes := sources["val"].classes):
        log.warning(
            f"The class numbers in these shards count from 0 in classes.txt ({few(classes)}), and "
            "differ from the folders' names. data.classes=FILE sets another order."
        )
    listed = f" 'data.fields=[{','.join(fields)}]'" if fields else ""
    log.info(f"Train on them with: data=shards data.root={out}{listed}")


def index_only(cfg: DictConfig) -> None:
    if "://" in cfg.data.root:
        raise UserError("The index is made from a local folder of the shards, not from a URL.")
    fields = [name.lower().removeprefix(".") for name in cfg.data.fields or ()]
    world.from_rank_zero(lambda: write_index(Path(cfg.data.root), fields))
    log.info(f"Wrote {Path(cfg.data.root, INDEX)}. Upload it beside the shards.")


def further_members(first: Sample) -> list[str]:
    """Return the extensions of a sample's masks or boxes, or refuse one that shards cannot hold."""
    others, target = first.keys() - {"image", "target"}, first.get("target", np.array(0))
    is_labelled = len(first) > 1 and target.ndim == 0 and target.dtype.kind in "iu"
    if not (isinstance(first.get("image"), bytes) and is_labelled and others <= MEMBERS.keys()):
        raise UserError(
            "pack.py takes image files with one class each, a mask or boxes, and no other fields: "
            "data=folder data.root=PATH"
        )
    return [MEMBERS[name] for name in sorted(others)]


def in_workers(source: Source, make: Any) -> Iterator[Members]:
    """Yield `make(index)` for every sample, from a process on each core."""
    # Shuffled, for readers that stream. The keys keep the source's order, which Feedline follows.
    jobs = Job("train", 0, shuffled(len(source), "pack")[::-1]).parts(AT_ONCE)
    options = job_options(partial(for_job, make), iter(jobs), min(machine.cores(), len(jobs)), 0)
    for made in chain.from_iterable(DataLoader(**options, collate_fn=list)):
        if isinstance(made, UserError):
            raise made
        yield made


def for_job(make: Any, job: Job) -> list[Members | UserError]:
    """Make a job's samples. A refusal is returned, since a DataLoader would add its traceback."""
    try:
        return list(map(make, job.indices.tolist()))
    except UserError as error:
        return [error]


def members_of(
    source: Source, cfg: DictConfig, black_and_white: bool | None, index: int
) -> Members:
    """Read a sample, shrink it if it is too large, and encode each of its fields."""
    name = source.name(index).removeprefix(f"{source.folder or cfg.data.root}/")
    stem, _, extension = name.rpartition(".")
    try:
        sample = samples.read(source, index)
        if "mask" in sample:
            mask = masks.class_numbers(sample["mask"], len(source.classes), black_and_white)
            sample["mask"] = mask
        if not name.lower().endswith(EXTENSIONS):  # as a row of a Parquet file
            stem, extension = name, str(header_of(sample["image"]).format)
        if cfg.data.max_side:
            with ignoring_bad_files() if cfg.data.on_error == "skip" else nullcontext():
                extension = shrink(sample, cfg) or extension
    except Exception as error:  # decoders raise many kinds, and each means a bad file
        raise UserError(f"Cannot read {source.name(index)}: {error}") from error

    key = f"{index:09}_{re.sub('[^A-Za-z0-9-]+', '_', stem)[-80:]}"  # a key may not hold a dot
    members = {re.sub("jpeg|jpe|jfif", "jpg", extension.lower()): sample.pop("image")}
    if "target" in sample:
        members["cls"] = b"%d" % sample.pop("target")
    for field, values in sample.items():
        if field == "mask":
            Image.fromarray(values).save(file := io.BytesIO(), "PNG")
        else:
            np.save(file := io.BytesIO(), values)
        members[MEMBERS[field]] = file.getvalue()
    return {f"{key}.{extension}": content for extension, content in members.items()}


def shrink(sample: Sample, cfg: DictConfig) -> str:
    """Turn a large sample upright and shrink it, in place. Return any new extension."""
    stored, kind = sample["image"], str(header_of(sample["image"]).format)
    frame = np.array([masks.geometry_of(stored)])  # its height, width and EXIF orientation
    if frame[0, :2].max() <= cfg.data.max_side:
        return ""
    options = Options(cfg.data.max_side, plain(cfg.data)["background"], cfg.data.max_value)
    image = decode_image(stored, options)
    if "mask" in sample:
        sample["mask"] = masks.aligned(sample["mask"], stored, image.shape[1:]).numpy()
    if given := {
        name: [sample[name].astype("f")] for name in POINTS if np.size(sample.get(name, []))
    }:
        points = Points(given, frame)
        points.make_upright(frame[:, 2])
        points.resize(np.array([image.shape[:0:-1]]))
        sample |= {name: moved[0] for name, moved in points.moved(given, per_box=[]).items()}
    kind = "JPEG" if kind in LOSSY else "PNG"
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(file := io.BytesIO(), kind, quality=90)
    sample["image"] = file.getvalue()
    return kind


def write_shards(packed: Iterator[Members], into: Path, shard_bytes: float) -> int:
    """Write the samples into tar files of about that size, and return how many those are."""
    into.mkdir()
    count, sample = 0, next(packed, None)
    while sample:
        with tarfile.open(into / f"{count:06}.tar", "w") as tar:
            while sample and tar.offset < shard_bytes:
                for name, content in sample.items():
                    member = tarfile.TarInfo(name)
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
                sample = next(packed, None)
        count += 1
    return count


def main() -> None:
    run_command(pack, name="pack")


if __name__ == "__main__":
    main()
