"""Busy, broken and unusual servers, proxies, and each kind of URL. All are on loopback."""

import io
import json
import os
import re
import shlex
import shutil
import socket
import struct
import tarfile
import threading
import time
import tomllib
import tracemalloc
from contextlib import suppress
from email.utils import formatdate
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import fsspec.config
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from running import REPO, refusal, run, summary
from test_shards import tar_of

import pack
from feedline.data.sources import imagenette, remote, retries, shards, tar_index
from feedline.data.sources.by_range import RemoteShards, write_index
from feedline.errors import UserError

pytest.importorskip("aiohttp")
CACHE = Path("cache")


class Handler(SimpleHTTPRequestHandler):
    """Serves www/, also as a proxy. See `web` for the habits that a test may give it."""

    def send_head(self):
        server, self.path = self.server, (asked := urlsplit(self.path)).path
        server.log.append(asked)
        if server.clock.now < server.busy_until:
            return self.reply(429, b"", {"Retry-After": server.retry_after})
        if server.resets:
            server.resets -= 1
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return os.close(self.connection.detach())
        if self.path in server.pages:
            return self.reply(200, server.pages[self.path].encode(), {})
        path = Path("www", unquote(self.path.removeprefix(server.prefix)).lstrip("/"))
        if not path.is_file():
            return super().send_head()
        headers = {"ETag": server.etag(path)}
        if "Range" in self.headers and server.has_ranges(path):
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            return self.reply(206, path.read_bytes()[first : last + 1], headers)
        self.reply(200, path, headers)

    def reply(self, status, body, headers):
        is_file = isinstance(body, Path)
        self.send_response(status)
        headers["Content-Length"] = body.stat().st_size if is_file else len(body)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError), open(body, "rb") if is_file else io.BytesIO(body) as file:
            while self.command == "GET" and (chunk := file.read(10_000)):
                self.server.sent += self.wfile.write(chunk)
                if self.server.cuts and file.tell() == 10_000:
                    time.sleep(0.02)  # or the client drops what it has not yet read
                    return self.server.cuts.pop()()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """A client that falls back on its public host fails before it sends anything."""
    look_up = socket.getaddrinfo

    def look_up_loopback(host, *arguments, **options):
        assert host == "127.0.0.1", host
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_loopback)


@pytest.fixture
def web(monkeypatch):
    """The server. Its clock moves only while the client waits to retry."""
    clock = SimpleNamespace(now=0.0, time=lambda: 1e9 + clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(retries, "time", clock)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    Path("www").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory="www")) as server:
        server.url, server.clock = f"http://127.0.0.1:{server.server_port}", clock
        server.log, server.sent, server.busy_until, server.resets = [], 0, 0, 0
        server.cuts = []  # while it has any, a body ends after 10 kB, and one of them is called
        server.pages, server.prefix = {}, ""  # of an API, and before the paths of its files
        server.etag, server.has_ranges = lambda path: f'"{path.stat().st_mtime_ns}"', bool
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def publish(size=25_000, name="a.bin"):
    Path("www", name).write_bytes(content := os.urandom(size))
    return content


def copied(url):
    return (remote.local(url, (".bin",), CACHE) / "a.bin").read_bytes()


def publish_shards(folder="www"):
    """Each sample's image, which is any bytes, in the order of the source."""
    images = [os.urandom(9000) for _ in range(20)]
    for split in "train", "val":
        members = {}
        for k, image in enumerate(images):
            members |= {f"{k:02}.jpg": image, f"{k:02}.cls": b"%d" % (k % 2)}
        tar_of(Path(folder, f"{split}-0.tar"), members)
    write_index(Path(folder))
    return images


def opened(url, **options):
    return shards.splits(url, None, True, cache_dir=str(CACHE), **options)["train"]


def images_of(source):
    return [source.read(k)[0] for k in range(len(source))]


