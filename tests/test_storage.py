"""Slow storage: reads in flight, listing, and shards that are read from a URL by range."""

import os
import shutil
import threading
import time
from contextlib import chdir, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from running import (
    all_batches,
    assert_same_batches,
    assert_same_weights,
    refusal,
    run,
    sources_of,
)

import feedline
import pack
from feedline.data.sources import Storage, for_each, in_flight, index, retries
from feedline.data.sources.by_range import INDEX


@pytest.fixture(autouse=True)
def unknown_storage(monkeypatch):
    monkeypatch.setattr(Storage, "slow", False)


@pytest.fixture(scope="module")
def packed(photos, tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("packed")):
        run(f"data.root={photos}", "out=set", "shard_mb=0.1", script=pack, run_dir=None)
    return folder / "set"


class Overlap:
    """Makes a function slow. Each call leaves a file that says how many were then under way."""

    def __init__(self, function):
        self.function, self.now = function, []

    def __call__(self, *arguments):
        self.now.append(None)
        Path(f"overlap-{len(self.now)}").touch()
        time.sleep(0.03)
        self.now.pop()
        return self.function(*arguments)

    @staticmethod
    def most():
        counts = [int(path.name[8:]) for path in Path().glob("overlap-*") if not path.unlink()]
        return max(counts)


def test_results_and_errors_keep_their_order_and_the_window_holds():
    results = in_flight(Overlap(lambda k: 1 / (30 - k)), range(40), most=5)
    assert [next(results) for _ in range(30)] == [1 / (30 - k) for k in range(30)]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert Overlap.most() == 5


def test_work_that_never_waits_gets_no_threads_even_after_some_that_did():
    def busy(_):
        sum(range(100_000))
        return threading.current_thread()

    list(in_flight(time.sleep, [0.002] * 4))
    list(in_flight(abs, range(4)))
    assert set(in_flight(busy, range(20))) == {threading.current_thread()}


@pytest.mark.parametrize("loader", ["pinned", "gpu_preprocess", "gpu_decode", "cached"])
@pytest.mark.parametrize("kind", ["folder", "shards"])
def test_slow_files_are_read_together(
    loader, kind, device, tiny, packed, nvjpeg_calls, monkeypatch
):
    keys = [*tiny, f"loader={loader}", f"device={device}", "loader.workers=1", "batch_size=24"]
    if kind == "shards":
        keys += ["data=shards", f"data.root={packed}", "data.index_dir=null"]
    expected, pread, slow, rank = all_batches(*keys), os.pread, Overlap(os.pread), os.getpid()
    monkeypatch.setattr(os, "pread", lambda *a: (pread if os.getpid() == rank else slow)(*a))
    assert_same_batches(all_batches(*keys), expected)
    assert Overlap.most() > 12


@pytest.mark.parametrize("slow", [False, True])
def test_readers_share_a_batch_only_on_slow_storage(slow, device, tiny, nvjpeg_calls, monkeypatch):
    keys = *tiny, "loader=gpu_decode", f"device={device}", "loader.workers=3", "loader.streams=1"
    expected, pread, rank = all_batches(*keys), os.pread, os.getpid()
    monkeypatch.setattr("feedline.data.decoding.SLOW_FILES", 4)
    if slow:
        late = Overlap(pread)
        monkeypatch.setattr(os, "pread", lambda *a: (pread if os.getpid() == rank else late)(*a))
    nvjpeg_calls.clear()
    assert_same_batches(all_batches(*keys), expected)
    readers = [len(set(rows["block"])) for _, rows in nvjpeg_calls if len(rows) == 12]
    assert readers[0] == 1 and readers[-1] == (3 if slow else 1)


@pytest.mark.parametrize("thread_safe", [False, True])
def test_a_dataset_is_read_in_threads_only_if_it_allows_that(thread_safe):
    class Slow(torch.utils.data.Dataset):
        __getitem__ = Overlap(lambda k: (torch.full((3, 4, 4), k, dtype=torch.uint8), k % 2))

        def __len__(self):
            return 8

    if thread_safe:
        Slow.thread_safe = True
    with feedline.Loader(Slow(), 8, image_size=4, strategy="gpu_preprocess", workers=0) as loader:
        assert next(iter(loader))[1].sum() == 4
    assert (Overlap.most() > 1) == thread_safe


def test_slow_folders_are_listed_together(monkeypatch):
    names = [f"{c:02}/{inner}{k}.jpg" for c in range(12) for inner in ("", "z/") for k in range(2)]
    for name in [*names, *(f"{c:02}/notes.txt" for c in range(12))]:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).touch()
    monkeypatch.setattr(index, "os", SimpleNamespace(**vars(os) | {"scandir": Overlap(os.scandir)}))
    listing = index.Listing((".jpg",))
    assert list(listing.walk(Path("set"))) == names and listing.left_out == {".txt": 12}
    assert Overlap.most() > 6


