from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import make_mixed, pillow
from running import (
    COUNTING,
    all_batches,
    assemble,
    assert_same_batches,
    loading,
    reads,
)

from feedline.data import cache, uncropped
from feedline.data.background import thread_pool
from feedline.data.images.decoded import Decoded
from feedline.data.plan import Job


@pytest.mark.parametrize("share", [0, 0.5, 2])
@pytest.mark.parametrize("loader", ["cached", "resident"])
def test_only_what_does_not_fit_is_read_again(loader, share, device, tiny, photos):
    arguments = *tiny, f"device={device}", "epochs=6", "loader.workers=1"
    sizes = {str(path): len(pillow(path).tobytes()) for path in photos.rglob("*.jpg")}
    room = share * sum(sizes.values())
    budget = f"loader.budget_gb={room / 1e9:.9f}"
    with loading(*arguments, f"loader={loader}", budget, COUNTING) as (*_, batches):
        batches = list(batches)
    counts = Counter(reads())
    assert (min(counts.values()), max(counts.values())) == {0: (6, 6), 0.5: (1, 6), 2: (1, 1)}[
        share
    ]
    kept = sum(sizes[name] for name, count in counts.items() if count < 6)
    assert min(room, sum(sizes.values())) - max(sizes.values()) < kept <= room
    assert_same_batches(batches, all_batches(*arguments, "loader=gpu_decode"), 1e-6)


@pytest.mark.parametrize(
    ("share", "kinds"), [(0.4, ["other.png"]), (0.75, ["other.png", "progressive.jpg"])]
)
def test_what_costs_most_to_decode_is_kept_first(
    share, kinds, device, tiny, nvjpeg_calls, monkeypatch
):
    monkeypatch.setattr("feedline.data.bulk.png_decoder", lambda _: None)  # it reads far ahead
    files = list(make_mixed(Path("mixed").absolute(), 360, 6, size=(40, 40)).rglob("*.*"))
    room = share * len(files)
    arguments = "data.root=mixed", "loader=cached", f"loader.budget_gb={room * 4800 / 1e9:.9f}"
    with loading(*tiny, *arguments, f"device={device}", COUNTING) as (*_, batches):
        list(islice(batches, 31))  # the first epoch
        reads()
        list(batches)
    again = set(reads())
    assert not [name for name in again if name.endswith(tuple(kinds))]
    kept = len(files) - len(again)  # and some that were read ahead
    assert int(room) <= kept <= room + 5 * 12


@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_gathering_pages_keeps_every_crop(dtype, threads, monkeypatch):
    monkeypatch.setattr(cache, "PAGES_AT_ONCE", 7)
    rng = np.random.default_rng(0)
    images = [torch.randint(256, (3, *rng.integers(2, 90, 2))).to(dtype) for _ in range(40)]
    images[::2] = [image.permute(1, 2, 0).contiguous().permute(2, 0, 1) for image in images[::2]]
    decoded = Decoded.of({index: (image, 0) for index, image in enumerate(images)})
    held = decoded.packed_into(torch.zeros(500 * cache.PAGE, dtype=dtype))[rng.permutation(40)]
    sizes = held.rows["size"][:, ::-1]
    corners = rng.integers(0, sizes)
    boxes = np.hstack([corners, rng.integers(1, sizes - corners + 1)])
    with thread_pool(threads) as cores:
        found = cache.gather(held.cut(boxes), pin=False, cores=cores)
    for index, crop, (left, top, width, height) in zip(held.rows["index"], found.images(), boxes):
        assert torch.equal(crop, images[index][:, top : top + height, left : left + width])


def test_a_sample_is_kept_once_though_epochs_overlap(tiny):
    with loading(*tiny) as (dataset, (job, *_), _):
        store, decoded = (
            cache.Cache(dataset, torch.device("cpu"), 10**7, cache.HostMemory()),
            uncropped.decode_all(dataset, job),
        )
    store.keep("train", decoded, cores=None)
    store.keep("train", decoded, cores=None)
    assert store.used == decoded.lengths().sum()


def test_max_side_changes_the_batches_but_the_budget_does_not(device, tiny):
    arguments = *tiny, "loader=cached", f"device={device}", "augment=none"
    reduced = all_batches(*arguments, "data.max_side=32")
    assert_same_batches(reduced, all_batches(*arguments, "data.max_side=32", "loader.budget_gb=0"))
    whole = all_batches(*arguments)
    assert_same_batches(reduced, whole, 0.3)
    assert not torch.equal(reduced[0].images, whole[0].images)


def test_a_cache_stops_filling_when_something_else_takes_the_memory(tiny, monkeypatch):
    free, every = [10**9], Job("train", 0, np.arange(16))
    monkeypatch.setattr("feedline.machine.free_memory", lambda: free[0])
    monkeypatch.setattr("feedline.machine.free_at_peak", lambda: free[0])
    dataset = assemble(*tiny).dataset
    store = cache.Cache(dataset, torch.device("cpu"), 10**8, cache.HostMemory())
    for job in every.parts(8):
        store.keep("train", uncropped.decode_all(dataset, job), cores=None)
        free[0] = 4 * 10**8
    assert store.find(every)[0].rows["index"].tolist() == list(range(8))


def test_fill_first_reads_every_training_file_before_the_first_batch(tiny):
    with loading(*tiny, COUNTING, "loader=cached", "loader.fill_first=true") as (*_, batches):
        next(batches)
        assert len({name for name in reads() if "train" in name}) == 48