@pytest.mark.parametrize("retry_after", ["30", formatdate(1e9 + 30, usegmt=True)])
@pytest.mark.parametrize("during", ["listing", "copy", "range", "imagenette"])
def test_every_request_waits_as_long_as_it_is_told(during, retry_after, web, photos, monkeypatch):
    def get_busy():
        web.busy_until, web.retry_after = 30, retry_after

    if during == "range":
        images, source = publish_shards(), opened(web.url)
        get_busy()
        assert [data for data, _ in source.in_flight(source.read, range(20), 8)] == images
    elif during == "imagenette":
        with tarfile.open("www/set.tgz", "w:gz") as tar:
            tar.add(photos, "set")
        get_busy()
        web.cuts = [int]
        splits = imagenette.splits(Path("nette"), None, True, f"{web.url}/set.tgz", None)
        assert len(splits["train"]) == 48
    else:
        fetch = remote.fetch
        monkeypatch.setattr(remote, "fetch", lambda *a: get_busy() or fetch(*a))
        if during == "listing":
            get_busy()
        assert publish() == copied(web.url)
    assert 30 <= web.clock.now < 31


def test_a_pause_of_an_hour_is_named_and_a_missing_folder_is_not_retried(web):
    with pytest.raises(UserError, match="Cannot list"):
        copied(f"{web.url}/none")
    web.busy_until, web.retry_after = 3600, "3600"
    with pytest.raises(UserError, match="a pause of 3600 s"):
        copied(web.url)
    assert web.clock.now == 0


def test_a_listing_survives_resets(web):
    web.resets = 5
    assert publish() == copied(web.url) and not web.resets


def test_a_folder_that_fails_is_listed_again_and_never_skipped(web, monkeypatch):
    Path("www/inner").mkdir()
    content, ls, faults = publish(name="inner/b.bin"), LocalFileSystem.ls, [ConnectionResetError]

    def failing(self, path, *arguments, **options):
        if path.endswith("inner") and faults:
            raise faults.pop()
        return ls(self, path, *arguments, **options)

    monkeypatch.setattr(LocalFileSystem, "ls", failing)
    publish()
    folder = remote.local(Path("www").absolute().as_uri(), (".bin",), CACHE)
    assert (folder / "inner/b.bin").read_bytes() == content and not faults


def test_a_copy_goes_on_for_as_long_as_it_gains_ground(web):
    content, web.cuts = publish(200_000), [int] * 19
    assert copied(web.url) == content and not web.cuts
    web.has_ranges, web.cuts = lambda _: False, [int] * 999
    publish(200_000)
    with pytest.raises(UserError, match="Cannot fetch"):
        copied(web.url)


@pytest.mark.parametrize("cuts", [0, 1])
def test_mirrors_may_have_unlike_etags(cuts, web):
    mirrors = count()
    web.etag, web.cuts = lambda _: f'"{next(mirrors)}"', [int] * cuts
    assert publish() == copied(web.url)
    assert cuts or web.sent == 25_000
    assert publish_shards() == images_of(opened(web.url))


def test_two_versions_of_a_file_are_never_joined(web):
    publish()
    web.cuts = [publish]
    assert copied(web.url) == Path("www/a.bin").read_bytes()


def test_a_server_that_ignores_ranges_costs_little_memory(web):
    web.has_ranges = lambda path: path.suffix != ".tar"  # as a CDN may, for large files
    assert publish_shards() == images_of(source := opened(web.url))
    assert not isinstance(source, RemoteShards)
    Path("www/a.bin").touch()
    os.truncate("www/a.bin", 60 << 20)
    tracemalloc.start()
    try:
        folder, (_, peak) = remote.local(web.url, (".bin",), CACHE), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 << 20 and (folder / "a.bin").stat().st_size == 60 << 20


def test_a_proxy_is_obeyed(web, monkeypatch):
    monkeypatch.setenv("http_proxy", web.url)  # it is its own proxy, and then sees whole URLs
    assert publish_shards() == images_of(opened(web.url))
    assert all(asked.netloc for asked in web.log)

    tunnels = []
    refuse = lambda self: tunnels.append(self.path) or self.send_error(403)  # noqa: E731
    monkeypatch.setattr(Handler, "do_CONNECT", refuse, raising=False)
    monkeypatch.setenv("https_proxy", web.url)
    with pytest.raises(UserError, match="403"):
        copied(web.url.replace("http", "https"))
    assert tunnels == [urlsplit(web.url).netloc]

    web.log.clear()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert publish() == copied(web.url) and not any(asked.netloc for asked in web.log)