class Store(SimpleHTTPRequestHandler):
    """Serves ranges, and logs those of shards. `faults` has what the next of them will meet."""

    ranges = True

    def send_head(self):
        with suppress(IndexError):
            return self.send_error(self.server.refusals.pop())
        if "Range" not in self.headers or not self.ranges:
            return super().send_head()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        content, fault = Path(self.translate_path(self.path)).read_bytes()[first : last + 1], None
        if self.path.endswith(".tar") and last:  # byte 0 alone asks whether it has ranges
            self.server.served.append(len(content))
            with suppress(IndexError):
                fault = self.server.faults.pop()
        if fault == "busy":
            return self.send_error(503)
        if fault != "dropped":
            self.send_response(206)
            self.end_headers()
            self.wfile.write(content[:-9] if fault == "short" else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def store(packed, tiny, monkeypatch):
    """The server. Its `keys` are those of a run on its shards."""
    shutil.copytree(packed, "www")
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 128)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Store, directory="www")) as web:
        web.served, web.faults, url = [], [], f"http://127.0.0.1:{web.server_port}"
        web.refusals = []  # the statuses of the next requests, of any kind
        web.keys = *tiny, "data=shards", f"data.root={url}", "data.cache_dir=cache"
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        yield web
        web.shutdown()


def on_disk():
    return sum(path.stat().st_size for path in Path("cache/ranges").glob("*/*"))


def test_nothing_is_fetched_before_it_is_needed_or_fetched_twice(store, tiny):
    sources = sources_of(*store.keys)
    assert len(sources["train"]) == 48 and not store.served
    assert sources["train"].read(7) == sources_of(*tiny)["train"].read(7) and len(store.served) == 1
    expected = all_batches(*tiny)
    assert_same_batches(all_batches(*store.keys, "loader=gpu_decode", "loader.workers=2"), expected)
    store.served.clear()
    assert_same_batches(all_batches(*store.keys), expected)
    assert not store.served


def test_the_budget_holds_also_once_it_is_lowered(store, tiny):
    expected = all_batches(*tiny)
    for budget in 100_000, 50_000, 0:
        assert_same_batches(all_batches(*store.keys, f"data.cache_gb={budget / 1e9:f}"), expected)
        assert budget / 3 <= on_disk() <= budget


def test_a_damaged_local_copy_is_fetched_again(store, tiny):
    all_batches(*store.keys)
    for copy in Path("cache/ranges").glob("*/*"):
        copy.write_bytes(copy.read_bytes().replace(b"\xff\xc4", b"\xff\xc5"))
    assert_same_batches(all_batches(*store.keys), all_batches(*tiny))


def test_passing_faults_are_retried_and_lasting_ones_are_never_skipped(store, tiny, monkeypatch):
    source = sources_of(*store.keys)["train"]
    store.faults += ["short", "busy", "dropped"]
    assert source.read(3) == sources_of(*tiny)["train"].read(3) and not store.faults
    store.faults += ["short", "busy", "dropped"]
    found = list(for_each(source, source.read, range(10, 30)))
    assert found == list(map(sources_of(*tiny)["train"].read, range(10, 30))) and not source.arrived
    monkeypatch.setattr(retries, "TRIES", 1)
    store.faults += ["short"] * 999
    assert "bytes came in place of" in refusal(*store.keys, "data.on_error=skip")


def test_listing_is_retried_if_the_server_is_busy_but_not_if_it_refuses(store):
    store.refusals += [503, 429]
    assert len(sources_of(*store.keys)["train"]) == 48 and not store.refusals
    store.refusals += [403]
    assert "Cannot list" in refusal(*store.keys)


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("part", ["image", "label", "size", "new shard", "lost shard", "index"])
def test_a_changed_object_is_refused_until_it_is_indexed_again(part, ranges, store, monkeypatch):
    monkeypatch.setattr(Store, "ranges", ranges)
    shard = Path("www/train/000001.tar")
    content = shard.read_bytes()
    if part == "image":
        shard.write_bytes(content.replace(b"JFIF\0\1\1", b"JFIF\0\1\2", 1))
    elif part == "label":
        at = content.index(b".cls\0") // 512 * 512 + 512
        shard.write_bytes(content[:at] + (b"1" if content[at] == 48 else b"0") + content[at + 1 :])
    elif part == "lost shard":
        shard.unlink()
    elif part == "index":
        Path("www", INDEX).write_bytes(Path("www", INDEX).read_bytes()[:-40])
    else:
        shard.with_stem("more" if part == "new shard" else shard.stem).write_bytes(
            Path("www/val/000000.tar").read_bytes()
        )
    assert "pack.py data=shards" in refusal(*store.keys, "data.on_error=skip", run_dir="refused")
    run("data=shards", "data.root=www", script=pack, run_dir=None)
    on_its_disk = *store.keys, "data.root=www", "data.index_dir=null"
    assert_same_batches(all_batches(*store.keys), all_batches(*on_its_disk))


def test_a_run_moves_between_a_url_and_a_disk(store):
    run(*store.keys, "max_steps=3", "loader.workers=1", "start_method=spawn", "loader=gpu_decode")
    moved = run(*store.keys, "data.root=www", "data.index_dir=null")
    assert_same_weights(moved, run(*store.keys, run_dir="unbroken"))
