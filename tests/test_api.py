"""feedline.Loader."""

import gc
import json
import logging
import multiprocessing
import pickle
import random
import shutil
import signal
import subprocess
import sys
import time
import warnings
from functools import partial
from itertools import islice
from pathlib import Path

import guests
import numpy as np
import pytest
import torch
from photos import levels_apart, pillow, validation_crop
from probes import counting_splits
from running import (
    LOADERS,
    ONE_LEVEL,
    REPO,
    all_batches,
    command,
    reads,
    torchrun,
)
from test_loaders import helpers
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor

import feedline
from feedline.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:Start this program with")
Loader = partial(feedline.Loader, batch_size=12, image_size=16, workers=1, device="cpu")


def assert_same(ones, others, tolerance=0.0):
    for one, other in zip(ones, others, strict=True):
        torch.testing.assert_close(one[1].cpu(), other[1].cpu())
        assert (one[0].cpu() - other[0].cpu()).abs().mean() <= tolerance


def epochs(loader, count):
    with loader:
        return [list(loader) for _ in range(count)]


@pytest.mark.parametrize("strategy", [None, *LOADERS])
def test_it_gives_the_batches_of_train_py(strategy, device, photos, tiny):
    augment = {"pad": 2, "erase": 0.5, "mixup": 0.2, "cutmix": 1, "jitter": 0.3}
    with (
        Loader(photos, strategy=strategy, device=device, **augment) as train,
        Loader(photos, strategy=strategy, device=device, split="val", **augment) as val,
    ):
        found = [*train, *val, *train, *val]
    assert (len(train), len(val), train.classes) == (4, 1, ["ant", "bee", "cat"])
    assert {tensor.device.type for batch in found for tensor in batch} == {device}
    expected = all_batches(*tiny, *(f"augment.{key}={value}" for key, value in augment.items()))
    assert_same(found, expected, ONE_LEVEL * (device == "cuda"))


def test_ranks_share_each_batch_and_validate_each_sample_once(photos):
    halves = [epochs(Loader(photos, batch_size=6, rank=r, world_size=2), 1)[0] for r in (0, 1)]
    joined = [list(map(torch.cat, zip(*pair))) for pair in zip(*halves)]
    assert_same(joined, epochs(Loader(photos), 1)[0])
    shares = [Loader(photos, batch_size=1, split="val", rank=r, world_size=6) for r in range(6)]
    assert list(map(len, shares)) == [1, 1, 1, 1, 1, 0]
    assert [targets.item() for share in shares for _, targets in share] == [0, 0, 1, 1, 2]


@pytest.mark.parametrize("strategy", ["pinned", "cached"])
def test_a_break_or_set_epoch_keeps_the_workers(strategy, photos):
    expected = epochs(Loader(photos), 9)
    with Loader(photos, strategy=strategy) as loader:
        assert_same(islice(loader, 1), expected[0][:1])
        workers = set(multiprocessing.active_children())
        assert_same(loader, expected[1])
        for epoch in 8, 2, 2:
            loader.sampler.set_epoch(epoch)
            assert_same(loader, expected[epoch])
        assert_same(loader, expected[3])
        assert set(multiprocessing.active_children()) == workers
    assert_same(pickle.loads(pickle.dumps(loader)), expected[4])


def test_a_saved_pass_is_continued(photos):
    expected = epochs(Loader(photos), 3)
    with Loader(photos) as loader:
        list(loader)
        states = [loader.state_dict(), *(loader.state_dict() for _ in loader)]
        for taken, state in enumerate(states):
            loader.load_state_dict(json.loads(json.dumps(state)))
            loader.set_epoch(1)
            assert_same(loader, expected[1][taken:])
            assert_same(loader, expected[2])
    with pytest.raises(UserError, match="global_batch=12, and this loader has 6"):
        Loader(photos, batch_size=6).load_state_dict(states[1])


@pytest.mark.parametrize(
    "form", [None, np.asarray, pil_to_tensor], ids=["pillow", "array", "tensor"]
)
def test_a_torch_dataset_gives_the_batches_of_its_folder(form, photos):
    loader = Loader(ImageFolder(photos / "train", form))
    assert loader.classes == ["ant", "bee", "cat"]
    assert_same(epochs(loader, 1)[0], epochs(Loader(photos), 1)[0], ONE_LEVEL / 4)


def test_by_default_files_that_fit_are_read_once(photos):
    source = counting_splits(root=photos, classes=None, training=True)["train"]
    with Loader(source) as loader:
        assert len([*loader, *loader]) == 8 and reads()
        list(loader)
    assert not Path("reads.txt").exists()