def test_the_users_own_options_are_kept(web, monkeypatch):
    pytest.importorskip("s3fs")
    theirs = {"s3": {"addressing_style": "path"}, "retries": {"total_max_attempts": 1}}
    options = {"anon": True, "endpoint_url": web.url, "config_kwargs": theirs}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setitem(fsspec.config.conf, "https", {"headers": {"X-Team": "ours"}})
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    assert remote.file_system("s3://a/b")[0].config_kwargs == theirs | {"max_pool_connections": 100}
    assert remote.file_system(web.url)[0].kwargs["headers"]["X-Team"] == "ours"

    web.busy_until, web.retry_after = 30, "30"  # and boto's errors come under the same rule
    with pytest.raises(UserError):
        copied("s3://a/b")
    assert web.clock.now == 30


def test_hugging_faces_shards_are_fetched_once(web, monkeypatch):
    pytest.importorskip("huggingface_hub")
    images, files = publish_shards(), list(Path("www").iterdir())
    tree = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "1"} for f in files]
    web.pages["/api/datasets/me/set"] = json.dumps({"id": "me/set"})
    web.pages["/api/datasets/me/set/tree/main"] = json.dumps(tree)
    web.prefix = "/datasets/me/set/resolve/main"
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": web.url, "token": False})
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", web.url)
    template = web.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(remote, "CHUNK", 50_000)
    assert images_of(opened("hf://datasets/me/set")) == images
    assert web.sent < 1.1 * sum(file.stat().st_size for file in files)


def test_googles_shards_are_read_by_a_forked_worker_with_no_grpc_client(web, monkeypatch):
    monkeypatch.setenv("DO_NOT_TRACK", "1")  # or, on Google's machines, gcsfs asks where it is
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    pytest.importorskip("gcsfs")
    images, files = publish_shards(), list(Path("www").iterdir())
    items = [{"name": f.name, "size": f.stat().st_size, "generation": "1"} for f in files]
    web.pages["/storage/v1/b/set/o"] = json.dumps({"items": items})
    web.pages |= {f"/storage/v1/b/set/o/{item['name']}": json.dumps(item) for item in items}
    web.prefix = "/download/storage/v1/b/set/o"
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": web.url})
    monkeypatch.setenv("http_proxy", web.url)
    assert not hasattr(remote.file_system("gs://set")[0], "_get_control_plane_client")
    source = opened("gs://set/")
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    worker = torch.utils.data.DataLoader(range(20), None, collate_fn=source.read, **options)
    assert isinstance(source, RemoteShards) and [data for data, _ in worker] == images
    assert all(asked.netloc for asked in web.log)


def test_no_fsspec_is_allowed_in_which_a_forked_worker_hangs():
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    assert "fsspec>=2025.3.2" in project["dependencies"]


def test_one_budget_covers_all_urls_even_while_both_are_read(web):
    images = {name: publish_shards(f"www/{name}") for name in "ab"}
    sources = {name: opened(f"{web.url}/{name}", cache_gb=0.0002) for name in images}
    assert {name: images_of(source) for name, source in sources.items()} == images
    kept = [512 * path.stat().st_blocks for path in CACHE.glob("ranges/*/*")]
    assert 50_000 < sum(kept) < 200_000


def test_a_local_folder_that_lacks_a_shard_is_refused_until_that_is_meant(photos, tiny):
    run(f"data.root={photos}", "out=my set", "shard_mb=0.05", script=pack, run_dir=None)
    keys = *tiny, "data=shards", "data.root=my set", "data.index_dir=null", "max_steps=1"
    Path("my set/train/000001.tar").unlink()
    message = refusal(*keys)
    assert "train/000001.tar" in message
    assert len(shards.splits("my set", None, False)["val"]) == 5  # scoring does not need it
    run(*shlex.split(re.findall("`python pack.py (.*)`", message)[0]), script=pack, run_dir=None)
    assert summary(run(*keys))["steps"] == 1
    shutil.rmtree("my set/val")  # or a share would be held out in its place
    assert "val/000000.tar" in refusal(*keys, run_dir="other")


@pytest.mark.parametrize("keys", [["cat.0", "cat.1"], ["a", "b.v2"], ["a", "a.1"]])
def test_a_dot_in_a_key_is_named(keys):
    def scanned(keys):
        members = {f"{key}.{ending}": b"0" for key in keys for ending in ("jpg", "cls")}
        return tar_index.scan(tar_of(Path("0.tar"), members))

    with pytest.raises(UserError, match=r"a dot in the key .* underscores"):
        scanned(keys)
    assert len(scanned(key.replace(".", "_") for key in keys)) == 2
