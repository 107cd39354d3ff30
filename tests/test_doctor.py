"""feedline doctor, on scripts whose faults and ceilings are known."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from photos import photo, save
from running import REPO, alive, family, finish, started, wait_until
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from feedline.doctor import examination, guard, report, seccomp, suggestions, timing
from feedline.doctor.__main__ import main
from feedline.errors import UserError

SCRIPT = REPO / "tests/slow_script.py"
BICUBIC = transforms.InterpolationMode.BICUBIC
TRUE_CEILING = 4 / 0.1
needs_a_quiet_machine = pytest.mark.skipif("QUIET" not in os.environ, reason="see make test-doctor")


def doctor(fault, status=0, launcher=(), script=SCRIPT):
    """Its output and its findings. It must leave no process behind."""
    seconds = "--seconds=1.5" if "QUIET" in os.environ else "--seconds=0.5"
    words = sys.executable, "-m", "feedline", "doctor", seconds, "--json=found.json", *launcher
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
    assert "slow_script.py:" in output and "finally block" not in output


@needs_a_quiet_machine
def test_a_healthy_script_gets_no_advice():
    output, found = doctor("healthy")
    assert found["of_ceiling"] > 0.9 and not found["advice"] and "not the problem" in output


@pytest.mark.parametrize(
    "launcher", [pytest.param("spawn", marks=needs_a_quiet_machine), "torchrun"]
)
def test_two_ranks_get_one_report_that_names_the_slower(launcher):
    two = "torchrun", "--standalone", "--nproc-per-node=2"
    output, found = doctor("ranks", launcher=two if launcher == "torchrun" else ())
    assert output.count("Your loop runs at") == 1 and "rank 1 waits longest" in output
    assert found["advice"][0]["cause"] == "slow_storage"


@pytest.mark.parametrize(
    ("words", "variable", "expected"),
    [
        (["--json=mine.py", "mine.py"], "UNUSED", "is not the doctor's"),
        (["mine.py"], "TORCHELASTIC_RUN_ID", "feedline doctor torchrun"),
    ],
)
def test_a_mistake_is_refused_before_the_script_runs(words, variable, expected, monkeypatch):
    Path("mine.py").write_text("open('ran', 'w')")
    monkeypatch.setenv(variable, "1")
    monkeypatch.setattr(sys, "argv", ["doctor", *words])
    with pytest.raises(SystemExit, match=expected):
        main()
    assert os.listdir() == ["mine.py"]


@needs_a_quiet_machine
def test_lightning_is_timed_and_leaves_no_checkpoint():
    pytest.importorskip("lightning")
    _, found = doctor("lightning")
    assert found["advice"][0]["cause"] == "slow_storage" and not list(Path().rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("no_loader", "had not trained on a torch DataLoader"),
        ("short", "too soon to be timed"),
        ("fails", "AssertionError: its own error"),
        ("new_iterators", "make the iterator once"),
    ],
)
def test_a_script_that_cannot_be_timed_is_explained(fault, expected):
    assert expected in doctor(fault, status=1)[0]


def test_the_loader_that_it_suggests_is_timed():
    output, found = doctor("folder")
    (change,) = [each for each in found["advice"] if each["cause"] == "feedline_loader"]
    assert change["measured"] and "feedline.Loader('set/train', 4, holdout=0" in output
    if "QUIET" in os.environ:  # a step of 0.1 s, in place of that and 0.2 s of loading
        assert change["gain"] == pytest.approx(3, rel=0.15)


@needs_a_quiet_machine
def test_a_script_that_fails_on_the_suggested_loader_still_gets_its_report():
    output, found = doctor("folder_of_lists")
    assert found["of_ceiling"] < 0.5 and "while the doctor tried feedline.Loader" in output
    assert "feedline.Loader('set/train', 4" in output


def test_a_script_with_a_feedline_loader_is_diagnosed():
    first = doctor("feedline_transform")[1]["advice"][0]
    assert first["cause"] == "slow_transform" and first["measured"]


@needs_a_quiet_machine
def test_a_healthy_script_with_a_feedline_loader_gets_no_advice():
    _, found = doctor("feedline_healthy")
    assert found["ceiling_samples_per_s"] == pytest.approx(TRUE_CEILING, rel=0.1)
    assert not found["advice"]


def lines_to_paste(transform, batch_size=4):
    """For a stock loader on a small folder. Also that loader's first batch."""
    for number in range(4):
        save(photo(number).resize((20, 12)), Path(f"set/train/{'ab'[number % 2]}/{number}.png"))
    loader = torch.utils.data.DataLoader(ImageFolder("set/train", transform), batch_size)
    batch = next(iter(loader))
    suggestion, _ = suggestions.for_image_folder(loader, batch, on_gpu=True)
    return [line.strip() for line in suggestion.words.split("\n")[1:]], batch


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
    (batch,) = torch.utils.data.DataLoader([{"x": torch.ones(2)}], num_workers=1)
    replay, images = examination.Replay(batch), batch.pop("x")
    assert next(iter(replay))["x"] is images
    with torch.inference_mode():  # as in Lightning's validation
        examination.Replay(torch.ones(2))
    images += 1
    assert [each["x"].add_(1).sum() for each, _ in zip(replay, range(2))] == [6, 6]


