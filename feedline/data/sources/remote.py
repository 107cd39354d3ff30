"""Lists the files behind a URL in data.root, and copies them to this machine through fsspec.

Each version of an object has its own file in the cache, and each state of the whole URL has its own
folder of symlinks to those. So a changed object is fetched again, and no other run is disturbed.
A web server's folder pages are listed and read as an object store is.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from threading import Event
from typing import Any, BinaryIO
from urllib.parse import unquote
from urllib.request import getproxies

from fsspec import get_filesystem_class
from fsspec.config import apply_config
from fsspec.core import url_to_fs
from tqdm import tqdm

from feedline.censor import without_credentials
from feedline.data.sources.index import is_clutter, require_folder
from feedline.data.sources.retries import with_retries
from feedline.errors import UserError, needs
from feedline.files import atomic, create_once, lock_for, writing
from feedline.logs import log

CHUNK, THREADS = 16 << 20, 8
CONNECTIONS = 100  # of each process, as aiohttp has by default. boto has 10
# What file systems call the thing that changes with an object's content.
VERSIONS = "ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "Last-Modified"
LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}
WEB = "http://", "https://"
WEB_THREADS = 64  # that ask a web server for the sizes of its files


def local(root: Path | str, endings: tuple[str, ...], cache: Path) -> Path:
    """Return `root` if it is a folder. For a URL, return a folder of symlinks to cached copies.

    Only files with these endings are copied, and only those that the cache lacks.
    """
    if "://" not in (url := str(root)):
        require_folder(Path(root))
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
    """Return a new fsspec file system for a URL, and the URL's path in it."""
    scheme, _, path = url.partition("://")
    fresh = {"skip_instance_cache": True, "use_listings_cache": False}
    proxies = {"trust_env": bool(getproxies())}  # not always: it triples a request's CPU time
    if url.startswith(WEB):
        from aiohttp import ClientTimeout  # optional

        timeout = {"timeout": ClientTimeout(sock_connect=30, sock_read=60)}  # with no total limit
        headers = {"Accept-Encoding": "identity"}  # or a range would count compressed bytes
        options = with_user_options(scheme, client_kwargs=proxies | timeout, headers=headers)
        return url_to_fs(url.rstrip("/"), **fresh, **options, simple_links=False)
    if scheme in ("gs", "gcs"):
        from gcsfs.core import GCSFileSystem  # the default one's gRPC client cannot cross a fork

        options = with_user_options(scheme, session_kwargs=proxies)
        return GCSFileSystem(**fresh, **options), path.rstrip("/")
    if scheme == "s3":
        options = with_user_options(scheme, config_kwargs={"max_pool_connections": CONNECTIONS})
        return url_to_fs(url, **fresh, **options)
    if scheme == "hf":
        return url_to_fs(url, **fresh, block_size=1)  # or it reads 5 MB past each chunk
    return url_to_fs(url, **fresh)


def with_user_options(scheme: str, **defaults: dict[str, Any]) -> dict[str, Any]:
    """Return these options, each updated with what the user's fsspec configuration has for it."""
    theirs = apply_config(get_filesystem_class(scheme), {})
    return {name: ours | theirs.get(name, {}) for name, ours in defaults.items()}


def list_objects(url: str, endings: tuple[str, ...]) -> tuple[Any, dict[str, Any]]:
    """Return the fsspec file system, and the details of each object with these endings, by name."""
    if without_credentials(url) != url:
        raise UserError("The URL has a password or a query. Give those through the environment.")
    scheme = url.partition("://")[0]
    if library := LIBRARIES.get(scheme):
        with needs(library, f"{scheme}://"):
            import_module(library)

    def is_wanted(name: str) -> bool:
        return name.lower().endswith(endings) and not any(map(is_clutter, name.split("/")))

    with explained(f"Cannot list {url}"):
        system, top = file_system(url)
        if url.startswith(WEB):
            links = {name: link for name, link in walk_pages(system, f"{top}/") if is_wanted(name)}
            with ThreadPoolExecutor(WEB_THREADS) as pool:
                objects = dict(zip(links, pool.map(partial(web_info, system), links.values())))
        else:
            found = with_retries(partial(find, system, top))
            objects = {info["name"].removeprefix(top).lstrip("/"): info for info in found}
            objects = {name: info for name, info in objects.items() if is_wanted(name)}
    if not objects:
        raise UserError(f"{url} has no {endings[0]} files that you may list. Give a folder's URL.")
    return system, objects


def find(system: Any, top: str) -> list[dict[str, Any]]:
    """Return the details of every object under `top`."""
    if system.async_impl:  # an object store, which lists them all at once
        return list(system.find(top, detail=True).values())
    found: list[dict[str, Any]] = []
    for info in system.ls(top, detail=True):  # `find` and `walk` skip a folder that fails
        if (name := info["name"].rstrip("/")) != top:
            found += find(system, name) if info["type"] == "directory" else [info]
    return found


