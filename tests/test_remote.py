"""A URL as data.root, against an S3 server and a web server on loopback."""

import os
import resource
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from running import all_batches, assert_same_batches, refusal, run, started, summary, wait_until

import pack
from feedline import files
from feedline.data.sources import remote, retries
from feedline.data.sources.by_range import INDEX, check_copy
from feedline.errors import UserError

server, s3fs = pytest.importorskip("moto.server"), pytest.importorskip("s3fs")
KEYS = "data=shards", "data.root=s3://photos/set", "data.cache_dir=cache", "data.index_dir=null"
SECRET = "a-made-up-secret"


@pytest.fixture
def bucket(photos, monkeypatch):
    (s3 := server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    variables = {
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": SECRET,
        "EC2_METADATA_DISABLED": "true",
    }
    variables["ENDPOINT_URL"] = f"http://127.0.0.1:{s3.get_host_and_port()[1]}"
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr(remote, "CHUNK", 20_000)
    run(f"data.root={photos}", "out=packed", "shard_mb=0.1", script=pack, run_dir=None)
    Path("packed", INDEX).rename(INDEX)  # so that they are copied
    system = s3fs.S3FileSystem(skip_instance_cache=True)
    system.mkdirs("photos", exist_ok=True)
    system.put("packed/", "photos/set", recursive=True)
    yield system
    system.rm("photos/set", recursive=True)
    s3.stop()


@pytest.fixture
def requests(monkeypatch):
    """The ranges that were fetched. While `faults` has any, a request for a later one raises it."""
    made, fetch = Requests(), s3fs.S3FileSystem._cat_file

    async def noting(self, path, start=None, end=None, **options):
        if start and made.faults:
            raise made.faults.pop()
        made.append((path, start))
        made.bytes += end - start
        return await fetch(self, path, start=start, end=end, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_cat_file", noting)
    return made


class Requests(list):
    faults, bytes = (), 0


def test_it_is_copied_once_and_again_where_it_has_changed(bucket, requests, tiny, capsys):
    assert_same_batches(all_batches(*tiny, *KEYS), all_batches(*tiny))
    requests.clear()
    bucket.pipe("photos/set/classes.txt", b"ANT\nBEE\nCAT\n")  # of the same size
    assert summary(run(*tiny, *KEYS, "max_steps=1"))["classes"] == ["ANT", "BEE", "CAT"]
    assert requests == [("photos/set/classes.txt", 0)]
    written = b"".join(path.read_bytes() for path in Path("run").iterdir())
    assert SECRET.encode() not in written and SECRET not in capsys.readouterr().out


def test_a_copy_continues_after_a_lost_connection_and_a_full_disk(
    bucket, requests, tiny, monkeypatch
):
    monkeypatch.setattr(retries, "TRIES", 2)
    requests.faults = [ConnectionResetError()] * 99
    assert "What has arrived is kept" in refusal(*tiny, *KEYS)
    requests.faults = [ConnectionResetError()]  # one is forgiven
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        message = refusal(*tiny, *KEYS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write" in message and list(Path("cache/objects").glob("*.partial"))
    assert_same_batches(all_batches(*tiny, *KEYS), all_batches(*tiny))
    firsts = [path for path, start in requests if start == 0]
    assert len(firsts) == len(set(firsts))


def test_a_copy_continues_after_a_kill(bucket, requests, tiny):
    slowly = "import sys, train; from feedline.data.sources import remote; remote.CHUNK = 200"
    launcher = sys.executable, "-c", f"{slowly}; sys.argv.pop(0); train.main()"

    def begun():  # on a shard, since the small files are soon finished
        return any((size_of(p) or 0) > 1000 for p in Path("cache/objects").glob("*.partial"))

    with started(*tiny, *KEYS, "nproc=1", launcher=launcher, warm=True) as copying:  # then SIGKILL
        wait_until(lambda: begun() or copying.poll() is not None)
        assert copying.poll() is None, copying.stdout.read()
    kept = sum(path.stat().st_size for path in Path("cache/objects").iterdir())
    assert begun()
    assert_same_batches(all_batches(*tiny, *KEYS), all_batches(*tiny))
    assert requests.bytes == bucket.du("photos/set") - kept


def size_of(path):
    with suppress(FileNotFoundError):  # a small file has just been finished
        return path.stat().st_size


def test_indexed_shards_are_read_by_range(bucket, requests, tiny):
    bucket.put(INDEX, f"photos/set/{INDEX}")
    found = all_batches(*tiny, *KEYS, "loader=gpu_decode", "loader.workers=2")
    assert_same_batches(found, all_batches(*tiny))
    assert sum(path.stat().st_size for path in Path("cache/objects").iterdir()) < 10_000


def test_mistakes_are_explained(bucket, tiny):
    assert "has no .tar files" in refusal(*tiny, *KEYS, "data.root=s3://photos/other")
    assert "only for data=shards" in refusal(*tiny, "data.root=s3://photos/set")
    message = refusal(*tiny, *KEYS, f"data.root=s3://test:{SECRET}@photos/set")
    assert "through the environment" in message and SECRET not in message


class Site(SimpleHTTPRequestHandler):
    """Python's own server, which ignores ranges. A test may give it other habits."""

    ranges = False

    def send_head(self):
        if self.path.startswith("/signed"):
            self.send_response(302)
            self.send_header("Location", f"/forbidden?token={SECRET}")
            return self.end_headers()
        if self.path.startswith("/forbidden"):
            return self.send_error(403)
        if not (self.ranges and "Range" in self.headers):
            return super().send_head()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.send_response(206)
        self.end_headers()
        self.wfile.write(Path(self.translate_path(self.path)).read_bytes()[first : last + 1])

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    """The host and port at which www/ is served."""
    monkeypatch.setattr(remote, "CHUNK", 20_000)
    monkeypatch.setattr(retries, "TRIES", 1)
    Path("www/set/sub folder").mkdir(parents=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Site, directory="www")) as web:
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{web.server_port}"
        web.shutdown()


def publish():
    published = {name: os.urandom(70_000) for name in ("a.bin", "sub folder/é 100%.bin")}
    for name, content in published.items():
        Path("www/set", name).write_bytes(content)
    return published


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.bin")}


def test_a_web_servers_shards_give_the_batches_of_their_folder(site, photos, tiny):
    run(f"data.root={photos}", "out=www/packed", "shard_mb=0.1", script=pack, run_dir=None)
    keys = *KEYS, f"data.root=http://{site}/packed/"
    assert_same_batches(all_batches(*tiny, *keys), all_batches(*tiny))


def test_the_copy_that_was_checked_is_the_one_that_trains(site, photos, tiny, monkeypatch):
    def check_and_lose_a_shard(*arguments):
        check_copy(*arguments)
        min(Path("www/packed").rglob("*.tar")).unlink()

    run(f"data.root={photos}", "out=www/packed", "shard_mb=0.1", script=pack, run_dir=None)
    monkeypatch.setattr("feedline.data.sources.by_range.check_copy", check_and_lose_a_shard)
    keys = *KEYS, f"data.root=http://{site}/packed/"
    assert_same_batches(all_batches(*tiny, *keys), all_batches(*tiny))


@pytest.mark.parametrize("ranges", [False, True])
def test_a_web_copy_continues_and_follows_a_change(ranges, site, monkeypatch):
    monkeypatch.setattr(Site, "ranges", ranges)
    published, copy = publish(), partial(remote.local, f"http://{site}/set", (".bin",), Path("c"))
    (stored := (copy() / "a.bin").resolve()).unlink()
    stored.with_name(f".{stored.name}.partial").write_bytes(published["a.bin"][:25_000])
    assert contents(copy()) == published and not list(stored.parent.glob(".*"))
    published = publish()
    for name in published:
        os.utime(Path("www/set", name), (0, 0))
    assert contents(copy()) == published


@pytest.mark.parametrize("inner", ["/set/sub%20folder/", "sub%20folder"])
def test_only_links_into_the_folder_are_followed(inner, site):
    published = publish()
    Path("www/outside.bin").touch()
    links = "./a.bin", inner, "../", "./", "?C=N;O=D", "../outside.bin", "/", "LICENSE"
    Path("www/set/LICENSE").write_text("A file with no extension is no folder.")
    Path("www/set/index.html").write_text("".join(f'<a href="{link}">x</a>' for link in links))
    assert contents(remote.local(f"http://{site}/set", (".bin",), Path("cache"))) == published


def test_two_machines_copy_into_one_cache_without_a_lock(site, monkeypatch):
    monkeypatch.setattr(Site, "ranges", True)
    for module in files, remote:
        monkeypatch.setattr(module, "lock_for", lambda path: nullcontext())
    published = publish()
    for cache in map(Path, "abcde"):
        (cache / "urls").mkdir(parents=True)
        with ThreadPoolExecutor(2) as pool:
            found = pool.map(partial(remote.local, f"http://{site}/set", (".bin",)), [cache] * 2)
            assert list(map(contents, found)) == [published] * 2
        assert not list(cache.rglob("*.partial"))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://me:{secret}@{site}/set", "through the environment"),
        ("http://{site}/set?token={secret}", "through the environment"),
        ("http://{site}/signed", "403.*/forbidden"),
    ],
)
def test_a_urls_secrets_are_refused_from_python_too_and_never_shown(url, expected, site):
    with pytest.raises(UserError, match=expected) as caught:
        remote.local(url.format(site=site, secret=SECRET), (".bin",), Path("cache"))
    assert SECRET not in "".join(traceback.format_exception(caught.value))