def test_a_step_takes_as_long_as_the_gpu_does_and_the_host_is_not_held_up(monkeypatch):
    """A made-up GPU needs 40 ms for each step that the host queues in 10."""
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
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.host))
    steps = []
    for _ in range(10):
        began = timing.Moment()
        clock.gpu, clock.host = clock.gpu + 0.04, clock.host + 0.01
        steps.append(timing.Step(0.002, 0.008, False, began, timing.Moment()))
    assert clock.host == pytest.approx(0.1)
    assert [timing.mean_seconds([step]) for step in steps] == pytest.approx([0.04] * 10)


def test_the_findings_follow_from_the_times_of_the_phases(monkeypatch, capsys):
    """Made-up steps on a made-up GPU, whose copies block and are from pageable memory."""
    copy = {"kind": "copy", "place": "a.py:7", "seconds": 0.08, "pinned": False, "blocking": True}
    moment, undone = timing.Moment(), []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(examination, "pin_memory", lambda batch: batch)
    monkeypatch.setattr(timing, "unblock", lambda: lambda: undone.append("unblock"))
    monkeypatch.setattr(
        timing,
        "time_transfers",
        lambda into: into.update(a=copy) or (lambda: undone.append("time")),
    )
    spent = {examination.stages.WAITING: 0.09, "the rest": 0.01}
    monkeypatch.setattr(examination.stages, "profile", lambda *_: (spent, 0))
    seconds = {"baseline": 0.4, "non_blocking": 0.08, "num_workers": 0.2}  # or else 0.1
    loader, found = torch.utils.data.DataLoader(torch.ones(40, 2), 4), report.Findings(done=True)
    phases = examination.examine(loader, examination.Replay(torch.ones(4, 2)), 1, found)
    phase = next(phases)
    with pytest.raises(StopIteration):
        while True:
            step = timing.Step(seconds.get(phase.name, 0.1) - 0.05, 0.05, False, moment, moment)
            phase = phases.send([step] * 8)
    report.print_summary(summary := report.summarise([found]))
    assert (summary["of_ceiling"], summary["samples_per_s"]) == pytest.approx((0.25, 10))
    gains = [(each["cause"], round(each["gain"], 2)) for each in summary["advice"]]
    assert gains == [("slow_storage", 3.08), ("too_few_workers", 2), ("pageable_memory", 1.25)]
    output = capsys.readouterr().out
    assert "10.00 ms  copying to the GPU, at a.py:7" in output and undone == ["time", "unblock"]
    assert "pass pin_memory=True, and copy with non_blocking=True at a.py:7." in output
    assert all((REPO / "docs" / page.split("#")[0]).exists() for page in report.LESSONS.values())


def contents(folder):
    """All that a user could notice about the files in it."""
    return {
        path: (
            path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns),
            path.lstat().st_mode,
        )
        for path in Path(folder).rglob("*")
    }


def guarded(*command):
    """Runs it in `work`. Old files must be whole even before the new ones are removed."""
    before, protection = contents("work"), guard.Guard(Path(tempfile.mkdtemp(dir=".")).absolute())
    script = protection.start(lambda: subprocess.Popen(command, cwd="work"))
    assert script.wait(100) == 0
    assert before.items() <= contents("work").items()
    protection.clean_up()
    assert contents("work") == before


