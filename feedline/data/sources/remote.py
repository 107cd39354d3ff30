"""Lists the files behind a URL in data.root, and copies them to this machine through fsspec.

Each version of an object has its own file in the cache, and each state of the whole URL has its own
folder of links to those. So a changed object is fetched again, and no run in progress is disturbed.
A web server's folder pages are listed and read as an object store is.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from threading import Event
from typing import Any
from urllib.parse import unquote

from fsspec.core import url_to_fs
from tqdm import tqdm

from feedline.censor import LOGIN, without_credentials
from feedline.data.sources.index import is_clutter, require_folder
from feedline.errors import UserError, needs
from feedline.files import atomic, create_once, lock_for, writing
from feedline.logs import log

CHUNK, THREADS, TRIES = 16 << 20, 8, 7  # the tries take 16 s in all
CONNECTIONS = 100  # of each process, as aiohttp has by default. boto has 10
# What file systems call the thing that changes with an object's content.
VERSIONS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "mtime",
    "LastModified",
    "Last-Modified",
    "created",
)
LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}
WEB_THREADS = 64  # that ask a web server for the sizes of its files


def local(root: Path | str, endings: tuple[str, ...], cache: Path) -> Path:
    """Return `root` if it is a folder, or else a folder of the URL's files with these endings."""
    if "://" not in (url := str(root)):
        require_folder(Path(root))
        return Path(root)
    return hiding_credentials(copy_of, url, endings, cache)


def hiding_credentials(function: Callable[..., Any], url: str, *arguments: Any) -> Any:
    """Return `function(url, *arguments)`, and keep the URL's secrets out of any UserError."""
    try:
        return function(url, *arguments)
    except UserError as error:  # a library's message may quote the URL, or one it was led to
        kind, message = type(error), without_credentials(str(error))
    password, query = "".join(LOGIN.findall(url)).partition(":")[2], url.partition("?")[2]
    for piece in re.findall(r"[^/@]{4,}", f"{password}/{query}"):  # or a part, taken for a bucket
        message = message.replace(piece, "...")
    raise kind(message)  # out here, so that it does not carry the first error along


def copy_of(url: str, endings: tuple[str, ...], cache: Path) -> Path:
    """Fetch the objects that the cache lacks, and return a folder of links to all of them."""
    system, objects = list_objects(url, endings)
    url = without_credentials(url)
    copies = {
        name: cache / "objects" / digest(url, name, version_of(info))
        for name, info in objects.items()
    }

    def fill(folder: Path) -> None:
        for name, copy in copies.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(copy.absolute())

    # One process fetches while the others wait. Where the lock is local, one on each machine does.
    with writing(cache), lock_for(cache / "urls" / digest(url)):
        if missing := [(objects[name], copy) for name, copy in copies.items() if not copy.exists()]:
            size = sum(info["size"] for info, _ in missing)
            log.warning(f"Copying {size / 1e6:,.1f} MB from {url} into {cache}, once.")
            (cache / "objects").mkdir(exist_ok=True)
            fetch_all(system, missing, size)
        create_once(folder := cache / "urls" / digest(*sorted(copies.values())), fill)
    return folder


def file_system(url: str) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, and the URL's path in it."""
    if LIBRARIES.get(scheme := url.partition("://")[0]) == "aiohttp":
        return web_file_system(url)
    options = {"config_kwargs": {"max_pool_connections": CONNECTIONS}} if scheme == "s3" else {}
    return url_to_fs(url, skip_instance_cache=True, use_listings_cache=False, **options)


def list_objects(url: str, endings: tuple[str, ...]) -> tuple[Any, dict[str, Any]]:
    """Return the file system, and the size and version of each object with these endings."""
    scheme = url.partition("://")[0]
    if library := LIBRARIES.get(scheme):
        with needs(library, f"{scheme}://"):
            import_module(library)
    try:
        system, top = file_system(url)
        if library == "aiohttp":
            objects = list_web_objects(system, top, endings)
        else:
            found = system.find(top, detail=True)
            objects = {path.removeprefix(top).lstrip("/"): info for path, info in found.items()}
    except ImportError as error:  # fsspec knows what the other schemes need
        raise UserError(f"{scheme}:// needs a library that is not installed. {error}") from error
    except Exception as error:  # each file system has its own kinds
        raise UserError(f"Cannot list {url}: {type(error).__name__}: {error}") from error
    objects = {
        name: info
        for name, info in objects.items()
        if name.lower().endswith(endings) and not any(map(is_clutter, name.split("/")))
    }
    if not objects:
        hidden = "its page lists none" if library == "aiohttp" else "these credentials see none"
        raise UserError(f"{url} has no {endings[0]} files, or {hidden}. Give a folder's URL.")
    return system, objects


def fetch_all(system: Any, missing: list[tuple[dict[str, Any], Path]], size: int) -> None:
    """Download the missing objects, `size` bytes in all, on several threads."""
    pool, stop = ThreadPoolExecutor(THREADS), Event()
    with tqdm(total=size, unit="B", unit_scale=True, disable=None) as bar:
        try:
            list(pool.map(partial(fetch, system, bar, stop), *zip(*missing)))
        finally:  # after a failure or Ctrl-C, the other threads stop at their next chunk
            stop.set()
            pool.shutdown(cancel_futures=True)


