"""These run over every file in conf/loader/, so a new loader is checked with no further work."""

import multiprocessing
import os
import resource
import shutil
import threading
import time
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from photos import levels_apart, make_folder, photo, pillow, save, training_crop, validation_crop
from running import (
    LOADERS,
    STRATEGIES,
    all_batches,
    assert_same_batches,
    loading,
    refusal,
    run,
    summary,
    wait_until,
)
from torchvision.datasets import ImageFolder

from feedline import Loader
from feedline.data import plan, readers, uncropped
from feedline.data.dataset import Dataset
from feedline.data.decoding import after_validation
from feedline.data.images import crops
from feedline.data.plan import Job
from feedline.errors import UserError


def assert_matches_reference(root, jobs, batches, size=16):
    """torchvision lists the files and Pillow makes the pixels; only the boxes are Feedline's."""
    listing = {split: ImageFolder(root / split).samples for split in ("train", "val")}
    for job, batch in zip(jobs, batches, strict=True):
        paths, labels = zip(*(listing[job.split][index] for index in job.indices))
        assert batch.targets.tolist() == list(labels)
        assert batch.images.shape == (len(paths), 3, size, size)
        assert batch.images.dtype == torch.float32
        pictures = [pillow(path) for path in paths]
        draws = plan.uniform(job.indices, crops.DRAWS, "crop", 0, job.epoch)
        views = crops.RandomResizedCrop()(np.array([p.size[::-1] for p in pictures]), draws, (1, 1))
        for image, picture, view in zip(batch.images, pictures, views):
            if job.split == "train":
                assert levels_apart(image, training_crop(picture, view, size)) < 1
            else:
                assert levels_apart(image, validation_crop(picture, size)) < 1


device_collate = import_module("feedline.data.loaders.device_collate")


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("loader", LOADERS)
def test_every_loader_gives_the_reference_batches(loader, workers, device, tiny, photos):
    arguments = f"loader={loader}", f"loader.workers={workers}", f"device={device}"
    with loading(*tiny, *arguments) as (_, jobs, batches):
        batches = list(batches)
    assert {tensor.device.type for batch in batches for tensor in batch.tensors()} == {device}
    assert_matches_reference(photos, jobs, batches)


@pytest.mark.parametrize("name", ["tensor_per_image", "read_in_threads"])
def test_variants_of_gpu_decode_give_the_reference_batches(
    name, device, tiny, photos, nvjpeg_calls
):
    arguments = "loader=gpu_decode", f"loader._target_=cookbook.untuned.{name}", f"device={device}"
    with loading(*tiny, *arguments, "loader.workers=2") as (_, jobs, batches):
        assert_matches_reference(photos, jobs, batches)


@pytest.mark.parametrize("room", [4, 8_000, 60_000])
def test_what_overflows_a_readers_block_gives_the_same_batches(
    room, device, tiny, mixed, nvjpeg_calls, monkeypatch
):
    arguments = *tiny, f"data.root={mixed}", "loader=gpu_decode", f"device={device}"
    expected = all_batches(*arguments)
    monkeypatch.setattr(readers, "BLOCK_BYTES", room)
    assert_same_batches(all_batches(*arguments), expected)


def test_a_reader_that_dies_is_reported(tiny):
    with loading(*tiny, "loader=gpu_decode", "loader.workers=2", "epochs=20") as (*_, batches):
        next(batches)
        for reader in multiprocessing.active_children():
            reader.kill()
        with pytest.raises(UserError, match="reads the files has died"):
            list(batches)
    assert not helpers()


@pytest.mark.parametrize("loader", STRATEGIES)
def test_copies_of_one_image_get_different_crops(loader, tiny, tmp_path):
    for name in [f"train/a/{number}.jpg" for number in range(64)] + ["val/a/0.jpg"]:
        save(photo(0, 200, 150), tmp_path / name)
    arguments = f"loader={loader}", f"data.root={tmp_path}", "batch_size=64", "loader.workers=2"
    with loading(*tiny, *arguments) as (_, _, batches):
        first_epoch, _, second_epoch, _ = batches
    assert len(torch.cat([first_epoch.images, second_epoch.images]).unique(dim=0)) == 128


