"""Where each sample lies inside a tar file. Found once, by reading its headers, and then cached."""

import hashlib
import io
import os
import tarfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from feedline.data.images.formats import COMMON, EXTENSIONS
from feedline.data.sources.index import is_clutter
from feedline.errors import UserError
from feedline.files import lock_for, write_atomically
from feedline.logs import log
from feedline.processes import WORKERS, exit_with_parent

VERSION = 2
SHARDS = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst")  # most, to refuse them
LONGEST_KEY, LONGEST_HEADER = 512, 1 << 16  # bytes
MOST_PADDING = tarfile.RECORDSIZE + tarfile.BLOCKSIZE  # the zeros that tar puts at the end
NO_LABEL, NO_IMAGE, SEVERAL_IMAGES = -1, -1, -2  # in place of a label, and of a start
Sample = dict[str, tuple[int, int]]  # by extension: the label or the start, and the size


def index_of(shard: Path, cache: Path | None) -> np.ndarray:
    """A record per sample: its `key`, `label`, and the `start` and `length` of its image."""
    if cache is None:
        return scan(shard)
    if not (path := path_of(shard, cache)).exists():
        write_index(shard, path)
    return np.load(path)


def index_all(shards: list[Path], cache: Path, processes: int) -> None:
    """Fill the cache. Parsing headers is slow Python, so several processes share it."""
    missing = {shard: path for shard in shards if not (path := path_of(shard, cache)).exists()}
    if missing:
        log.info(f"Indexing the shards in {shards[0].parent}. This happens only once.")
        with ProcessPoolExecutor(min(processes, len(missing)), WORKERS, exit_with_parent) as pool:
            list(pool.map(write_index, missing.keys(), missing.values()))


def path_of(shard: Path, cache: Path) -> Path:
    status = shard.stat()  # a shard that has changed gets a new index
    identity = repr((VERSION, str(shard.resolve()), status.st_size, status.st_mtime_ns))
    return cache / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.npy"


def write_index(shard: Path, path: Path) -> None:
    np.save(content := io.BytesIO(), scan(shard))
    with lock_for(path):  # other runs may be here too
        write_atomically(path, content.getvalue())


def scan(shard: Path) -> np.ndarray:
    keys, samples = group(shard)
    # Beside a.jpg, a.seg.png is not the image. But a shard may hold only input.jpg and output.cls.
    fields = {field for sample in samples for field in sample}
    images = fields & {*EXTENSIONS} or {field for field in fields if not field.endswith(".cls")}
    labels = {".cls"} & fields or {field for field in fields if field.endswith(".cls")}

    def record(key: bytes, sample: Sample) -> tuple[bytes, int, int, int]:
        label = [sample[field][0] for field in sample if field in labels]
        places = [sample[field] for field in sample if field in COMMON]
        places = places or [sample[field] for field in sample if field in images]
        if len(places) != 1:
            places = [(SEVERAL_IMAGES if places else NO_IMAGE, 0)]
        return key, label[0] if len(label) == 1 else NO_LABEL, *places[0]

    longest = max(map(len, keys), default=1)
    kind = [("key", f"S{longest}"), ("label", "i8"), ("start", "i8"), ("length", "i8")]
    return np.array(list(map(record, keys, samples)), kind)


def group(shard: Path) -> tuple[list[bytes], list[Sample]]:
    """The shard's images and labels, by WebDataset's rule: a key ends at the name's first dot."""
    keys, samples, latest = list[bytes](), list[Sample](), dict[bytes, Sample]()
    for member, label in members(shard):
        folder, slash, name = member.name.rpartition("/")
        stem, _, extension = name.partition(".")
        key, field = os.fsencode(folder + slash + stem), f".{extension.lower()}"
        if len(key) > LONGEST_KEY:
            raise UserError(f"{shard} has a key of over {LONGEST_KEY} bytes: {name:.60}")
        if field.endswith((".cls", *EXTENSIONS)):
            if key not in latest or field in latest[key]:  # a key may be used again
                latest[key] = {}
                keys.append(key)
                samples.append(latest[key])
            value = label if field.endswith(".cls") else member.offset_data
            latest[key][field] = value, member.size
    return keys, samples


class Headers(io.BufferedReader):
    """A file of which only headers are read. A damaged one may claim to be gigabytes long."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= LONGEST_HEADER:
            raise tarfile.ReadError(f"it has a header of {size} bytes")
        return super().read(size)


def members(shard: Path) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Each file in the shard, with the class number that it holds, if it is a .cls file."""
    if not shard.is_file():
        raise UserError(f"{shard} is not a file.")
    try:
        with Headers(io.FileIO(shard)) as file, tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                if member.size < 0 or member.issparse() or tar.offset <= member.offset:
                    raise tarfile.ReadError(f"{member.name:.60} is sparse, or has no size")
                if member.islnk() or member.issym():
                    raise UserError(
                        f"{shard} holds a link, {member.name}, in place of a file. "
                        "Make it with tar --dereference --hard-dereference."
                    )
                parts = member.name.removeprefix("./").split("/")
                if member.isfile() and not any(map(is_clutter, parts)):
                    yield member, label_in(file, member)
            # tarfile stops without a word at a damaged header, and at any block of zeros.
            rest = os.pread(file.fileno(), MOST_PADDING + 1, tar.offset)
            if any(rest) or not tarfile.BLOCKSIZE <= len(rest) <= MOST_PADDING:
                raise tarfile.ReadError(
                    f"it does not end properly at byte {tar.offset:,}. Its end may have been "
                    "zeroed, or two tar files joined"
                )
    except (tarfile.TarError, ValueError, OverflowError, RecursionError, IndexError) as error:
        raise UserError(
            f"{shard} is cut short, damaged, or not an uncompressed tar file ({error}). "
            "Copy it again, or decompress it."
        ) from error


def label_in(file: Headers, member: tarfile.TarInfo) -> int:
    if not member.name.lower().endswith(".cls"):
        return NO_LABEL
    text = os.pread(file.fileno(), min(member.size, 18), member.offset_data).strip()  # fits int64
    return int(text) if text.isdigit() else NO_LABEL