def fetch(system: Any, bar: tqdm, stop: Event, info: dict[str, Any], copy: Path) -> None:
    """Download one object to `copy`, continuing whatever an earlier attempt left."""
    path, size = info["name"], info["size"]
    if copy.exists():  # another machine was quicker
        bar.update(size)
        return
    with atomic(copy, resume=True) as unfinished:
        unfinished.touch()
        with open(unfinished, "r+b") as file:
            bar.update(file.seek(0, os.SEEK_END))
            while (start := file.tell()) < size:
                if stop.is_set():
                    raise CancelledError
                end = min(start + CHUNK, size)
                if not (chunk := request_or_stop(system.cat_file, path, start=start, end=end)):
                    break
                if len(chunk) == size:  # a simple web server sends it all, whatever the range
                    chunk = chunk[start:]
                bar.update(file.write(chunk))
                file.flush()
            os.fsync(file.fileno())
        now = request_or_stop(system.info, path)
        if unfinished.stat().st_size != size or version_of(now) != version_of(info):
            unfinished.unlink()
            raise UserError(f"{path} changed while it was being copied. Run the command again.")


def request_or_stop(request: Any, path: str, **options: Any) -> Any:
    """Return a request's result, retrying after any error. A lasting one becomes a UserError."""
    try:
        return with_retries(lambda _: True, request, path, **options)
    except Exception as error:
        raise UserError(
            without_credentials(f"Cannot fetch {path}: {type(error).__name__}: {error}")
            + "\nRun the command again. What has arrived is kept."
        ) from None


def with_retries(
    may_pass: Callable[[Exception], bool], request: Any, path: str, **options: Any
) -> Any:
    """Return a request's result, retrying after ever longer waits while its error `may_pass`."""
    for attempt in range(TRIES - 1):
        try:
            return request(path, **options)
        except Exception as error:
            if not may_pass(error):
                raise
        time.sleep(2**attempt / 4)
    return request(path, **options)


def version_of(info: dict[str, Any]) -> tuple[int, str]:
    """Return what changes when an object does: its size, and its ETag or the like."""
    return info["size"], next((str(info[key]) for key in VERSIONS if info.get(key)), "")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def web_file_system(url: str) -> tuple[Any, str]:
    """Return a file system for a web server, and the address of the URL's folder."""
    from aiohttp import ClientTimeout  # optional
    from fsspec.implementations.http import HTTPFileSystem

    timeout = ClientTimeout(sock_connect=30, sock_read=60)  # the default also caps the total
    top, _, query = url.partition("?")
    system = HTTPFileSystem(
        skip_instance_cache=True,
        simple_links=False,
        client_kwargs={"timeout": timeout},
        headers={"Accept-Encoding": "identity"},  # or a range would count compressed bytes
        params=query or None,  # with every request, since it may be a token
    )
    return system, top.rstrip("/") + "/"


def is_busy(error: Exception) -> bool:
    """Return whether a web server's error may pass, unlike a wrong address or password."""
    import aiohttp  # optional

    cause = error.__cause__ or error  # `info` calls every failure a missing file
    status = getattr(cause, "status", 0)
    return status >= 500 or status == 429 or isinstance(cause, aiohttp.ServerConnectionError)


def list_web_objects(system: Any, top: str, endings: tuple[str, ...]) -> dict[str, Any]:
    """Return each file's size and version, by its name under `top`."""
    links = {name: link for name, link in walk_pages(system, top) if name.lower().endswith(endings)}
    with ThreadPoolExecutor(WEB_THREADS) as pool:  # a page gives no sizes
        infos = pool.map(partial(with_retries, is_busy, system.info), links.values())
        objects = dict(zip(links, infos))
    if unsized := [name for name, info in objects.items() if info["size"] is None]:
        raise ValueError(f"the server gives no Content-Length for {unsized[0]}")
    return objects


def walk_pages(system: Any, folder: str) -> Iterator[tuple[str, str]]:
    """Yield each file's name and link. fsspec's own walk skips a folder that it fails to fetch."""
    for link in with_retries(is_busy, system.ls, folder, detail=False):
        relative = link.removeprefix(folder).removeprefix("./")
        name = unquote(relative).removesuffix("/")
        parts = name.split("/")
        # A page also links to its parent, to other sites, and to itself in other orders.
        if {"?", "#"} & set(relative) or not all(parts) or any(map(is_clutter, parts)):
            continue
        if relative.endswith("/") or ("." not in parts[-1] and is_page(system, folder + relative)):
            inside = walk_pages(system, folder + relative.removesuffix("/") + "/")
            yield from ((f"{name}/{inner}", at) for inner, at in inside)
        else:
            yield name, folder + relative


def is_page(system: Any, link: str) -> bool:
    """Return whether a link is a folder's page. Some servers leave out its closing slash."""
    return with_retries(is_busy, system.info, link).get("mimetype") == "text/html"