def helpers():
    threads = [t for t in threading.enumerate() if t.name.startswith("feedline")]
    return threads + multiprocessing.active_children()


@pytest.mark.parametrize("loader", STRATEGIES)
def test_ending_early_leaves_no_thread_or_worker(loader, device, tiny):
    with loading(*tiny, f"loader={loader}", "loader.workers=2", f"device={device}") as (
        *_,
        batches,
    ):
        next(batches)
        assert helpers()
    assert not helpers()


@pytest.mark.parametrize("loader", ["naive", "pinned", "prefetch", "gpu_preprocess"])
def test_a_dataloader_ends_its_own_workers(loader, device, tiny):
    """Were they killed under it, its pinning thread would print a traceback."""
    arguments = f"loader={loader}", f"device={device}", "loader.workers=2"
    with loading(*tiny, *arguments) as (*_, batches):
        next(batches)
        workers = multiprocessing.active_children()
    assert [worker.exitcode for worker in workers] == [0, 0]


@pytest.mark.slow
def test_a_stuck_worker_is_ended_too(tiny, monkeypatch):
    make = Dataset.make_on_cpu

    def hang_in_the_second_worker(self, job):
        if torch.utils.data.get_worker_info().id == 1:
            Path("stuck").touch()
            time.sleep(600)
        return make(self, job)

    monkeypatch.setattr(Dataset, "make_on_cpu", hang_in_the_second_worker)
    with loading(*tiny, "loader.workers=2", "start_method=fork") as (*_, batches):
        next(batches)
        wait_until(Path("stuck").exists)
    assert not helpers()


@pytest.mark.parametrize("loader", STRATEGIES)
def test_an_error_in_the_background_reaches_the_user(loader, tiny, monkeypatch):
    crop_params = Dataset.crop_params

    def fail_later(self, job, samples):
        if job.split == "val":
            raise ZeroDivisionError("deep inside")
        return crop_params(self, job, samples)

    monkeypatch.setattr(Dataset, "crop_params", fail_later)
    with pytest.raises(SystemExit, match="deep inside"):
        run(*tiny, f"loader={loader}", "loader.workers=2")
    wait_until(lambda: not helpers(), 10)


@pytest.mark.parametrize(
    "loader", ["pinned", "prefetch", "device_collate", "gpu_preprocess", "gpu_decode"]
)
def test_a_loader_says_what_has_no_effect_without_a_gpu(loader, tiny, capsys):
    assert summary(run(*tiny, f"loader={loader}", "max_steps=1"))["steps"] == 1
    assert capsys.readouterr().out.count("No GPU in use") == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("loader", ["pinned", "gpu_decode"])
def test_workers_start_once_under_every_start_method(loader, method, tiny, photos):
    arguments = f"loader={loader}", f"start_method={method}", "loader.workers=1"
    with loading(*tiny, *arguments) as (_, jobs, batches):
        seen = [(next(batches), frozenset(multiprocessing.active_children())) for _ in jobs]
    assert [len(workers) for workers in {workers for _, workers in seen}] in ([1], [2])
    assert_matches_reference(photos, jobs, [batch for batch, _ in seen])


@pytest.mark.parametrize("loader", ["gpu_preprocess", "gpu_decode", "cached"])
def test_large_photos_are_made_in_parts(loader, device, tiny, photos, monkeypatch):
    monkeypatch.setattr("feedline.data.uncropped.PART_BYTES", 100_000)
    with loading(*tiny, f"loader={loader}", f"device={device}") as (dataset, jobs, batches):
        assert 1 < len(uncropped.parts(dataset, jobs[0])) < 12
        assert_matches_reference(photos, jobs, batches)


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="Linux only")
def test_too_little_shared_memory_is_reported_at_the_start(tiny, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=64 << 20))
    arguments = *tiny, "loader=pinned", "image_size=224", "loader.workers=4", "max_steps=1"
    assert "which has 64 MB" in refusal(*arguments)
    assert not Path("run/last.pt").exists()
    assert summary(run(*arguments, "loader=gpu_decode"))["steps"] == 1