def test_a_splits_own_folder_is_used_whole_with_the_labels_of_train(photos, caplog):
    root = shutil.copytree(photos, Path("copy"), ignore=lambda at, _: ["ant"] * ("val" in at[-3:]))
    ((images, targets),) = Loader(root / "val", split="val")
    assert targets.tolist() == [1, 1, 2] and len(Loader(root / "train", batch_size=1)) == 48
    assert levels_apart(images[2], validation_crop(pillow(root / "val/cat/002.jpg"), 16)) < 1
    with pytest.raises(UserError, match='is not the "train" split'):
        Loader(root / "val")
    logging.getLogger("feedline").addHandler(caplog.handler)
    assert len(Loader((root / "train").rename("unsplit"), batch_size=1)) == 42
    assert "10% is held out" in caplog.text


def test_a_bad_file_is_named_or_left_out_of_validation(photos):
    (shutil.copytree(photos, Path("copy")) / "val/bee/001.jpg").write_text("damaged")
    with pytest.raises(UserError, match=r"bee/001\.jpg"):
        list(Loader("copy", split="val"))
    loader = Loader("copy", split="val", on_error="skip")
    assert epochs(loader, 1)[0][0][1].tolist() == [0, 0, 1, 2] and len(loader.skipped) == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"strategy": "pined"}, "There are: .*pinned"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 49}, "48 samples, fewer than a batch"),
        ({"split": "test"}, "'train' or 'val'"),
        ({"rank": 1}, "both rank and world_size"),
        ({"shuffle": True}, "shuffle"),
    ],
)
def test_a_mistake_is_named(options, expected, photos):
    with pytest.raises((UserError, ValueError), match=expected):
        list(Loader(photos, **options))


def global_state():
    return (
        random.getstate(),
        pickle.dumps(np.random.get_state()),
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        logging.root.handlers[:],
        warnings.filters[:],
        multiprocessing.get_start_method(allow_none=True),
        gc.get_freeze_count(),
    )


@pytest.mark.parametrize("strategy", ["pinned", "gpu_decode"])
def test_it_is_a_good_guest(strategy, photos):
    gc.collect()
    bystander = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    bystander.daemon, before = True, global_state()
    first, second = (Loader(photos, strategy=strategy) for _ in range(2))
    next(iter(first))
    bystander.start()
    next(iter(second))
    first.close()
    assert len(list(second)) == 4 and global_state() == before
    del second
    assert helpers() == [bystander]
    bystander.kill()
    bystander.join()


def test_a_program_ends_by_itself_and_its_own_children_end_as_usual(photos):
    script = f"""
import feedline, multiprocessing, pathlib, signal, sys, time
def child(ready):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(pathlib.Path("terminated").touch()))
    ready.set()
    time.sleep(60)
kept = [iter(feedline.Loader("{photos}", 4, strategy=s, workers=2)) for s in ("pinned", "cached")]
list(map(next, kept))
assert multiprocessing.get_start_method(allow_none=True) is None
multiprocessing.set_start_method("fork")
multiprocessing.Process(target=child, args=(ready := multiprocessing.Event(),), daemon=True).start()
ready.wait()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, timeout=50, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert Path("terminated").exists()


@pytest.mark.gpu
def test_it_says_what_to_set_before_cuda_starts(photos, monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    with pytest.warns(match="CUDA_DEVICE_MAX_CONNECTIONS=32"):
        epochs(Loader(photos, device="cuda"), 1)


@pytest.mark.parametrize("name", ["plain", "accelerate", "lightning"])
def test_two_ranks_of_another_loop_train_the_weights_of_one(name, photos):
    options = (
        {} if name == "plain" else {"launcher": torchrun("--standalone", "--nproc-per-node=2")}
    )
    command(name, photos, script=REPO / "tests/guests.py", **options)
    with feedline.Loader(photos, 12, **guests.OPTIONS) as loader:
        expected = guests.fit(guests.network(), loader)
    for rank in 0, 1:
        torch.testing.assert_close(torch.load(f"weights-{rank}.pt"), expected, atol=1e-5, rtol=0)
    if name == "lightning":
        seen = list(map(json.loads, Path("seen-1.jsonl").read_text().splitlines()))
        assert [epoch for epoch, _ in seen[:12]] == [0] * 4 + [1] * 4 + [2] * 4
        assert seen[12:] == seen[4:12] + seen[6:12]
