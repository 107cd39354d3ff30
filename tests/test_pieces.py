"""launch, Loader, Checkpoints and Logger each work alone, and do only what their names say."""

import re
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from running import (
    REPO,
    assert_same_weights,
    command,
    curve,
    edited,
    family,
    kill,
    metrics,
    rows,
    run,
    started,
    summary,
    torchrun,
    wait_until,
    weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import feedline
from feedline.errors import UserError

MINIMAL = "examples/minimal.py"
CPU = torch.device("cpu")
TRAIN = (REPO / "train.py").read_text()


def assert_same_state(one, other):
    """All of both checkpoints, but for the timings and the folder's name."""
    for name in "last.pt", "best.pt":
        first, second = (torch.load(Path(folder, name)) for folder in (one, other))
        for key in "model", "optimizer":
            torch.testing.assert_close(first[key], second[key], rtol=0, atol=0)
        assert all(first[key] == second[key] for key in ("step", "scheduler", "record"))


def test_logging_less_often_or_not_at_all_changes_no_checkpoint(tiny):
    keys = *tiny, "epochs=10", "max_steps=30", "checkpoint_every=3"
    usual = run(*keys, run_dir="usual")
    rarely = edited("logger.add(step,", "step % 7 or logger.add(step,")
    assert weights(run(*keys, script=rarely), key="step") == 30
    assert [step for step, _ in curve("run", "train/loss")] == [7, 14, 21, 28]
    assert_same_state("run", usual)

    silent = edited(TRAIN, re.sub(r"(?m)^( +)logger\.\w+\(.*", r"\1pass", TRAIN))
    assert_same_state(run(*keys, script=silent, run_dir="silent"), usual)
    assert not metrics("silent")


@pytest.mark.parametrize("name", re.findall(r'(?m)^        "(\w+)": \S+,$', TRAIN))
def test_any_entry_may_have_another_name(name, tiny):
    keys, script = (*tiny, "ema_decay=0.9"), edited(f'"{name}": ', '"renamed": ')
    run(*keys, "max_steps=3", script=script)
    saved = torch.load(run(*keys, script=script) / "last.pt")
    usual = torch.load(run(*keys, run_dir="usual") / "last.pt")
    assert name not in saved and "renamed" in saved
    for key in "model", "ema":
        found = saved["renamed" if key == name else key]
        torch.testing.assert_close(found, usual[key], rtol=0, atol=0)


def two_players():
    torch.manual_seed(0)
    players = {"g": nn.Linear(2, 2), "d": nn.Linear(2, 1)}
    optimizers = {f"opt_{k}": torch.optim.Adam(each.parameters()) for k, each in players.items()}
    return players | optimizers | {"rounds": 0}


def play(state):
    state["d"](state["g"](torch.ones(2))).sum().backward()
    for name in "opt_g", "opt_d":
        state[name].step()
        state[name].zero_grad()
    state["rounds"] += 1


def test_checkpoints_alone_save_two_optimisers_and_touch_no_signal():
    handler, unbroken, stopped, resumed = (
        signal.getsignal(signal.SIGTERM),
        *(two_players() for _ in range(3)),
    )
    for state in unbroken, unbroken, stopped:
        play(state)
    checkpoints = feedline.Checkpoints("deep/folder", stopped, CPU)
    assert checkpoints.restore() == 0
    checkpoints.save(17, best=True)
    checkpoints = feedline.Checkpoints("deep/folder", resumed, CPU)
    assert checkpoints.restore() == 17
    play(resumed)
    with checkpoints.best():
        assert resumed["rounds"] == 1 and torch.equal(resumed["g"].weight, stopped["g"].weight)
    assert resumed["rounds"] == 2 and signal.getsignal(signal.SIGTERM) is handler
    for name in "g", "d", "opt_g", "opt_d":
        torch.testing.assert_close(
            resumed[name].state_dict(), unbroken[name].state_dict(), rtol=0, atol=0
        )
    assert sorted(path.name for path in Path("deep/folder").iterdir()) == ["best.pt", "last.pt"]


def test_a_logger_alone_averages_and_never_doubles_back():
    with feedline.Logger("logs", start=0, stop=6, steps_per_epoch=2) as logger:
        for step in range(1, 7):
            logger.add(step, {"loss": torch.tensor(step)}, lr=1 / step)
            if step % 2 == 0:
                logger.flush()
                logger.add_validation(step, {"top1": 0})
    with feedline.Logger("logs", start=4, stop=6, steps_per_epoch=2) as logger:
        logger.add_validation(4, {"top1": 50})
    assert metrics("logs") == [
        {"step": 2, "epoch": 0, "train/loss": 1.5, "train/lr": 0.5},
        {"step": 2, "epoch": 0, "val/top1": 0},
        {"step": 4, "epoch": 1, "train/loss": 3.5, "train/lr": 0.25},
        {"step": 4, "epoch": 1, "val/top1": 50},
    ]


def test_launch_runs_one_rank_here_and_checks_its_arguments():
    calls = []
    feedline.launch(lambda *given: calls.append(given), "a", nproc=1, device="cpu")
    assert calls == [("a", CPU)] and not dist.is_initialized()
    with pytest.raises(UserError, match="device=gpu"):
        feedline.launch(print, device="gpu")


def test_the_minimal_trainer_resumes_after_a_kill_under_spawn_as_torchrun_trains(photos):
    sizes = "--epochs=30", "--batch-size=6"
    alone = {"script": MINIMAL, "env": {"CUDA_VISIBLE_DEVICES": ""}}
    command(
        photos, "whole", *sizes, launcher=torchrun("--standalone", "--nproc-per-node=2"), **alone
    )
    with started(photos, "run", *sizes, "--nproc=2", warm=True, **alone) as job:
        wait_until(lambda: len(curve("run", "train/loss")) > 1)
        kill(family(job))
    assert 0 < weights("run", key="step") < 120
    command(photos, "run", *sizes, "--nproc=2", **alone)
    torch.testing.assert_close(weights("run"), weights("whole"), rtol=0, atol=0)
    assert metrics("run") == metrics("whole")
    points = EventAccumulator("run").Reload().Scalars("train/loss")
    assert [point.step for point in points] == list(range(4, 121, 4))


def test_the_pieces_need_no_hydra(photos):
    Path("check.py").write_text(
        "import runpy, sys\n"
        f"runpy.run_path('{REPO / MINIMAL}', run_name='__main__')\n"
        "assert not {'hydra', 'omegaconf', 'timm'} & sys.modules.keys()\n"
    )
    command(photos, "run", "--epochs=1", script=Path("check.py").absolute(), warm=False)


def test_an_edit_to_validate_reaches_the_test_score_and_the_other_modes(tiny, photos):
    Path("data").mkdir()
    for split, source in ("train", "train"), ("val", "val"), ("test", "val"):
        Path("data", split).symlink_to(photos / source)
    script = edited("scores.add(outputs, batch)", "scores.add(outputs * 0, batch)")
    keys = *tiny, "data.root=data"
    trained = summary(run(*keys, script=script))
    scored = run(*keys, "mode=eval", "weights=run/best.pt", script=script, run_dir="scored")
    losses = trained["val"]["loss"], trained["test"]["loss"], summary(scored)["val"]["loss"]
    assert losses == pytest.approx([torch.tensor(3).log().item()] * 3)
    labelled = run(*keys, "mode=predict", "weights=run/best.pt", script=script, run_dir="labelled")
    assert [float(row["confidence"]) for row in rows(labelled)] == pytest.approx([1 / 3] * 58)
    assert_same_weights("run", run(*keys, run_dir="usual"))


def test_only_the_call_that_makes_the_loaders_talks_to_other_ranks(tiny):
    """Rank 1 takes no batch until rank 0 has taken them all."""
    first = "    steps_per_epoch = len(train_loader)\n"
    alone = """
    for turn in 0, 1:
        if turn == dist.get_rank():
            assert len([*train_loader.batches(0, 8), *val_loader.batches()]) == 9
            print("took its batches")
        dist.barrier()
    return
"""
    script = edited(first, first + alone).__file__
    output = command(*tiny, "loader=cached", "nproc=2", script=script)
    assert output.count("took its batches") == 2


def test_a_script_for_a_distributed_sampler_scores_each_sample_once(photos):
    """As pytorch/examples' imagenet/main.py does, which scores by itself what a sampler drops."""
    seen = []
    for rank in 0, 1:
        options = {"image_size": 8, "workers": 0, "rank": rank, "world_size": 2}
        with feedline.Loader(photos, 2, split="val", **options) as loader:
            loader.sampler.set_epoch(3)
            seen += [label for _, labels in loader for label in labels.tolist()]
        assert len(loader.sampler) == len(torch.utils.data.DistributedSampler(range(5), 2, rank))
    assert sorted(seen) == loader.dataset.targets == [0, 0, 1, 1, 2]


def test_batches_follow_the_steps_through_the_epochs(photos):
    with feedline.Loader(photos, 12, image_size=8, workers=0) as loader:
        expected = [images for _ in range(3) for images, _ in loader]
        for found, wanted in (
            (loader.batches(3, 9), expected[3:9]),
            (loader.batches(5), expected[5:8]),
        ):
            torch.testing.assert_close([batch.images for batch in found], wanted, rtol=0, atol=0)


def test_a_checkpoint_gives_back_all_that_it_holds_or_refuses():
    state = two_players() | {"both": (kept := torch.ones(1), 2)}
    state["g"] = torch.compile(state["g"])
    checkpoints = feedline.Checkpoints("run", state, CPU)
    state["opt_g"].param_groups[0]["lr"] = 0.5
    checkpoints.save(torch.tensor(3).numpy()[()], best=True)
    state["opt_g"].param_groups[0]["lr"], kept[0] = 0.001, 7
    with checkpoints.best():
        assert state["opt_g"].param_groups[0]["lr"] == 0.5 and kept == 1
    assert state["opt_g"].param_groups[0]["lr"] == 0.001 and kept == 7
    assert checkpoints.restore() == 3 and list(weights("run", key="g")) == ["weight", "bias"]

    with pytest.raises(UserError, match='"both", which the state lacks'):
        feedline.Checkpoints("run", two_players(), CPU).restore()
    other = state | {"opt_d": torch.optim.SGD(state["d"].parameters())}
    with pytest.raises(UserError, match="opt_d was Adam, and is now SGD"):
        feedline.Checkpoints("run", other, CPU).restore()
    for about in {"format": "jpeg"}, {"data": Path()}:
        with pytest.raises(UserError, match="plain values"):
            feedline.Checkpoints("run", state, CPU, about)


def test_a_logger_loses_no_value_and_keeps_no_secret():
    with feedline.Logger("logs", start=0, stop=4, steps_per_epoch=4) as logger:
        reused = torch.zeros(())
        for step in 1, 2, 3:
            logger.add(step, {"loss": reused.add_(1)})
        logger.flush()
        logger.add(3, {"other": 5})
        logger.flush()
        logger.add(4, {"loss": 9})
        logger.add_hparams(4, {"hf_token": "not-to-be-saved"}, {})
    assert curve("logs", "train/loss") == [(3, 2), (4, 9)]
    assert curve("logs", "train/other") == [(3, 5)]
    assert not any(b"not-to-be-saved" in path.read_bytes() for path in Path("logs").iterdir())
