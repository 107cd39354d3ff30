"""Each experiment runs; and what the cookbook says about DDP is still so."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from running import REPO, command, torchrun
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from cookbook import timeline

PLAIN = "11_plain_ddp.py", "12_hangs.py"  # they use PyTorch alone, and need no GPU
SCRIPTS = sorted({path.name for path in (REPO / "cookbook").glob("[0-9]*.py")} - {*PLAIN})
LONGEST = "00", "01", "03", "06", "08", "13", "14"
SPEED = r"[1-9][\d,]* ± [\d,]+"
LADDER = "naive", "pinned", "prefetch", "gpu_preprocess", "gpu_decode", "cached", "resident"
ON_A_CPU = {  # these have no figures there
    "00": "".join(f"loader={name} feeds the training step.*\n" for name in LADDER),
    "06": "The dict batches feed the training step",
    "07": "loader=gpu_decode feeds the training step",
    "08": "The step runs in DistributedDataParallel",
    "13": "compile=auto chooses False",
    "14": r"Eager \| \d+ \| [1-9]\d%",
    "09": r"(\| [\w ,]+ \| \d+ \| \d+\.\d \|\n){4}",
}
EXPECTED = {
    "00": "(?s)" + ".*".join(rf"\| `{name}` \| {SPEED} \|" for name in LADDER),
    "06": rf"(?s)`on_side_stream` \| {SPEED}.*Cause 2.*(\| {SPEED} ){{4}}\|",
    "07": rf"(?s)(As shipped (\| {SPEED} ){{2}}\| [1-9]\d*%.*){{2}}A tensor each \| \d",
    "08": rf"(?s)(DDP, [\w ]+ (\| {SPEED} ){{2}}\| [1-9]\d*%.*){{4}}",
    "09": rf"(\| [\w ,]+ \| \d+ \| \d+\.\d \| {SPEED} \| \d+\.\d \|\n){{4}}",
    "01": r"(\| \d \| \S+ \| \de(\+00|-0[6-9]|-1\d) \|\n){2}",
    "02": r"`examples\[0\]` \| 12,2\d\d,\d\d\d .*\n.*clone\(\)` \| 1\d,\d\d\d ",
    "03": r"(\| .* \| [\d.]+ \| [\d,]+ ± [\d,]+ \|\n){5}",
    "04": r"(\| `own_\w+` \| \de(\+00|-0[5-9]|-1\d) \|.*\n){3}",
    "05": "uncopied: True",
    "13": rf"whole (\| {SPEED} ){{2}}\|",
    "14": r"Eager \| \d+ \| \d+% \|\n\| Replayed as CUDA graphs \| \d+ \| \d+%",
    "10": rf"(\| [12] (\| {SPEED} ){{2}}\|\n){{2}}",
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_an_experiment_runs(script, device, photos):
    if device == "cpu" and script[:2] in LONGEST and "COOKBOOK" not in os.environ:
        pytest.skip("see make test-cookbook")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    keys = "data=folder", f"data.root={photos}", "batch_size=8"
    output = command("--quick", *keys, script=f"cookbook/{script}", env=hidden)
    assert ("Needs a GPU" in output) == (device == "cpu")
    expected = EXPECTED | ON_A_CPU if device == "cpu" else EXPECTED
    assert re.search(expected[script[:2]], output), output
    assert device == "cuda" or "images/s" not in output


def lesson(script):
    assert "feedline" not in (REPO / "cookbook" / script).read_text()
    return (REPO / "docs/cookbook" / script).with_suffix(".md").read_text()


def test_plain_ddp_ends_as_one_process_does_under_spawn_and_torchrun():
    on_cpu = {"script": f"cookbook/{PLAIN[0]}", "env": {"CUDA_VISIBLE_DEVICES": ""}}
    launcher = torchrun("--standalone", "--nproc-per-node=3")
    outputs = (
        command(**on_cpu),
        command("--nproc=2", **on_cpu),
        command(launcher=launcher, **on_cpu),
    )
    for ranks, output in enumerate(outputs, 1):
        assert re.search(rf"{ranks} rank\(s\), epoch 2: .*", output)[0] in lesson(PLAIN[0])


def test_each_hang_is_where_its_lesson_says():
    table = re.findall(r"(?m)^\|.*", command(script=f"cookbook/{PLAIN[1]}"))
    assert len(table) == 5 and "\n".join(table) in lesson(PLAIN[1])


def test_a_timeline_sorts_events_into_lanes():
    def event(kind, name, start, length, stream=7, launch=0):
        where = {"stream": stream, "correlation": launch}
        return {"ph": "X", "cat": kind, "name": name, "ts": start, "dur": length, "args": where}

    events = [
        event("user_annotation", "next batch", 0, 1000),
        event("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 1000, 1000),
        event("gpu_memcpy", "Memcpy DtoD (Device -> Device)", 2000, 500),
        event("kernel", "crop", 2500, 500, launch=1),
        event("kernel", "forward", 3000, 1990, launch=2),
        event("kernel", "backward", 5000, 3000, stream=8, launch=2),
        event("kernel", "decode", 4000, 1000, stream=20, launch=3),
    ]
    Path("trace.json").write_text(json.dumps({"traceEvents": events}))
    assert list(timeline.read(Path("trace.json")).values()) == [
        [(0, 8)], [(0, 1)], [(1, 2)], [(3, 8)], [(2.5, 3)], [(4, 5)],
    ]  # fmt: skip
    timeline.draw({"one": Path("trace.json"), "two": Path("trace.json")}, 8, Path("lanes.png"))
    assert Path("lanes.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Passes(torch.nn.Linear):
    def forward(self, images):
        self.received = images
        return self.weight.sum()


def test_ddp_moves_an_input_without_non_blocking(one_rank):
    """With no GPU at hand, DDP is told that its device is `meta`."""
    calls, images = [], torch.ones(2)

    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to and args[0] is images:
                calls.append((args[1:], kwargs or {}))
            return function(*args, **kwargs or {})

    ddp = DistributedDataParallel(Passes(1, 1))
    ddp.device_type, ddp.device_ids = "meta", [0]
    with Spy():
        ddp(images)
    assert calls == [((torch.device("meta", 0),), {})]


@pytest.mark.gpu
def test_ddp_blocks_on_a_pinned_input_and_leaves_a_moved_one_alone(one_rank):
    ddp = DistributedDataParallel(Passes(1, 1).cuda(), device_ids=[0])
    pinned = torch.ones(1000).pin_memory()

    def waits(move):
        torch.cuda._sleep(2_000_000_000)  # about a second
        earlier_work = torch.cuda.current_stream().record_event()
        with torch.no_grad():
            ddp(images := move(pinned))
        return earlier_work.query(), ddp.module.received is images

    assert waits(lambda images: images) == (True, False)
    assert waits(lambda images: images.cuda(non_blocking=True)) == (False, True)
