"""Stopping and continuing. KILLS=50 runs the SIGKILL test at full length: see `make test-kills`."""

import gc
import os
import random
import resource
import signal
import socket
import time
from pathlib import Path

import pytest
import torch
from photos import make_folder
from running import (
    COUNTING,
    EVERY_AUGMENT,
    alive,
    assert_same_weights,
    command,
    curve,
    family,
    finish,
    kill,
    metrics,
    reads,
    refusal,
    run,
    started,
    summary,
    torchrun,
    wait_until,
)
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

SLOW = "model._target_=probes.Slow"


def saved_step(folder):
    path = Path(folder, "last.pt")
    return torch.load(path, weights_only=True)["step"] if path.exists() else 0


def snapshot(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    "recipe",
    [
        "model.dropout=0.3 augment=model",
        "model=timm model.name=test_resnet optim=adamw",
        f"model=resnet9 model.width=4 ema_decay=0.5 decay_norms_and_biases=false {EVERY_AUGMENT}",
        "experiment=imagenet_v2 model.name=test_resnet loader=pinned val_image_size=24 "
        "optim.lr=0.01",
        "precision=fp16 accumulate=2 clip_grad=1",
    ],
)
def test_a_run_continues_bit_for_bit(recipe, device, tiny):
    arguments = *tiny, *recipe.split(), f"device={device}", "deterministic=true", "loader=pinned"
    unbroken = run(*arguments, run_dir="unbroken")
    run(*arguments, "max_steps=3")
    run(*arguments, "max_steps=4", "loader=prefetch", "loader.workers=2")
    run(*arguments, "loader=cached" if device == "cpu" else "loader=device_collate")
    assert_same_weights("run", unbroken)
    for tag in "train/loss", "train/lr":
        assert curve("run", tag) == curve(unbroken, tag)
    assert summary("run")["val"] == summary(unbroken)["val"]


def test_other_ranks_see_each_remaining_sample_once(tiny):
    arguments = *tiny, COUNTING, "epochs=1", "loader.workers=1"
    run(*arguments, run_dir="unbroken")
    order = [name for name in reads() if "/train/" in name]
    run(*arguments, "max_steps=1")
    reads()
    command(*arguments, "nproc=3", "run_dir=run")
    seen = [name for name in reads() if "/train/" in name]
    assert sorted(seen) == sorted(order[12:])
    assert_same_weights("run", "unbroken", 1e-5)


def test_a_finished_run_says_so_and_stays_as_it_is(tiny, capsys):
    before = snapshot(run(*tiny))
    assert snapshot(run(*tiny)) == before
    assert "This run is finished" in capsys.readouterr().out
    Path("run/summary.json").unlink()  # as if killed just after the last checkpoint
    assert snapshot(run(*tiny)) == before


def test_no_curve_doubles_back(tiny):
    early = (run(*tiny, "max_steps=3") / "last.pt").read_bytes()
    run(*tiny, "max_steps=6")
    Path("run/last.pt").write_bytes(early)
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 7, "ep')
    time.sleep(1)  # TensorBoard orders event files by the second in their names
    run(*tiny)
    assert [step for step, _ in curve("run", "train/loss")] == list(range(1, 9))
    board = EventAccumulator("run", {"tensors": 0}).Reload()
    for tag in "train/loss", "val/top1":
        assert [event.step for event in board.Tensors(tag)] == [s for s, _ in curve("run", tag)]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("model=resnet18", "model._target_ was"),
        ("model.width=8", "model.width was 16, and is now 8"),
        ("seed=1", "seed was 0, and is now 1"),
        ("batch_size=6", "batch_size was 12, and is now 6"),
        ("data.classes=classes.txt", "classes differ: they are in another order"),
        ("augment=model", "augment.model was None, and is now set"),
        ("augment.mixup=1", "augment.mixup was 0.0, and is now 1"),
        ("decay_norms_and_biases=false", "decay_norms_and_biases was True"),
        ("optim=adamw", "optim._target_ was"),
        ("mode=eval weights=run/last.pt", "holds a training run"),
    ],
)
def test_a_folder_with_another_run_is_refused_untouched(change, expected, tiny):
    Path("classes.txt").write_text("cat\nbee\nant")
    before = snapshot(run(*tiny, "max_steps=2"))
    assert expected in refusal(*tiny, *change.split())
    assert snapshot("run") == before


