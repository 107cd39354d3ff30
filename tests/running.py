"""Ways to run Feedline: its parts, a script in this process, or a real command."""

import csv
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import psutil
import pytest
import torch

import train
from feedline.benchmark.timing import Workload
from feedline.commands import configure_process
from feedline.config.command_line import compose
from feedline.config.resolve import resolve
from feedline.config.start import find_starting_point
from feedline.data.plan import BatchId
from feedline.distributed.devices import select_device
from feedline.logs import start_logging
from feedline.training.inputs import make_sources
from tests.warm import ADDRESS, fork_of, server

REPO = Path(__file__).parent.parent
LOADERS = sorted(path.stem for path in (REPO / "conf" / "loader").glob("*.yaml"))
STRATEGIES = [name for name in LOADERS if name != "auto"]  # auto only picks one of these
COUNTING = "data._target_=probes.counting_splits"
EVERY_AUGMENT = (
    "augment.pad=2 augment.trivial=true augment.erase=0.5 augment.mixup=0.2 augment.cutmix=1 "
    "augment.vflip=0.5 augment.quarter_turns=true augment.rotate=20 augment.gray=0.3 "
    "augment.jitter=[0.4,0.4,0.4,0.1] augment.blur=0.5"
)
ONE_LEVEL = 1 / 255 / 0.229  # of 255, after normalisation


def last_wins(arguments):
    return list({str(a).partition("=")[0]: str(a) for a in arguments}.values())


def configure(*arguments):
    cfg = compose(*last_wins(arguments))
    return resolve(cfg, find_starting_point(cfg, None))


def sources_of(*arguments):
    cfg = compose(*last_wins(arguments))
    start = find_starting_point(cfg, None)
    return make_sources(resolve(cfg, start), start)


def assemble(*arguments):
    """What train.py begins with, on one rank: the data set, the plan, the task and the model."""
    configure_process(cfg := compose(*last_wins(arguments)))
    start_logging()
    device = select_device(cfg.device)
    start = find_starting_point(cfg, None)
    return Workload(resolve(cfg, start), start, device, train.wrap, train.train_step)


@contextmanager
def loading(*arguments):
    """The data set, the jobs of a whole run, and the batches for them: by default, `pinned`'s."""
    parts = assemble("loader=pinned", *arguments)
    jobs = [job for _, job in parts.plan.jobs_from(BatchId(1))]
    with parts.loading(parts.cfg.loader, iter(jobs)) as batches:
        yield parts.dataset, jobs, batches


def run(*arguments, script=train, run_dir="run"):
    """Run a script here, on one rank, which spares the seconds that importing PyTorch takes."""
    folder = [f"run_dir={run_dir}"] if run_dir else []
    with patch.object(
        sys, "argv", [script.__file__, *last_wins(["nproc=1", "report=false", *folder, *arguments])]
    ):
        script.main()
    return Path(run_dir or "runs")


def edited(*changes):
    """A forker's train.py, to give to `run`. `changes` alternate between old text and new."""
    text = (REPO / "train.py").read_text()
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    script = ModuleType("edited")
    script.__file__ = str(Path("edited.py").absolute())
    Path(script.__file__).write_text(text)
    exec(compile(text, script.__file__, "exec"), vars(script))
    return script


def refusal(*arguments, **options):
    """The message with which a run ends."""
    with pytest.raises(SystemExit) as stop:
        run(*arguments, **options)
    message = stop.value.code
    assert message.startswith("Error: ") and "Traceback" not in message, message
    return message


def torchrun(*options):
    return [sys.executable, "-m", "torch.distributed.run", *options]


def environment(warm):
    # Without bytecode, every process would compile Feedline again.
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONDONTWRITEBYTECODE": ""}
    if warm and "TESTS_WITHOUT_GPU" in env and "COLD" not in env and sys.platform == "linux":
        env[ADDRESS] = server()
    return env


@contextmanager
def started(
    *arguments, launcher=(sys.executable,), script="train.py", env=None, warm=False, **options
):
    """A real command in a process group of its own, which is gone when the block ends.

    With `warm`, its processes begin with PyTorch imported (see warm.py). That suits any test which
    does not look at their start, their parents, their command lines or their process group.
    """
    if script == "train.py" and "report=true" not in arguments:
        arguments += ("report=false",)  # which spares a second or two
    command = subprocess.Popen(
        [*launcher, str(REPO / script), *last_wins(arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        env=environment(warm) | (env or {}),
        **options,
    )
    try:
        yield command
    finally:
        if command.poll() is None:
            kill(family(command))
        command.wait()
        command.stdout.close()


def finish(command, status=0):
    output = command.communicate(timeout=240)[0]
    assert command.returncode == status, output
    return output


def command(*arguments, status=0, warm=True, **options):
    """The output of a real command. COLD=1 in the environment starts them all from nothing."""
    with started(*arguments, warm=warm, **options) as running:
        return finish(running, status)


def family(command):
    """Its processes. Those of a warm command are the forks, and not their stand-ins."""
    parent = psutil.Process(command.pid)
    members = []
    for member in parent, *parent.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            members += family(psutil.Process(pid)) if (pid := fork_of(member.pid)) else [member]
    return members


def kill(processes, number=9):
    for member in processes:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(number)


def alive(member):
    with suppress(psutil.NoSuchProcess):
        return member.is_running() and member.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def metrics(folder):
    path = Path(folder, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def curve(folder, tag):
    return [(line["step"], line[tag]) for line in metrics(folder) if tag in line]


def weights(folder, name="last.pt", key="model"):
    return torch.load(Path(folder, name), weights_only=True)[key]


def assert_same_weights(one, other, tolerance=0.0):
    for key in "model", "ema":
        torch.testing.assert_close(
            weights(one, key=key), weights(other, key=key), rtol=0, atol=tolerance
        )


def rows(folder, name="predictions.csv"):
    with open(Path(folder, name), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def all_batches(*arguments):
    with loading(*arguments) as (*_, batches):
        return list(batches)


def assert_same_batches(ones, others, tolerance=0.0):
    for one, other in zip(ones, others, strict=True):
        assert torch.equal(one.targets.cpu(), other.targets.cpu())
        assert (one.images.cpu() - other.images.cpu()).abs().mean() <= tolerance


def reads():
    """The names that probes.counting_splits has logged since the last call."""
    names = Path("reads.txt").read_text().splitlines()
    Path("reads.txt").unlink()
    return names


def pair(batch):
    return batch.images, batch.targets
