"""A URL as data.root, against an S3 server on loopback."""

import resource
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from running import all_batches, assert_same_batches, refusal, run, started, summary, wait_until

import pack
from feedline.data.sources import remote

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
    monkeypatch.setattr(remote, "TRIES", 2)
    requests.faults = [ConnectionResetError()] * 99
    assert "the copy will continue" in refusal(*tiny, *KEYS)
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


def test_mistakes_are_explained(bucket, tiny):
    assert "has no .tar files" in refusal(*tiny, *KEYS, "data.root=s3://photos/other")
    assert "only for data=shards" in refusal(*tiny, "data.root=s3://photos/set")
    message = refusal(*tiny, *KEYS, f"data.root=s3://test:{SECRET}@photos/set")
    assert "through the environment" in message and SECRET not in message
