"""A web server's folder pages, listed and read as an object store's are."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from urllib.parse import unquote

import aiohttp
from fsspec.implementations.http import HTTPFileSystem

from feedline.data.sources.index import is_clutter
from feedline.data.sources.remote import retried

THREADS = 64
TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)  # the default also caps the total


def file_system(url: str) -> tuple[Any, str]:
    top, _, query = url.partition("?")
    system = HTTPFileSystem(
        skip_instance_cache=True,
        simple_links=False,
        client_kwargs={"timeout": TIMEOUT},
        headers={"Accept-Encoding": "identity"},  # or a range would count compressed bytes
        params=query or None,  # with every request, since it may be a token
    )
    return system, top.rstrip("/") + "/"


def is_busy(error: Exception) -> bool:
    """A busy server is asked again. A wrong address or password is reported at once."""
    cause = error.__cause__ or error  # `info` calls every failure a missing file
    status = getattr(cause, "status", 0)
    return status >= 500 or status == 429 or isinstance(cause, aiohttp.ServerConnectionError)


def list_objects(system: Any, top: str, endings: tuple[str, ...]) -> dict[str, Any]:
    """Each file's size and version, by its name under `top`."""
    links = {name: link for name, link in walk(system, top) if name.lower().endswith(endings)}
    with ThreadPoolExecutor(THREADS) as pool:  # a page gives no sizes
        objects = dict(zip(links, pool.map(partial(retried, is_busy, system.info), links.values())))
    if unsized := [name for name, info in objects.items() if info["size"] is None]:
        raise ValueError(f"the server gives no Content-Length for {unsized[0]}")
    return objects


def walk(system: Any, folder: str) -> Iterator[tuple[str, str]]:
    """Names and links. fsspec's own walk leaves out a folder that it fails to fetch."""
    for link in retried(is_busy, system.ls, folder, detail=False):
        relative = link.removeprefix(folder).removeprefix("./")
        name = unquote(relative).removesuffix("/")
        parts = name.split("/")
        # A page also links to its parent, to other sites, and to itself in other orders.
        if {"?", "#"} & set(relative) or not all(parts) or any(map(is_clutter, parts)):
            continue
        if relative.endswith("/") or ("." not in parts[-1] and is_page(system, folder + relative)):
            inside = walk(system, folder + relative.removesuffix("/") + "/")
            yield from ((f"{name}/{inner}", at) for inner, at in inside)
        else:
            yield name, folder + relative


def is_page(system: Any, link: str) -> bool:
    """Some servers link to a folder without the closing slash."""
    return retried(is_busy, system.info, link).get("mimetype") == "text/html"