def walk_pages(system: Any, page: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the URL of each file that a web server lists under a folder's page."""
    folder = page.removesuffix("/") + "/"
    for link in with_retries(partial(system.ls, page, detail=False)):
        relative = link.removeprefix(folder).removeprefix("./")
        name = unquote(relative).removesuffix("/")
        parts = name.split("/")
        # A page also links to its parent, to other sites, and to itself in other orders.
        if {"?", "#"} & set(relative) or not all(parts) or any(map(is_clutter, parts)):
            continue
        if relative.endswith("/") or "." not in parts[-1]:  # Some servers leave out the slash.
            inside = walk_pages(system, folder + relative)
            yield from ((f"{name}/{inner}", at) for inner, at in inside)
        else:
            yield name, folder + relative


def web_info(system: Any, link: str) -> dict[str, Any]:
    """Return a file's size and version, which its folder's page does not give."""
    if (info := with_retries(partial(system.info, link)))["size"] is None:
        raise ValueError(f"the server gives no Content-Length for {link}")
    return info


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
        return

    def download() -> None:
        for chunk in (from_web if path.startswith(WEB) else from_store)(system, info, file):
            if stop.is_set():
                raise UserError("The copy was stopped.")
            with writing(copy.parent):
                bar.update(file.write(chunk))
                file.flush()
        if file.tell() != size:
            raise ConnectionError(f"{file.tell():,} bytes came in place of {size:,}")

    with atomic(copy, resume=True) as unfinished, open(unfinished, "ab") as file:
        bar.update(file.tell())
        request_or_stop(path, download, progress=file.tell)
        os.fsync(file.fileno())


def from_store(system: Any, info: dict[str, Any], file: BinaryIO) -> Iterator[bytes]:
    """Yield the chunks that `file` lacks of an object, each from a request of its own."""
    path, size = info["name"], info["size"]
    for start in range(file.tell(), size, CHUNK):
        yield system.cat_file(path, start=start, end=min(start + CHUNK, size))
    if file.tell() != size or version_of(system.info(path)) != version_of(info):
        file.truncate(file.seek(0))
        raise UserError(f"{path} changed while it was being copied. Run the command again.")


def from_web(system: Any, info: dict[str, Any], file: BinaryIO) -> Iterator[bytes]:
    """Yield the chunks that `file` lacks, from one reply. If that cannot continue it, empty it.

    One reply is of one version, so it does not matter that mirrors have unlike ETags.
    """
    if 0 < file.tell() < info["size"]:
        with open_stream(system, info, f"bytes={file.tell()}-{info['size'] - 1}") as stream:
            versions = {key: stream.r.headers[key] for key in VERSIONS if key in stream.r.headers}
            if stream.r.status == 206 and version_of(info | versions) == version_of(info):
                yield from iter(partial(stream.read, CHUNK), b"")
                return
    file.truncate(file.seek(0))
    with open_stream(system, info) as stream:
        yield from iter(partial(stream.read, CHUNK), b"")


def open_stream(system: Any, info: dict[str, Any], part: str | None = None) -> Any:
    """Request a web server's file, or a part. The stream's `r` is the reply, as yet unread."""
    headers = system.kwargs["headers"] | ({"Range": part} if part else {})
    return system.open(info["name"], block_size=0, size=info["size"], headers=headers)


def serves_ranges(system: Any, info: dict[str, Any]) -> bool:
    """Return whether small parts of an object can be fetched, many at a time."""
    if not info["name"].startswith(WEB):
        return system.async_impl or "file" in system.protocol
    with request_or_stop(info["name"], partial(open_stream, system, info, "bytes=0-0")) as stream:
        return stream.r.status == 206


def request_or_stop(
    path: str, request: Callable[[], Any], progress: Callable[[], int] = int
) -> Any:
    """Return the result of a request for `path`, with retries. A lasting error ends the run."""
    with explained(f"Cannot fetch {path}", "Run the command again. What has arrived is kept."):
        return with_retries(request, progress)


@contextmanager
def explained(problem: str, advice: str = "") -> Iterator[None]:
    """Turn an error into a UserError, since each file system has its own kinds."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # It may quote a signed URL that the request was led to.
        message = f"{problem}: {type(error).__name__}: {error}\n{advice}"
        raise UserError(without_credentials(message.strip())) from None


def version_of(info: dict[str, Any]) -> tuple[int, str]:
    """Return what changes when an object does: its size, and its ETag or the like."""
    return info["size"], next((str(info[key]) for key in VERSIONS if info.get(key)), "")


def digest(*parts: object) -> str:
    """Return a hash of these values, to use as a file name."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
