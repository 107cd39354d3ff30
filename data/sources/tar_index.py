"""Where each sample lies inside a tar file. Found once, by reading its headers, and then cached."""

import hashlib
import io
import os
import tarfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from feedline.data.images.decode import EXTENSIONS
from feedline.data.sources.index import is_clutter
from feedline.errors import UserError
from feedline.files import lock_for, write_atomically
from feedline.logs import log
from feedline.processes import WORKERS, exit_with_parent

VERSION = 1
NO_LABEL, NO_IMAGE, SEVERAL_IMAGES = -1, -1, -2  # in place of a label, and of a start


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
    samples: list[list] = []  # key, label, start, length
    latest: dict[str, tuple[list, set[str]]] = {}  # by key: the sample, and its extensions so far
    for tar, member in members(shard):
        # WebDataset's rule: the key ends at the first dot of the file's own name.
        folder, slash, name = member.name.rpartition("/")
        stem, _, extension = name.partition(".")
        key, extension = folder + slash + stem, f".{extension.lower()}"
        if extension != ".cls" and not extension.endswith(EXTENSIONS):
            continue
        if key not in latest or extension in latest[key][1]:  # a key may be used again
            latest[key] = [os.fsencode(key), NO_LABEL, NO_IMAGE, 0], set()
            samples.append(latest[key][0])
        sample, seen = latest[key]
        seen.add(extension)
        if extension != ".cls":
            sample[2:] = (
                member.offset_data if sample[2] == NO_IMAGE else SEVERAL_IMAGES,
                member.size,
            )
        elif file := tar.extractfile(member):
            text = file.read(18).strip()
            sample[1] = int(text) if text.isdigit() else NO_LABEL
    longest = max((len(sample[0]) for sample in samples), default=1)
    kind = [("key", f"S{longest}"), ("label", "i8"), ("start", "i8"), ("length", "i8")]
    return np.array(list(map(tuple, samples)), kind)


def members(shard: Path) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    try:
        with open(shard, "rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                parts = member.name.removeprefix("./").split("/")
                if member.isfile() and not any(map(is_clutter, parts)):
                    yield tar, member
                elif member.islnk() or member.issym():
                    raise UserError(
                        f"{shard} holds a link, {member.name}, in place of a file. "
                        "Make it with tar --dereference --hard-dereference."
                    )
            file.seek(tar.offset)  # tarfile stops at a damaged header as if it were the end
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"no end mark at byte {tar.offset:,}")
    except tarfile.TarError as error:
        raise UserError(
            f"{shard} is cut short, damaged, or not an uncompressed tar file ({error}). "
            "Copy it again, or decompress it."
        ) from error
