"""Where each sample lies inside a tar file. Found once, by reading its headers, and then cached."""

import hashlib
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

from feedline.data.decode import EXTENSIONS
from feedline.data.sources.index import is_clutter
from feedline.errors import UserError

VERSION = 1
NO_LABEL, NO_IMAGE, SEVERAL_IMAGES = -1, -1, -2  # in place of a label, and of a start


def index_of(shard: Path, cache: Path | None) -> np.ndarray:
    """A record per sample: its `key`, `label`, and the `start` and `length` of its image."""
    if cache is None:
        return scan(shard)
    status = shard.stat()  # a shard that has changed gets a new index
    identity = repr((VERSION, str(shard.resolve()), status.st_size, status.st_mtime_ns))
    path = cache / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.npy"
    if not path.exists():
        records = scan(shard)
        cache.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=cache, delete=False) as partial:  # other runs may be here too
            np.save(partial, records)
            partial.flush()
            os.fsync(partial.fileno())
        os.replace(partial.name, path)
    return np.load(path)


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