@pytest.mark.parametrize("loader", STRATEGIES)
@pytest.mark.slow
def test_256_open_files_are_enough(loader, tiny, tmp_path):
    root = make_folder(tmp_path / "many", train=300, val=3)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        arguments = f"loader={loader}", f"data.root={root}", "batch_size=300", "loader.workers=16"
        with loading(*tiny, *arguments) as (*_, batches):
            assert [len(batch.images) for batch in batches] == [300, 3, 300, 3]
        if loader == "pinned":
            assert "ulimit -n" in refusal(*tiny, "loader=pinned", "loader.workers=64")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_device_collate_makes_fields_masks_and_views_in_the_rank(device, monkeypatch):
    def sample(index):
        image = torch.full((3, 9, 9), index, dtype=torch.uint8)
        return {"image": image, "mask": image[0] % 3, "target": index % 2, "weight": index / 2}

    def noting(device, samples):
        calls.append((os.getpid(), type(samples), len(samples)))
        return collate(device, samples)

    def batches(strategy):
        views = [{}, {"image_size": 3}]
        options = {"image_size": 5, "views": views, "workers": 2, "device": device}
        with Loader(list(map(sample, range(12))), 6, strategy=strategy, **options) as loader:
            return list(loader)

    calls, collate = [], device_collate.collate_on
    monkeypatch.setattr(device_collate, "collate_on", noting)
    found = batches("device_collate")
    assert calls == [(os.getpid(), list, 6)] * 2
    assert [mask.shape for mask in found[0]["mask"]] == [(6, 5, 5), (6, 3, 3)]
    torch.testing.assert_close(found, batches("pinned"), atol=0, rtol=0)


def test_a_pairs_class_may_be_any_kind_of_integer():
    class Mixed:
        classes, name = ["a", "b", "c"], str

        def __len__(self):
            return 3

        def read(self, index):
            return torch.zeros(3, 4, 4, dtype=torch.uint8), (0, np.int8(1), np.uint32(2))[index]

    dataset = Dataset({"val": Mixed()}, {"val": crops.CentreCrop()}, 4)
    batch = dataset.make_on_cpu(Job("val", 0, np.arange(3)))
    torch.testing.assert_close(batch.targets, torch.arange(3))
    assert dataset.names == ["image", "target"] and type(dataset.example_target) is int


def test_device_collate_gets_a_list_of_samples_in_the_ranks_own_process(device, tiny, monkeypatch):
    calls, collate = [], device_collate.collate_on

    def noting(device, samples):
        calls.append(
            [sample["image"].shape for sample in samples] if type(samples) is list else None
        )
        return collate(device, samples)

    monkeypatch.setattr(device_collate, "collate_on", noting)
    all_batches(*tiny, "loader=device_collate", "loader.workers=2", f"device={device}", "epochs=1")
    assert calls == [[(3, 16, 16)] * count for count in (12, 12, 12, 12, 5)]


@pytest.mark.parametrize("splits", ["vvtttv", "tvt", "vv", ""])
def test_a_leading_validation_is_not_taken_for_the_first_steps(splits):
    jobs = [Job({"t": "train", "v": "val"}[letter], k, None) for k, letter in enumerate(splits)]
    dataset = SimpleNamespace(sources={"train": None})

    def everything():
        rest = yield from after_validation(lambda own, _: own, dataset, iter(jobs), 0)
        yield "training"
        yield from rest

    lead = len(splits) - len(splits.lstrip("v"))
    assert list(everything()) == [*jobs[:lead], "training", *jobs[lead:]]
