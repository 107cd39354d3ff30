"""bench.py, loader=auto and profile=true."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image
from probes import leave_all_to_the_gpu
from running import LOADERS, REPO, assemble, assert_same_weights, command, refusal, run, summary

import bench
from feedline.benchmark import race
from feedline.config.nodes import plain
from feedline.data import choice
from feedline.data.bulk import Bulk
from feedline.data.images import nvjpeg

BRIEF = "steps=2", "repeats=2", "warmup_steps=1", "alone_steps=2"
BROKEN = "{name:naive,_target_:probes.fails_on_last_rank}"


def results(folder):
    return json.loads(Path(folder, "bench.json").read_text())


def test_the_race_reports_every_loader(device, tiny_auto, capsys):
    found = results(run(*tiny_auto, *BRIEF, f"device={device}", "loader.workers=2", script=bench))
    has_dali = find_spec("nvidia") and find_spec("nvidia.dali")
    assert set(found["rows"]) == {"imagefolder", "timm", *LOADERS, *["dali"] * bool(has_dali)}
    table = capsys.readouterr().out.rpartition("ceiling  ")[2]
    for name, row in found["rows"].items():
        assert "error" not in row, row
        assert min(row["repeats"]) <= row["images_per_s"] <= max(row["repeats"])
        assert row["of_ceiling"] == pytest.approx(row["images_per_s"] / found["ceiling"])
        assert min(row["alone_images_per_s"], row["first_batch_s"], row["cpu_cores"]) > 0
        assert re.search(rf"^{name} +{row['images_per_s']:,.0f} ", table, re.MULTILINE)
    assert Image.open("run/bench.png").width > 500


@pytest.mark.parametrize("kind", ["augment=dino", "experiment=segmentation"])
def test_the_rivals_make_the_views_and_masks_that_feedline_does(kind, device, tiny_auto):
    keys = [kind, "image_size=32", "batch_size=4", "loader.workers=0", f"device={device}"]
    parts = assemble(*keys, *(tiny_auto[:2] if kind == "augment=dino" else []))
    cfg = OmegaConf.create(plain(parts.cfg) | plain(OmegaConf.load(REPO / "conf/bench.yaml")))
    found = {}
    for name, loader in race.entrants(cfg).items():
        if name in ("imagefolder", "dali", "naive"):
            with parts.loading(loader, parts.plan.train_jobs(0, 9)) as batches:
                found[name] = [(t.shape, t.dtype, t.device) for t in next(batches).tensors()]
    assert all(each == found["naive"] for each in found.values()) and "imagefolder" in found


def test_latency_is_added_to_every_loaders_files(tiny_auto):
    keys = "loaders=[imagefolder,pinned]", "latency_ms=50", "longest_s=0.1", "run_dir=run"
    brief = "steps=8", "repeats=2", "warmup_steps=1", "alone_steps=0"
    assert "50 ms to open a file" in command(
        *tiny_auto, *keys, *brief, script="bench.py", warm=False
    )
    one_by_one, together = (row["images_per_s"] for row in results("run")["rows"].values())
    assert one_by_one < 1 / 0.05 and together < 12 / 0.05


def test_the_engines_can_be_turned_off(device, tiny_auto, nvjpeg_calls, monkeypatch):
    monkeypatch.setattr(Bulk, "offer_to_cores", leave_all_to_the_gpu)
    keys = "loaders=[gpu_decode]", "engines=false", f"device={device}"
    run(*tiny_auto, *BRIEF, *keys, script=bench)
    assert {backend for backend, _ in nvjpeg_calls} == {nvjpeg.GPU_HUFFMAN}


def test_a_loader_that_fails_on_one_rank_does_not_end_the_race(tiny_auto):
    loaders = f"loaders=[{BROKEN},pinned,auto]"
    output = command(*tiny_auto, *BRIEF, loaders, "nproc=2", "run_dir=run", script="bench.py")
    broken, pinned, chooser = results("run")["rows"].values()
    assert broken["error"] == "ZeroDivisionError: a broken loader" and broken["error"] in output
    assert pinned["images_per_s"] > 0 and chooser["chose"] in LOADERS


@pytest.mark.parametrize("generation", ["child", "grandchild"])
def test_cpu_time_still_counts_once_its_process_has_ended(generation):
    """torch.compile's helpers end in the middle of a race."""
    code = "import time\nwhile time.process_time() < 0.5: pass"
    if generation == "grandchild":
        code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {code!r}])"
    child = [sys.executable, "-c", f"{code}\nprint(flush=True); input()"]
    before = race.cpu_seconds()
    with subprocess.Popen(child, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        during = race.cpu_seconds()
        running.communicate(b"\n")
    assert during - before > 0.4 and race.cpu_seconds() - before > 0.4


def test_an_unknown_loader_is_refused_before_the_race(tiny_auto):
    assert "no loader named pined" in refusal(*tiny_auto, "loaders=[naive,pined]", script=bench)


def test_auto_trains_as_if_its_choice_had_been_named(device, tiny_auto, capsys):
    arguments = (
        *tiny_auto,
        "model=resnet9",
        "model.width=4",
        "optim=adamw",
        f"device={device}",
        "deterministic=true",
    )
    chosen = summary(run(*arguments, "max_steps=5", "loader=auto"))["loader"]
    assert f"with loader={chosen}." in capsys.readouterr().out
    assert_same_weights("run", run(*arguments, "max_steps=5", f"loader={chosen}", run_dir="named"))


def test_auto_takes_a_cache_only_if_the_images_fit(device, tiny_auto, monkeypatch):
    arguments = *tiny_auto, "loader=auto", f"device={device}"
    assert assemble(*arguments).cfg.loader.name == "cached"
    monkeypatch.setattr("feedline.machine.free_memory", lambda: 100_000)
    assert assemble(*arguments).cfg.loader.name == {"cpu": "pinned", "cuda": "gpu_decode"}[device]


@pytest.mark.parametrize(
    ("weights", "epochs", "size", "pixels", "repays"),
    [
        (11e6, 3, 224, 400 * 490, False),
        (11e6, 20, 224, 400 * 490, True),
        (24e6, 90, 224, 400 * 490, False),
        (24e6, 20, 128, 400 * 490, True),
        (21e6, 36, 160, 224 * 224, False),
        (21e6, 36, 96, 224 * 224, True),  # a small file takes longer than its pixels suggest
    ],
)
def test_a_large_cache_is_only_for_a_model_that_outruns_the_engines(
    weights, epochs, size, pixels, repays, tiny_auto, monkeypatch
):
    """ResNet-18 and ResNet-50 on photos of ImageNet's size, and ResNet-34 on smaller ones."""
    dataset = assemble(*tiny_auto, f"image_size={size}").dataset
    dataset.full_bytes = dataset.decoded_bytes = 3 * pixels
    monkeypatch.setattr(choice, "SMALL", 0)
    monkeypatch.setattr(nvjpeg, "backends", lambda _: [nvjpeg.ENGINES])
    assert choice.cache_repays(dataset, torch.device("cuda"), weights, epochs) == repays
    monkeypatch.setattr(nvjpeg, "backends", lambda _: [])
    assert choice.cache_repays(dataset, torch.device("cuda"), weights, epochs)


@pytest.mark.gpu
@pytest.mark.parametrize(("more", "home"), [("seed=0", "GPU"), ("freeze_backbone=true", "host")])
def test_auto_keeps_the_images_on_the_gpu_unless_the_model_may_grow(more, home, tiny_auto):
    start = f"weights={run(*tiny_auto, 'max_steps=1', run_dir='first')}/last.pt"
    folder = run(*tiny_auto, "device=cuda", "loader=auto", start, more)
    assert f"GB of {home} memory" in (folder / "feedline.log").read_text()


def test_a_profile_names_the_loaders_stages(device, tiny_auto):
    arguments = "profile=true", "loader=cached", "loader.budget_gb=0", "epochs=8", "max_steps=30"
    folder = run(*tiny_auto, *arguments, f"device={device}")
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    names = {event.get("name") for event in events}
    decoding = {"read", "decode"} if device == "cuda" else {"decode on the CPU"}
    assert {"next batch", "cache lookup", *decoding, "crop"} <= names
    assert ("crop_kernel" in names) == (device == "cuda")
