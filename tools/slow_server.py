"""A folder behind a local web server that takes as long to answer as an object store does."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from aiohttp import web

from feedline.data.sources.index import read_file
from feedline.processes import WORKERS, exit_with_parent


def serve(folder: Path, listener: socket.socket, seconds: float) -> None:
    @web.middleware
    async def late(request: web.Request, handler: Any) -> Any:
        await asyncio.sleep(seconds)
        if "Range" not in request.headers:
            return await handler(request)
        # aiohttp's own answer takes several times the CPU, which the loaders need.
        part = request.http_range
        content = read_file(f"{folder}{request.path}", part.start, part.stop - part.start)
        return web.Response(body=content, status=206)

    exit_with_parent()
    app = web.Application(middlewares=[late])
    app.router.add_static("/", folder, show_index=True)
    web.run_app(app, sock=listener, backlog=4096, print=None, access_log=None)


@contextmanager
def serving(folder: Path, seconds: float, processes: int = 4) -> Iterator[str]:
    """The folder's URL."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        arguments = folder, listener, seconds
        servers = [WORKERS.Process(target=serve, args=arguments) for _ in range(processes)]
        for server in servers:
            server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            for server in servers:
                server.kill()
                server.join()