@pytest.fixture
def work():
    for name in "best.pt", "last.pt", "log.txt", "old/1/model.pt", "old/2/model.pt":
        Path("work", name).parent.mkdir(parents=True, exist_ok=True)
        Path("work", name).write_text("three days of training")
    Path("work/latest").symlink_to("old/2")


WRITERS = """
import numpy as np, os, shutil, sqlite3, torch
from safetensors.torch import save_file

model = torch.nn.Linear(2, 2)
for name in "best.pt", os.path.abspath("last.pt"), "latest/model.pt", "old/../log.txt", "new.pt":
    torch.save(model.state_dict(), name)
    torch.jit.save(torch.jit.script(model), name)
    save_file(model.state_dict(), name)
    with open(name, "wb") as file:
        np.save(file, np.ones(9))
    np.memmap(name, mode="r+")[:] = 0
    os.truncate(name, 0)
    open(name, "w").close()
    sqlite3.connect(name).execute("create table losses (loss)")
    shutil.copy2(os.__file__, name)

torch.save(1, "best.tmp")
os.replace("best.tmp", "best.pt")
os.rename("last.pt", "previous.pt")
with open("last.pt", "x") as file:
    file.write("spoilt")
open("previous.pt", "w").close()
os.remove("previous.pt")
os.link("best.pt", "linked.pt")
torch.save(1, "linked.pt")

shutil.rmtree("old/1")
os.mkdir("old/1")
for name in "old/1", "old/3":
    os.makedirs("partial/inner")
    torch.save(5, "partial/inner/model.pt")
    os.rename("partial", name)
assert torch.load("old/3/inner/model.pt") == 5
os.remove("latest")
os.symlink("old/3", "latest")
"""


def test_files_survive_every_writer_and_none_is_added(work):
    guarded(sys.executable, "-c", WRITERS)


@pytest.mark.parametrize(
    "line",
    [
        "echo spoilt > best.pt; echo spoilt >> log.txt; echo new > new.pt; grep -q new new.pt",
        "rm -r ./*; mkdir old; touch best.pt; chmod 600 last.pt",
        "cp log.txt a; sed -i s/three/no/ a last.pt; mv a old; grep -q no old/a; mv old older",
        "tar cf best.pt old; gzip last.pt; ln -sfn old/1 latest; (cd old; : > 1/model.pt)",
        "mkdir a; touch a/best.pt; rm -r a; ln -s . a",  # a/best.pt is now the user's
    ],
)
def test_files_survive_other_programs(work, line):
    guarded("sh", "-ec", line)


def test_a_file_opened_for_update_has_its_content_unless_it_is_huge(work, monkeypatch, capsys):
    guarded(sys.executable, "-c", "assert open('log.txt', 'r+').read(5) == 'three'")
    monkeypatch.setattr(guard, "LARGEST_COPY", 5)
    guarded("sh", "-c", "! true 1<> best.pt")
    assert "best.pt is too large to copy" in capsys.readouterr().out


def test_what_another_program_writes_meanwhile_stays():
    protection = guard.Guard(Path(tempfile.mkdtemp(dir=".")).absolute())
    protection.start(lambda: subprocess.Popen(["mkdir", "-p", "runs/doctor"])).wait()
    Path("runs/real.pt").touch()
    protection.clean_up()
    assert os.listdir("runs") == ["real.pt"]


@pytest.mark.parametrize("ours", ["echo 1 > new.pt", "echo 1 > new.pt; rm new.pt", "! : < new.pt"])
@pytest.mark.parametrize("replaced", [False, True])
def test_another_jobs_file_stays_though_the_script_has_used_its_name(ours, replaced):
    protection = guard.Guard(Path(tempfile.mkdtemp(dir=".")).absolute())
    line = f"({ours}); mkdir ready; read go; echo spoilt > new.pt"
    script = protection.start(lambda: subprocess.Popen(["sh", "-c", line], stdin=subprocess.PIPE))
    wait_until(Path("ready").exists)
    (theirs := Path("their.tmp" if replaced else "new.pt")).write_text("three days of training")
    theirs.replace("new.pt")
    script.communicate(b"\n")
    protection.clean_up()
    assert Path("new.pt").read_text() == "three days of training" and not Path("ready").exists()


