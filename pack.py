"""Packs a folder of images into tar shards, for data=shards and for the webdataset library.

    python pack.py data.root=PATH out=PATH

The files are copied as they are, not encoded again. With data=shards and no `out`, it only adds the
index by which shards are read from a URL.
"""

import io
import re
import tarfile
from pathlib import Path
from typing import Annotated

import torch
from omegaconf import DictConfig
from pydantic import Field

from feedline import keys, world
from feedline.commands import run_command
from feedline.config.nodes import plain
from feedline.config.start import StartingPoint
from feedline.data.plan import shuffled
from feedline.data.sources import Source
from feedline.data.sources.by_range import write_index
from feedline.data.sources.classes import numbers_disagree
from feedline.data.sources.index import Files, few
from feedline.data.sources.tar_index import INDEX
from feedline.errors import UserError
from feedline.files import create_once, is_filled, writing
from feedline.logs import log
from feedline.run.test_split import add_test_split
from feedline.training import inputs


class PackKeys(keys.Keys):
    out: keys.Text | None
    shard_mb: Annotated[float, Field(ge=0.001)]


def pack(cfg: DictConfig, start: StartingPoint, _device: torch.device) -> None:
    keys.check(PackKeys, plain(cfg))
    if cfg.out is None and cfg.choices.data == "shards":
        if "://" in cfg.data.root:
            raise UserError("The index is made from a local folder of the shards, not from a URL.")
        world.from_rank_zero(lambda: write_index(Path(cfg.data.root)))
        log.info(f"Wrote {Path(cfg.data.root, INDEX)}. Upload it beside the shards.")
        return
    if cfg.out is None:
        raise UserError("Give the folder to create, as out=PATH.")
    out, sources = Path(cfg.out), inputs.make_sources(cfg, start)
    if is_filled(out) or out.is_file():
        raise UserError(f"{out} is not empty. Choose another folder for out.")
    add_test_split(cfg, sources)

    def fill(partial: Path) -> None:
        classes = "".join(f"{name}\n" for name in sources["val"].classes)
        (partial / "classes.txt").write_text(classes, encoding="utf-8")
        for split, source in sources.items():
            count = write_shards(source, partial / split, cfg.shard_mb * 1e6)
            log.info(f"{split}: {len(source):,} samples in {count} shard(s).")
        write_index(partial)

    with writing(out):
        world.from_rank_zero(lambda: create_once(out, fill))
    if numbers_disagree(classes := sources["val"].classes):
        log.warning(
            f"The class numbers in these shards count from 0 in classes.txt ({few(classes)}), and "
            "differ from the folders' names. data.classes=FILE sets another order."
        )
    log.info(f"Train on them with: data=shards data.root={out}")


def write_shards(source: Source, into: Path, shard_bytes: float) -> int:
    if type(source) is not Files or source.labels.ndim > 1:  # a subclass has other fields
        raise UserError("pack.py takes image files with one class each: data=folder data.root=PATH")
    into.mkdir()
    # Shuffled, for readers that stream. The keys keep the folder's order, which Feedline follows.
    left, count = shuffled(len(source), "pack").tolist(), 0
    while left:
        with tarfile.open(into / f"{count:06}.tar", "w") as tar:
            while left and tar.offset < shard_bytes:
                add_sample(tar, source, left.pop())
        count += 1
    return count


def add_sample(tar: tarfile.TarFile, source: Files, index: int) -> None:
    try:
        data, label = source.read(index)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {source.name(index)}: {error}.") from error
    stem, _, extension = source.names[index].rpartition(".")
    key = f"{index:09}_{re.sub('[^A-Za-z0-9-]+', '_', stem)[-80:]}"  # a key may not hold a dot
    extension = re.sub("jpeg|jpe|jfif", "jpg", extension.lower())
    for name, content in (f"{key}.{extension}", data), (f"{key}.cls", b"%d" % label):
        member = tarfile.TarInfo(name)
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))


def main() -> None:
    run_command(pack, name="pack")


if __name__ == "__main__":
    main()
