"""feedline.Loader."""

import gc
import json
import logging
import multiprocessing
import pickle
import random
import re
import shutil
import signal
import socket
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
    pair,
    reads,
    torchrun,
)
from test_loaders import helpers
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor

import feedline
from feedline import machine, world
from feedline.data import neighbours
from feedline.data.images import decode
from feedline.errors import UserError
from feedline.logs import log

pytestmark = pytest.mark.filterwarnings("ignore:Start this program with")
Loader = partial(feedline.Loader, batch_size=12, image_size=16, workers=1, device="cpu")


def assert_same(ones, others, tolerance=0.0):
    for one, other in zip(ones, others, strict=True):
        other = pair(other) if isinstance(other, feedline.Batch) else other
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
    joined = [list(map(torch.cat, zip(*both))) for both in zip(*halves)]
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


def test_a_splits_own_folder_is_used_whole_with_the_labels_of_train(photos):
    root = shutil.copytree(photos, Path("copy"), ignore=lambda at, _: ["ant"] * ("val" in at[-3:]))
    ((images, targets),) = Loader(root / "val", split="val")
    assert targets.tolist() == [1, 1, 2] and len(Loader(root / "train", batch_size=1)) == 48
    assert levels_apart(images[2], validation_crop(pillow(root / "val/cat/002.jpg"), 16)) < 1
    with pytest.raises(UserError, match='is not the "train" split'):
        Loader(root / "val")
    assert len(Loader((root / "train").rename("unsplit"), batch_size=1)) == 48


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
def test_it_says_when_it_was_imported_too_late(photos, monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    with pytest.warns(match="Import feedline before"):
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
        assert seen[12:] == (seen[4:12] + seen[6:12]) * 2
        # The five validation labels are 0, 0, 1, 1 and 2, and the ranks have three and two.
        assert json.loads(Path("found-1.json").read_text()) == {"label": pytest.approx(0.8)}
    if name == "accelerate":
        found = json.loads(Path("found-1.json").read_text())
        assert sorted(found["targets"]) == [0, 0, 1, 1, 2]
        assert "split_batches=True" in found["refusal"]
        assert found["rates"] == pytest.approx(0.05 + 0.05 * np.cos(np.pi * np.arange(1, 5) / 4))


@pytest.mark.parametrize("registered", [False, True])
def test_accelerate_resumes_inside_an_epoch(registered, photos):
    from accelerate import Accelerator

    expected, accelerator = epochs(Loader(photos), 3), Accelerator(cpu=True)
    with Loader(photos) as stopped, accelerator.prepare(Loader(photos)) as resumed:
        list(stopped), next(iter(stopped))
        if registered:
            accelerator.register_for_checkpointing(stopped)
            accelerator.save_state("saved")
            (accelerator := Accelerator(cpu=True)).register_for_checkpointing(resumed)
            accelerator.load_state("saved")
        else:
            resumed.set_epoch(1)
        rest = accelerator.skip_first_batches(resumed, 1)
        assert len(rest) == 3
        assert_same(rest, expected[1][1:])
        assert_same(resumed, expected[2])


def test_spawned_ranks_end_without_a_close_and_show_their_error(photos):
    output = command("careless", photos, script=REPO / "tests/guests.py", status=1)
    assert "ValueError: a bug in my loop" in output and "DataLoader worker" not in output


@pytest.mark.parametrize("strategy", ["pinned", "cached"])
def test_a_forked_child_starts_afresh_and_leaves_its_parents_workers(strategy, photos, request):
    options = {"strategy": strategy, "jitter": 0.3, "image_size": 64}  # enough work for OpenMP
    expected, threads = epochs(Loader(photos, **options), 2), torch.get_num_threads()
    request.addfinalizer(partial(torch.set_num_threads, threads))
    torch.set_num_threads(2)

    def child():
        assert_same(loaders.pop(), expected[1], 1e-5)
        gc.collect()

    loaders = [Loader(photos, **options)]
    next(iter(loaders[0]))
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join(30)
    process.kill()
    assert process.exitcode == 0
    assert_same(epochs(loaders.pop(), 4)[0], expected[1], 1e-5)


@pytest.mark.parametrize(
    ("size", "batch_size", "ranks"), [(9, 4, 2), (13, 2, 3), (12, 3, 2), (7, 1, 2), (2, 4, 3)]
)
def test_ranks_validate_in_as_many_batches_wherever_the_samples_suffice(size, batch_size, ranks):
    samples = [(torch.zeros(3, 16, 16, dtype=torch.uint8), label) for label in range(size)]
    options = {"batch_size": batch_size, "split": "val", "world_size": ranks, "workers": 0}
    shares = [Loader(samples, rank=rank, **options) for rank in range(ranks)]
    found = [[targets.tolist() for _, targets in share] for share in shares]
    assert sorted(label for share in found for batch in share for label in batch) == [*range(size)]
    assert all(0 < len(batch) <= batch_size for share in found for batch in share)
    assert list(map(len, found)) == list(map(len, shares))
    assert all(len(share) in (len(found[0]), sum(map(len, share))) for share in found)


def test_the_manuals_example_runs(photos, monkeypatch):
    for number in range(256):
        link = Path("PATH/train", ["ant", "bee", "cat"][number % 3], f"{number}.jpg")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(photos / "val/cat/002.jpg")
    Path("PATH/val").symlink_to(photos / "val")
    monkeypatch.setattr(feedline, "Loader", partial(feedline.Loader, image_size=16), raising=False)
    example = re.findall(r"```python\n(.*?)```", (REPO / "docs/api.md").read_text(), re.DOTALL)[0]
    exec(example, names := {"range": lambda _: range(2)})
    with names["train"], names["val"] as val:
        assert names["images"].shape == (256, 3, 16, 16) and names["epoch"] == 1
        assert [targets.tolist() for _, targets in val] == [[0, 0, 1, 1, 2]]


def test_a_torchcodec_that_does_not_load_is_a_warning(photos, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    decode.fast_decoders.cache_clear()
    try:
        assert len(epochs(Loader(photos), 1)[0]) == 4
    finally:
        decode.fast_decoders.cache_clear()
    assert {r.levelname for r in caplog.records if "Pillow decodes" in r.message} == {"WARNING"}


def pretend_gpus(monkeypatch, count, current=0, in_use=()):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(in_use))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", in_use.__contains__, raising=False)


@pytest.mark.parametrize(
    ("current", "in_use", "expected"),
    [(0, (), 1), (0, (0,), 0), (2, (1, 2), 2), (0, (1,), 1), (0, (0, 1), 1)],
    ids=["untouched", "selected 0", "selected 2", "model moved", "model moved, and 0 touched"],
)
def test_the_gpu_is_the_selected_one_or_the_ranks(current, in_use, expected, photos, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    pretend_gpus(monkeypatch, 4, current, in_use)
    assert Loader(photos, device="cuda").device == torch.device("cuda", expected)


@pytest.mark.gpu
def test_selecting_gpu_0_is_told_from_starting_cuda():
    script = """
import torch
torch.cuda.get_device_name()
assert torch.cuda.is_initialized() and not torch._C._cuda_hasPrimaryContext(0)
torch.cuda.set_device(0)
assert torch._C._cuda_hasPrimaryContext(0)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(("device", "gpus"), [("cuda", 0), ("cuda:2", 2)])
def test_a_gpu_that_is_not_there_is_refused(device, gpus, photos, monkeypatch):
    pretend_gpus(monkeypatch, gpus)
    with pytest.raises(UserError, match=f'device="{device}", but PyTorch sees {gpus} GPU'):
        list(Loader(photos, device=device))


def test_under_srun_a_loader_takes_its_tasks_share_of_the_node(photos, monkeypatch):
    """Rank 7 of a cyclic job is the third of three tasks on the third node."""
    job = {"STEP_TASKS_PER_NODE": "4(x2),3", "NODEID": "2", "LOCALID": "2", "CPUS_ON_NODE": "24"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr(machine, "cores", lambda: 8)  # it is bound to these
    monkeypatch.setattr("feedline.machine.free_memory", lambda: 12e9)
    pretend_gpus(monkeypatch, 4)
    loader = Loader(photos, rank=7, world_size=11, device="cuda", workers=None, strategy="cached")
    assert loader.device.index == 2
    pretend_gpus(monkeypatch, 1)  # as with --gpus-per-task=1
    assert loader.feed.load().keywords == {"workers": 8, "on_gpu": False, "budget_gb": 1}


def test_without_a_launchers_word_the_ranks_count_themselves(monkeypatch):
    store, hosts, gpu = torch.distributed.HashStore(), "abab", torch.device("cuda", 0)
    monkeypatch.setattr(neighbours, "store", lambda: store)
    monkeypatch.setattr(world, "size", lambda: 4)
    pretend_gpus(monkeypatch, 8)
    counts = []
    for rank in range(4):
        monkeypatch.setattr(world, "rank", lambda rank=rank: rank)
        monkeypatch.setattr(socket, "gethostname", lambda rank=rank: hosts[rank])
        counts.append(neighbours.count(4, gpu))
    assert counts == [4, 4, 4, 2]  # none waits, and the last finds that all have spoken
