"""A URL as data.root: its files are copied to this machine once, through fsspec.

Each version of an object has its own file in the cache, and each state of the whole URL has its own
folder of links to those. So a changed object is fetched again, and no run in progress is disturbed.
"""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from threading import Event
from typing import Any

from tqdm import tqdm

from feedline.data.sources.index import is_clutter
from feedline.errors import UserError
from feedline.extras import needs
from feedline.files import create_once, lock_for, writing
from feedline.logs import log

CHUNK, THREADS, TRIES = 16 << 20, 8, 5
# What file systems call the thing that changes with an object's content.
VERSIONS = "ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "created"
LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}


def local(root: Path | str, endings: tuple[str, ...], cache: Path) -> Path:
    """A folder with the files under `root` whose names end so. A local one is itself."""
    if "://" not in (url := str(root)):
        if not Path(root).is_dir():
            raise UserError(f"data.root={root} is not a folder.")
        return Path(root)
    system, objects = list_objects(url, endings)
    copies = {
        name: cache / "objects" / digest(url, name, version_of(info))
        for name, info in objects.items()
    }

    def fill(folder: Path) -> None:
        for name, copy in copies.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(copy.absolute())

    with writing(cache), lock_for(cache / "urls" / digest(url)):  # one process fetches; others wait
        if missing := [(objects[name], copy) for name, copy in copies.items() if not copy.exists()]:
            size = sum(info["size"] for info, _ in missing)
            log.warning(f"Copying {size / 1e9:.2f} GB from {url} into {cache}. This happens once.")
            (cache / "objects").mkdir(exist_ok=True)
            fetch_all(system, missing, size)
        create_once(folder := cache / "urls" / digest(*sorted(copies.values())), fill)
    return folder


def list_objects(url: str, endings: tuple[str, ...]) -> tuple[Any, dict[str, Any]]:
    import fsspec

    scheme = url.partition("://")[0]
    if library := LIBRARIES.get(scheme):
        with needs(library, f"{scheme}://"):
            import_module(library)
    try:
        system, top = fsspec.core.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
        found = system.find(top, detail=True)
    except ImportError as error:  # fsspec knows what the other schemes need
        raise UserError(f"{scheme}:// needs a library that is not installed. {error}") from error
    except Exception as error:  # each file system has its own kinds
        raise UserError(f"Cannot list {url}: {type(error).__name__}: {error}") from error
    objects = {path.removeprefix(top).lstrip("/"): info for path, info in found.items()}
    objects = {
        name: info
        for name, info in objects.items()
        if name.lower().endswith(endings) and not any(map(is_clutter, name.split("/")))
    }
    if not objects:
        raise UserError(f"{url} has no {endings[0]} files, or these credentials cannot see them.")
    return system, objects


def fetch_all(system: Any, missing: list[tuple[dict[str, Any], Path]], size: int) -> None:
    pool, stop = ThreadPoolExecutor(THREADS), Event()
    with tqdm(total=size, unit="B", unit_scale=True, disable=None) as bar:
        try:
            list(pool.map(partial(fetch, system, bar, stop), *zip(*missing)))
        finally:  # after a failure or Ctrl-C, the other threads stop at their next chunk
            stop.set()
            pool.shutdown(cancel_futures=True)


def fetch(system: Any, bar: tqdm, stop: Event, info: dict[str, Any], copy: Path) -> None:
    """It continues whatever an earlier attempt left."""
    unfinished, path = copy.with_suffix(".partial"), info["name"]
    with open(unfinished, "ab") as file:
        bar.update(file.tell())
        while (start := file.tell()) < info["size"]:
            if stop.is_set():
                return
            end = min(start + CHUNK, info["size"])
            if not (chunk := persistently(system.cat_file, path, start=start, end=end)):
                break
            bar.update(file.write(chunk))
            file.flush()
        os.fsync(file.fileno())
    now = persistently(system.info, path)
    if unfinished.stat().st_size != info["size"] or version_of(now) != version_of(info):
        unfinished.unlink()
        raise UserError(f"{path} changed while it was being copied. Run the command again.")
    unfinished.replace(copy)


def persistently(request: Any, path: str, **options: Any) -> Any:
    for attempt in range(TRIES):
        try:
            return request(path, **options)
        except Exception as error:
            if attempt == TRIES - 1:
                raise UserError(
                    f"Cannot fetch {path}: {type(error).__name__}: {error}\n"
                    "Run the command again, and the copy will continue."
                ) from error
            time.sleep(2**attempt / 4)


def version_of(info: dict[str, Any]) -> tuple[int, str]:
    return info["size"], next((str(info[key]) for key in VERSIONS if info.get(key)), "")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