def test_an_open_file_keeps_its_mode_owner_and_attributes(work):
    before = os.stat("work/best.pt").st_ctime_ns  # which any of these would change
    calls = "os.chmod(f, 0o600); os.chown(f, os.getuid(), -1); os.setxattr(f, 'user.a', b'1')"
    files = "os.open('best.pt', os.O_RDONLY), 'best.pt'"
    guarded(sys.executable, "-c", f"import os\nfor f in {files}: {calls}")
    assert os.stat("work/best.pt").st_ctime_ns == before


def with_the_doctors_set_up(script):
    inject = Path(guard.__file__).with_name("inject")
    return "env", f"PYTHONPATH={inject}", sys.executable, "-B", "-c", script


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_database_that_was_there_takes_new_rows_and_stays_as_it_was(journal, work):
    script = """
import sqlite3
for count, name in enumerate(["runs.db", "file:runs.db?mode=rwc", "./runs.db"], 2):
    with sqlite3.connect(name, uri=True) as base:
        base.execute("insert into runs values (1)")
    assert base.execute("select count(*) from runs").fetchone() == (count,)
for _ in range(2):
    sqlite3.connect("new.db").executescript("create table if not exists a(b); vacuum")
"""
    with closing(sqlite3.connect("work/runs.db")) as base:  # open, so its rows are in runs.db-wal
        base.execute(f"pragma journal_mode={journal}")
        base.executescript("create table runs(loss); insert into runs values (0)")
        guarded(*with_the_doctors_set_up(script))


def test_a_signal_handler_interrupts_no_call(work):
    script = """
import os, signal, subprocess
signal.signal(signal.SIGCHLD, lambda *_: None)
children = [subprocess.Popen(["sleep", str(k / 100)]) for k in range(30)]
while any([child.poll() is None for child in children]):
    os.mkdir("a"), os.rename("a", "b"), os.rmdir("b")
"""
    guarded(*with_the_doctors_set_up(script))


def test_no_script_is_started_where_files_cannot_be_protected(monkeypatch):
    monkeypatch.setattr(seccomp.platform, "release", lambda: "4.18.0-553.el8")
    with pytest.raises(UserError, match="--unprotected"):
        guard.Guard(Path.cwd()).start(pytest.fail)


def test_a_script_that_saves_at_every_step_is_timed_and_leaves_nothing():
    Path("last.pt").write_text("three days of training")
    output, found = doctor("saves")
    assert 0 < found["of_ceiling"] <= 1 and "finally block" not in output
    assert sorted(os.listdir()) == ["found.json", "last.pt"]
    assert Path("last.pt").read_text() == "three days of training"


def test_an_interrupted_doctor_leaves_nothing():
    Path("mine.py").write_text("import time\nopen('new.pt', 'w')\ntime.sleep(100)\n")
    words, script = (sys.executable, "-m", "feedline.doctor"), Path("mine.py").absolute()
    with started(launcher=words, script=script) as running:
        wait_until(Path("new.pt").exists)
        running.send_signal(signal.SIGINT)
        finish(running, 130)
    assert os.listdir() == ["mine.py"]


@needs_a_quiet_machine
def test_a_short_validation_is_left_out_and_a_stream_gets_its_warning():
    output, found = doctor("stream")
    assert found["of_ceiling"] < 0.6  # it is 0.33, and over 0.7 if validation counts
    assert "get_worker_info()" in output


@pytest.mark.gpu
@needs_a_quiet_machine
@pytest.mark.parametrize("fault", ["healthy", "pageable_memory", "blocking_copy", "cuda_in_loader"])
def test_the_planted_cause_comes_first_on_a_gpu(fault):
    output, found = doctor(fault, script=SCRIPT.with_name("slow_gpu_script.py"))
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
        "    import slow_script\n"
        "    slow_script.train()\n"
        "main()\n"
    )
    _, found = doctor("+fault=slow_storage", script=Path("mine.py").absolute())
    assert found["advice"][0]["cause"] == "slow_storage"


@pytest.mark.gpu
def test_copies_and_waits_are_found_by_their_lines():
    stop = timing.time_transfers(found := {})
    moved = torch.ones(1000).cuda()
    moved.sum().item()
    stop()
    copy, wait = found.values()
    assert (copy["pinned"], copy["blocking"], wait["kind"]) == (False, True, "wait")
    assert copy["place"].startswith(__file__) and copy["place"] != wait["place"]
