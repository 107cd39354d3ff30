"""What can go wrong only on a GPU: races between streams, and hidden waits on the host."""

import sys
from functools import partial
from importlib import import_module
from unittest.mock import Mock

import pytest
import torch
from photos import make_folder
from running import (
    EVERY_AUGMENT,
    LOADERS,
    ONE_LEVEL,
    STRATEGIES,
    all_batches,
    assert_same_batches,
    command,
    loading,
    run,
    summary,
)

from feedline.data import decoding, uncropped
from feedline.data.background import side_stream
from feedline.logger import Logger

pytestmark = pytest.mark.gpu
STALL = 20_000_000  # GPU cycles: about 10 ms


@pytest.fixture
def on_gpu(tiny, mixed, monkeypatch):
    monkeypatch.setattr("feedline.data.bulk.png_decoder", lambda _: None)  # see test_bulk.py
    return [*tiny, f"data.root={mixed}", "device=cuda", "loader.workers=2", "epochs=6"]


def checksums(arguments, monkeypatch, stall=None):
    """Of each batch, as the compute stream sees it. The host never waits until the end."""
    crop_many, sums = uncropped.crop_many, []

    def crop_late(*args):
        torch.cuda._sleep(STALL)
        return crop_many(*args)

    with monkeypatch.context() as patch, loading(*arguments) as (*_, batches):
        if stall == "loader":
            patch.setattr(uncropped, "crop_many", crop_late)
        for batch in batches:
            if stall == "compute":
                torch.cuda._sleep(STALL)
            sums.append(batch.images.double().sum() + batch.targets.sum())
            if stall == "loader":
                with torch.cuda.stream(side_stream(batch.images.device, 0)):
                    torch.cuda._sleep(STALL)
    torch.cuda.synchronize()
    return torch.stack(sums).tolist()


@pytest.mark.parametrize("loader", STRATEGIES)
def test_batches_survive_a_stalled_stream(loader, on_gpu, monkeypatch):
    arguments = [*on_gpu, f"loader={loader}"]
    expected = checksums(arguments, monkeypatch)
    assert checksums(arguments, monkeypatch, "loader") == expected
    assert checksums(arguments, monkeypatch, "compute") == expected


@pytest.mark.parametrize(
    ("loader", "stall", "owner", "ordering"),
    [
        ("prefetch", "loader", torch.cuda.Stream, "wait_stream"),
        ("prefetch", "compute", torch.cuda.Stream, "wait_stream"),
        ("gpu_decode", "loader", torch.cuda.Stream, "wait_event"),
        ("gpu_decode", "compute", torch.Tensor, "record_stream"),
    ],
)
def test_that_test_fails_without_the_ordering(loader, stall, owner, ordering, on_gpu, monkeypatch):
    arguments = [*on_gpu, f"loader={loader}"]
    expected = checksums(arguments, monkeypatch)
    monkeypatch.setattr(owner, ordering, lambda *_: None)
    assert checksums(arguments, monkeypatch, stall) != expected


@pytest.fixture
def forbid_waiting(monkeypatch):
    """From the last step of the ceiling to the last of the run, a wait for the GPU is an error."""
    add = Logger.add

    def add_and_switch(self, step, *args, **latest):
        add(self, step, *args, **latest)
        torch.cuda.set_sync_debug_mode("error" if 11 <= step < 22 else "default")

    monkeypatch.setattr(Logger, "add", add_and_switch)
    yield ["batch_size=2", "max_steps=22", "log_every=100"]
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "arguments",
    [f"loader={name}" for name in LOADERS if name not in ("naive", "auto")]
    + [
        "augment=model",
        f"{EVERY_AUGMENT} ema_decay=0.9",
        "precision=fp16 clip_grad=1 accumulate=2",
        "precision=fp16 optim=adamw model=resnet18",
    ],
)
def test_a_step_never_waits_for_the_gpu(arguments, on_gpu, forbid_waiting):
    assert summary(run(*on_gpu, *forbid_waiting, *arguments.split()))["steps"] == 22


def test_the_naive_copy_does_wait(on_gpu, forbid_waiting):
    with pytest.raises(SystemExit, match="synchronizing CUDA operation"):
        run(*on_gpu, *forbid_waiting, "loader=naive")


@pytest.mark.parametrize("loader", STRATEGIES)
def test_memory_is_flat_over_40_short_epochs(loader, on_gpu):
    reserved = []
    with loading(*on_gpu, f"loader={loader}", "epochs=40", "image_size=128") as (*_, batches):
        for batch in batches:
            torch.cuda._sleep(STALL // 10)
            batch.images.sum()
            reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[len(reserved) // 4] + (24 << 20)  # of 380 MB that went by


def test_the_default_loader_fits_wherever_pinned_does(tiny, tmp_path):
    """Each run is a process of its own, under PyTorch's limit on its GPU memory."""
    root = make_folder(tmp_path / "many", train=128, val=8)
    keys = f"data.root={root}", "model=resnet18", "image_size=320", "batch_size=64", "epochs=6"
    keys = *tiny, *keys, "device=cuda", "loader.workers=2", "nproc=1", "deterministic=true"
    script = """
import sys, torch, train
if limit := float(sys.argv.pop(2)):
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
sys.argv.pop(0)
train.main()
print(torch.cuda.max_memory_reserved())
"""
    limited = partial(command, launcher=(sys.executable, "-c", script))
    needed = int(limited(0, *keys, "loader=pinned", "run_dir=pinned").split()[-1])
    tight = limited(needed, *keys, "run_dir=tight")
    assert "with loader=cached" in tight and "Too little of the GPU's memory" in tight
    assert summary("tight")["steps"] == 12


@pytest.mark.parametrize("loader", ["gpu_decode", "cached"])
@pytest.mark.parametrize("rooms", [(0,), (1e12, 0)])
def test_a_loader_that_finds_no_room_leaves_the_gpu(loader, rooms, on_gpu, monkeypatch, capsys):
    import_module(f"feedline.data.loaders.{loader}")  # or it would keep the mock for good
    monkeypatch.setattr(decoding, "room_on", Mock(side_effect=rooms))
    found = all_batches(*on_gpu, f"loader={loader}")
    assert_same_batches(found, all_batches(*on_gpu), ONE_LEVEL)
    assert "Too little of the GPU's memory" in "".join(capsys.readouterr())
