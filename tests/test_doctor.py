"""feedline doctor, on scripts whose faults and ceilings are known."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from photos import photo, save
from running import REPO, alive, family, finish, started, torchrun, wait_until
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

PATIENT = REPO / "tests/patient.py"
BICUBIC = transforms.InterpolationMode.BICUBIC
TRUE_CEILING = 4 / 0.1
needs_a_quiet_machine = pytest.mark.skipif("QUIET" not in os.environ, reason="see make test-doctor")


def doctor(fault, status=0, launcher=(sys.executable,), script=PATIENT):
    """Its output and its findings. It must leave no process behind."""
    words = *launcher, "-m", "feedline", "doctor", "--seconds=1.5", "--json=found.json"
    with started(fault, launcher=words, script=script) as running:
        everyone = set()
        while running.poll() is None:
            with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
                everyone.update(family(running))
                running.wait(0.3)
        output = finish(running, status)
    wait_until(lambda: not any(map(alive, everyone)), 5)
    return output, json.loads(Path("found.json").read_text()) if not status else None


@needs_a_quiet_machine
@pytest.mark.parametrize(
    "fault",
    [
        "slow_storage",
        "large_photos",
        "model_in_workers",
        "slow_transform",
        "slow_collate",
        "restarting_workers",
        "too_few_workers",
        "too_many_workers",
    ],
)
def test_the_planted_cause_comes_first(fault):
    output, found = doctor(fault)
    assert found["advice"][0]["cause"] == fault, output
    assert found["ceiling_samples_per_s"] == pytest.approx(TRUE_CEILING, rel=0.1)
    assert found["advice"][0]["measured"] == fault.startswith("too_")
    assert "patient.py:" in output and not Path("finally").exists()


@needs_a_quiet_machine
def test_a_healthy_script_gets_no_advice():
    output, found = doctor("healthy")
    assert found["of_ceiling"] > 0.9 and not found["advice"] and "not the problem" in output


@pytest.mark.parametrize(
    "launcher", [pytest.param("spawn", marks=needs_a_quiet_machine), "torchrun"]
)
def test_two_ranks_get_one_report_that_names_the_slower(launcher):
    two = torchrun("--standalone", "--nproc-per-node=2")
    output, found = doctor("ranks", launcher=two if launcher == "torchrun" else (sys.executable,))
    assert output.count("Your loop runs at") == 1 and "rank 1 waits longest" in output
    assert found["advice"][0]["cause"] == "slow_storage"


@pytest.mark.parametrize(("removed", "ending"), [(True, 0), (True, 1), (False, 3)])
def test_a_later_ranks_doctor_fails_only_for_its_own_script(removed, ending):
    """The first rank's doctor removes their folder when it has finished, which may be sooner."""
    Path("mine.py").write_text(
        "import json, os, shutil, sys\n"
        f"if {removed}: shutil.rmtree(json.loads(os.environ['FEEDLINE_DOCTOR'])['folder'])\n"
        f"sys.exit({ending})\n"
    )
    env = {"LOCAL_RANK": "1", "TORCHELASTIC_RUN_ID": "test", "TMPDIR": os.getcwd()}
    words = sys.executable, "-m", "feedline.doctor"
    with started(launcher=words, script=Path("mine.py").absolute(), env=env) as running:
        output = finish(running, 0 if removed else 1)
    assert output == "" if removed else "failed with status 3" in output


@needs_a_quiet_machine
def test_lightning_is_ended_before_its_checkpoint():
    pytest.importorskip("lightning")
    _, found = doctor("lightning")
    assert found["advice"][0]["cause"] == "slow_storage" and not list(Path().rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("no_loader", "had not used a torch DataLoader"),
        ("short", "too soon to be timed"),
        ("fails", "AssertionError: its own error"),
        ("saves", "saves too often"),
        ("new_iterators", "make the iterator once"),
        ("feedline_loader", "train from feedline.Loader"),
    ],
)
def test_a_script_that_cannot_be_timed_is_explained(fault, expected):
    assert expected in doctor(fault, status=1)[0]
    assert fault != "saves" or torch.load("checkpoint.pt") is False  # not of a replayed batch


def lines_to_paste(transform, batch_size=4):
    """For a stock loader on a small folder. Also that loader's first batch."""
    from feedline.doctor import stages

    for number in range(4):
        save(photo(number).resize((20, 12)), Path(f"set/train/{'ab'[number % 2]}/{number}.png"))
    loader = torch.utils.data.DataLoader(ImageFolder("set/train", transform), batch_size)
    batch = next(iter(loader))
    return [
        line.strip() for line in stages.describe(loader, batch)["replacement"].split("\n")
    ], batch


@pytest.mark.parametrize(
    "steps",
    [
        [transforms.ToTensor()],
        [transforms.ToTensor(), transforms.Normalize([0.5], [0.25])],
        [v2.ToImage(), v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32, scale=True)],
        [v2.RandomResizedCrop((6, 10), (1, 1), (5 / 3, 5 / 3), BICUBIC), transforms.ToTensor()],
    ],
)
def test_the_lines_to_paste_give_the_scripts_own_batches(steps):
    lines, (images, targets) = lines_to_paste(transforms.Compose(steps))
    exec("\n".join(lines), pasted := {})  # which also shows that there is no warning among them
    with pasted["loader"] as loader:
        ((ours, labels),) = loader
    nearest = torch.cdist(ours.cpu().flatten(1), images.flatten(1)).argmin(1)  # it shuffles
    assert sorted(nearest.tolist()) == [0, 1, 2, 3] and labels.tolist() == targets[nearest].tolist()
    torch.testing.assert_close(ours.cpu(), images[nearest], atol=0.02, rtol=0)