def test_a_damaged_checkpoint_is_never_a_fresh_start(tiny):
    path = run(*tiny, "max_steps=2") / "last.pt"
    path.write_bytes(path.read_bytes()[:5000])
    assert "last.pt is damaged" in refusal(*tiny)


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tiny):
    arguments = "model._target_=probes.NanFromCall", "+model.call=6", "log_every=50"
    assert "loss became NaN or infinite by step 6" in refusal(
        *tiny, *arguments, "checkpoint_every=2"
    )
    assert_same_weights("run", run(*tiny, "max_steps=4", run_dir="good"))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_failed_write_leaves_the_previous_checkpoint_whole(tiny):
    before = snapshot(run(*tiny, "max_steps=2"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # fails as a full disk does
    try:
        message = refusal(*tiny)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    gc.collect()  # freeing what the error held on to must not print a second one
    assert "Cannot write" in message and not list(Path("run").glob(".*.partial"))
    assert all(snapshot("run")[name] == before[name] for name in ("last.pt", "best.pt"))
    assert_same_weights(run(*tiny), run(*tiny, run_dir="unbroken"))


@pytest.mark.parametrize(
    ("number", "launcher", "ranks"),
    [(signal.SIGINT, None, 2), (signal.SIGTERM, None, 1), (signal.SIGTERM, "torchrun", 2)],
)
def test_a_signal_to_every_process_saves_and_stops(number, launcher, ranks, tiny):
    arguments = *tiny, "epochs=9999", SLOW, f"nproc={ranks}", "loader.workers=1", "run_dir=run"
    options = {"launcher": torchrun("--standalone", "--nproc-per-node=2")} if launcher else {}
    with started(*arguments, warm=not launcher, **options) as running:
        wait_until(lambda: len(metrics("run")) >= 2)
        assert "Another run is using" in refusal(*arguments, "nproc=1")
        kill(everyone := family(running), number)
        output = running.communicate(timeout=30)[0]
    wait_until(lambda: not any(map(alive, everyone)), 10)
    step = saved_step("run")
    assert f"Stopped at step {step}." in output and curve("run", "train/loss")[-1][0] == step
    assert launcher or (running.returncode == 128 + number and "Traceback" not in output)
    further = *arguments, "nproc=1", f"max_steps={step + 1}"
    assert_same_weights(run(*further), run(*further, "run_dir=unbroken", run_dir="unbroken"), 1e-4)


def test_a_validation_that_a_signal_cut_short_is_done_on_resuming(tiny):
    arguments = *tiny, SLOW, "batch_size=1", "max_steps=1", "nproc=1", "run_dir=run"
    with started(*arguments, warm=True) as running:
        wait_until(Path("validating").exists)
        running.terminate()
        finish(running, 143)
    assert saved_step("run") == 1 and not curve("run", "val/loss")
    assert summary(run(*arguments))["val"]["count"] == 5
    assert Path("run/best.pt").exists()


def test_ranks_with_no_part_in_a_resumed_validation_hold_up_no_other(tiny):
    root = make_folder(Path("one").absolute(), train=24, val=1)
    arguments = *tiny, f"data.root={root}", "nproc=2", "run_dir=run", "loader=cached"
    command(*arguments, "max_steps=2")
    saved = torch.load("run/last.pt")
    saved["record"]["val_step"] = 0
    torch.save(saved, "run/last.pt")
    command(*arguments, "stall_timeout=20")
    assert summary("run")["steps"] == 4


def test_sigkills_at_random_moments_lose_nothing(tiny):
    kills, rng = int(os.environ.get("KILLS", "4")), random.Random(0)
    recipe = "model._target_=probes.Heavy", "model.dropout=0.2", "checkpoint_every=3", "nproc=1"
    arguments = *tiny, *recipe, f"epochs={5 * kills}", "loader.workers=1"
    torn = 0
    for number in range(kills):
        logged = max((line["step"] for line in metrics("run")), default=0)
        before = saved_step("run")
        with started(*arguments, "run_dir=run") as running:
            if number % 10 == 3:  # while it starts
                time.sleep(rng.uniform(0, 5))
            else:
                goal = logged + rng.randint(1, 4)
                wait_until(lambda goal=goal: any(line["step"] >= goal for line in metrics("run")))
                if number % 2 == 0:  # during a save
                    wait_until(lambda: list(Path("run").glob(".*.pt.partial")))
                else:
                    time.sleep(rng.uniform(0, 0.05))
            os.killpg(running.pid, signal.SIGKILL)
            output = finish(running, -signal.SIGKILL)
        assert saved_step("run") >= before
        assert not before or number % 10 == 3 or f"Continuing from step {before}." in output
        for partial in Path("run").glob(".*.pt.partial"):
            torn += 1
            if number < kills - 2:  # so that the next one is told apart; the last is left lying
                partial.unlink()
    print(f"{kills} kills, {torn} of them during a save")
    assert torn
    assert_same_weights(run(*arguments), run(*arguments, run_dir="unbroken"))
    assert curve("run", "train/loss") == curve("unbroken", "train/loss")


def test_two_nodes_match_one_also_after_a_rank_is_killed(tiny):
    arguments = *tiny, SLOW, "model.dropout=0.2", "epochs=4", "checkpoint_every=3", "loader=cached"
    command(*arguments, "nproc=4", "run_dir=one")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    agent = torchrun(
        "--nnodes=2",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--local-addr=127.0.0.1",
        "--max-restarts=3",
    )
    arguments = *arguments, "run_dir=two"
    with (
        started(*arguments, launcher=agent, warm=True) as first,
        started(*arguments, launcher=agent, warm=True) as second,
    ):
        wait_until(lambda: len(curve("two", "train/loss")) >= 5)
        kill(family(second)[-1:])
        output = finish(first) + finish(second)
    assert "Continuing from step" in output
    assert summary("two")["world_size"] == 4
    assert_same_weights("one", "two")
    assert summary("one")["val"] == summary("two")["val"]