def test_the_lines_to_paste_name_what_they_leave_out():
    usual = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    usual += [
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    lines, _ = lines_to_paste(transforms.Compose([transforms.ColorJitter(0.1), *usual, torch.abs]))
    assert lines[-2] == "loader = feedline.Loader('set/train', 4, holdout=0)"
    assert "leaves out ColorJitter, abs." in lines[-1]


def test_a_replay_copies_a_batch_only_if_the_script_changes_it():
    from feedline.doctor.replay import Replay

    (batch,) = torch.utils.data.DataLoader([{"x": torch.ones(2)}], num_workers=1)
    replay, images = Replay(batch), batch.pop("x")
    assert next(iter(replay))["x"] is images
    with torch.inference_mode():  # as in Lightning's validation
        Replay(torch.ones(2))
    images += 1
    assert [each["x"].add_(1).sum() for each, _ in zip(replay, range(2))] == [6, 6]


def test_a_step_takes_as_long_as_the_gpu_does_and_the_host_is_not_held_up(monkeypatch):
    """A made-up GPU needs 40 ms for each step that the host queues in 10."""
    from feedline.doctor import steps

    clock = SimpleNamespace(host=0.0, gpu=0.0)

    class Event:
        device = 0

        def __init__(self, enable_timing):
            pass

        def record(self):
            self.at = max(clock.host, clock.gpu)

        def query(self):
            return self.at <= clock.host

        def synchronize(self):
            clock.host = max(clock.host, self.at)

        def elapsed_time(self, later):
            return 1000 * (later.at - self.at)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(steps, "time", SimpleNamespace(perf_counter=lambda: clock.host))
    timed = steps.Steps()
    for place in range(10):
        began = steps.Mark()
        clock.gpu, clock.host = clock.gpu + 0.04, clock.host + 0.01
        timed.add((0.002, 0.008, place), began)
    assert clock.host == pytest.approx(0.1) and len(timed.ended) == 2
    timed.collect(wait=True)
    assert [wait + rest for wait, rest, _ in timed.ended] == pytest.approx([0.04] * 10)


SAVING = """
import multiprocessing, os, sys, torch
from pathlib import Path
from feedline.doctor.guard import Guard

def remove():
    os.remove(Path("dev/last.pt").absolute())

def late_import():
    from safetensors.torch import save_file
    save_file({"w": torch.ones(1)}, "dev/last.pt")

def through_a_file():
    with open("dev/last.pt", "wb") as file:
        torch.save(1, file)

(guard := Guard(Path("marks").absolute())).install()
torch.save(torch.ones(1), "real.pt")
guard.forbid_saving(lambda: os._exit(7))
open("/dev/null", "w"), open("loss.csv", "w"), print("went on", flush=True)
if sys.argv[1] == "in_a_child":
    (child := multiprocessing.get_context("fork").Process(target=through_a_file)).start()
    child.join()
else:
    globals()[sys.argv[1]]()
"""


@pytest.mark.parametrize("way", ["remove", "late_import", "in_a_child"])
def test_a_checkpoint_is_kept_however_the_script_saves(way):
    Path("dev").mkdir(), Path("marks").mkdir()
    Path("dev/last.pt").write_text("good")
    with open("out.txt", "w") as out:
        status = subprocess.call([sys.executable, "-c", SAVING, way], stdout=out, timeout=100)
    shutil.rmtree("marks")  # which ends a child that waits
    assert (status, Path("out.txt").read_text()) == (7, "went on\n")
    assert Path("dev/last.pt").read_text() == "good" and torch.load("real.pt") == 1


@needs_a_quiet_machine
def test_a_short_validation_is_left_out_and_a_stream_gets_its_warning():
    output, found = doctor("stream")
    assert found["of_ceiling"] < 0.6  # it is 0.33, and over 0.7 if validation counts
    assert "get_worker_info()" in output


@pytest.mark.gpu
@needs_a_quiet_machine
@pytest.mark.parametrize("fault", ["healthy", "pageable_memory", "blocking_copy", "cuda_in_loader"])
def test_the_planted_cause_comes_first_on_a_gpu(fault):
    output, found = doctor(fault, script=PATIENT.with_name("gpu_patient.py"))
    causes = [change["cause"] for change in found["advice"]]
    assert causes[:1] == ([] if fault == "healthy" else [fault]), output
    blocked = fault in ("pageable_memory", "blocking_copy")  # then the host's half step adds to it
    step = 0.06 if blocked else 0.04
    assert found["ceiling_samples_per_s"] == pytest.approx(16 / step, rel=0.1), output
    assert not blocked or found["advice"][0]["gain"] == pytest.approx(1.5, rel=0.1), output


@needs_a_quiet_machine
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra 1.3's own main() fails there")
def test_a_hydra_script_gets_its_own_arguments():
    Path("mine.py").write_text(
        "import sys, hydra\n"
        "@hydra.main(version_base='1.1', config_path=None)  # which changes the working folder\n"
        "def main(cfg):\n"
        "    sys.argv[1] = cfg.fault\n"
        "    import patient\n"
        "    patient.train()\n"
        "main()\n"
    )
    _, found = doctor("+fault=slow_storage", script=Path("mine.py").absolute())
    assert found["advice"][0]["cause"] == "slow_storage"


@pytest.mark.gpu
def test_copies_and_waits_are_found_by_their_lines():
    from feedline.doctor import transfers

    stop = transfers.time_them(found := {})
    moved = torch.ones(1000).cuda()
    moved.sum().item()
    stop()
    copy, wait = found.values()
    assert (copy["pinned"], copy["blocking"], wait["kind"]) == (False, True, "wait")
    assert copy["place"].startswith(__file__) and copy["place"] != wait["place"]
