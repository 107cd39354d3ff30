"""A checkpoint is data, knows what it was trained on, and is never written over by another job."""

import random
import shutil
import unicodedata
from pathlib import Path

import pytest
import torch
from photos import make_folder, photo, save
from running import assert_same_weights, refusal, rows, run, summary, weights
from test_releases import FORMAT_1
from test_resume import snapshot
from torchvision.transforms.functional import pil_to_tensor

from feedline.checkpoints import storage
from feedline.errors import UserError
from models.small import SmallNet

USE = "weights=run/last.pt", "loader.workers=0", "device=cpu", "data=folder"


def tamper(key, value):
    saved = torch.load("run/last.pt", weights_only=True)
    *groups, name = key.split(".")
    node = saved["config"]
    for group in groups:
        node = node[group]
    node[name] = value
    torch.save(saved, "run/last.pt")


MKDIR = {"_target_": "os.mkdir", "path": "executed"}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(
            (key, MKDIR)
            for key in ("augment.val", "augment.train", "augment.model", "model", "task")
        ),
        ("augment.val", {"_target_": "feedline.data.sources.demo.splits", "root": "executed"}),
        ("model.width", "${oc.env:HOME}"),
    ],
)
def test_a_checkpoint_cannot_choose_code(key, value, tiny):
    run(*tiny, "max_steps=1")
    tamper(key, value)
    for mode in "eval", "predict", "export":
        message = refusal(*tiny, f"mode={mode}", "weights=run/last.pt", run_dir="out")
        assert "run/last.pt" in message and key in message
    assert key in refusal()  # and so for continuing it as it was configured
    assert not Path("executed").exists()


@pytest.mark.parametrize("key", ["optim.lr", "data.max_side"])
def test_auto_takes_no_interpolation_from_a_run_that_has_begun(key, tiny):
    run(*tiny, "max_steps=1")
    tamper(key, "${oc.env:HOME}")
    assert "Nothing in a checkpoint is interpolated" in refusal(*tiny, f"{key}=auto")


def test_a_model_of_ones_own_is_named_by_the_command_or_by_a_config_dir(tiny):
    trained = summary(run(*tiny, "model._target_=probes.Heavy", "max_steps=1"))["val"]
    scoring = *tiny, "mode=eval", "weights=run/last.pt"
    fix = next(word for word in refusal(*scoring, run_dir="a").split() if word.startswith("++"))
    assert summary(run(*scoring, fix, run_dir="a"))["val"] == pytest.approx(trained)
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/heavy.yaml").write_text("_target_: probes.Heavy")
    assert summary(run(*scoring, "--config-dir=mine", run_dir="b"))["val"] == pytest.approx(trained)


def test_a_flipped_bit_is_refused_or_changes_nothing(tiny):
    path = run(*tiny, "max_steps=1", "model.width=2") / "last.pt"
    whole, expected, rng, refused = path.read_bytes(), storage.load(path), random.Random(0), 0
    for _ in range(150):
        spoilt = bytearray(whole)
        spoilt[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        path.write_bytes(spoilt)
        try:
            found = storage.load(path)
        except UserError as error:
            refused += "last.pt" in str(error)
        else:
            torch.testing.assert_close(found["model"], expected["model"], atol=0, rtol=0)
            assert found["config"] == expected["config"]
    assert refused > 75


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_bytes(b"PK")])
def test_without_a_good_last_nothing_is_overwritten_and_best_is_the_way_on(spoil, tiny):
    spoil(run(*tiny, "max_steps=2") / "last.pt")
    before = snapshot("run")
    assert "run/best.pt to " in refusal(*tiny)
    assert "holds a training run" in refusal(*tiny, "mode=eval", "weights=run/best.pt")
    assert snapshot("run") == before
    shutil.copy("run/best.pt", "run/last.pt")
    assert_same_weights(run(*tiny), run(*tiny, run_dir="unbroken"))


def test_a_job_replaces_only_its_own_results(tiny):
    run(*tiny, "max_steps=1")
    scoring = *tiny, "mode=eval", "weights=run/last.pt"
    run(*scoring, run_dir="out")
    before = snapshot(run(*scoring, run_dir="out"))
    del before["feedline.log"]  # each job adds its lines to that
    assert "another job's" in refusal(*scoring, "weights=run/best.pt", run_dir="out")
    assert "another job's" in refusal(*scoring, "mode=predict", run_dir="out")
    assert "other results" in refusal(*tiny, run_dir="out")
    assert snapshot(run(*scoring, "mode=export", run_dir="out")).items() > before.items()
    for name in "last.pt", "best.pt", "summary.json":
        Path("run", name).unlink()
    assert "other results" in refusal(*tiny)


def test_a_run_dir_alone_continues_as_configured(tiny):
    shutil.copy(run(*tiny, "max_steps=1", run_dir="first") / "last.pt", "start.pt")
    arguments = *tiny, "optim=adamw", "seed=3", "weights=start.pt", "augment.erase=0.5"
    unbroken = run(*arguments, "epochs=3", run_dir="unbroken")
    run(*arguments, "epochs=3", "max_steps=2")
    Path("start.pt").unlink()
    assert summary(run("max_steps=5", "loader=naive"))["steps"] == 5
    assert_same_weights(run(), unbroken)
    assert "seed was 3" in refusal("seed=4")
    smoothed = weights(run("epochs=4", "label_smoothing=0.3"), key="config")
    assert smoothed["task"]["label_smoothing"] == 0.3


def repaint(root, pattern):
    for number, path in enumerate(sorted(root.glob(pattern))):
        save(photo(500 + number), path)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda root: repaint(root, "train/*/*"), "48 of 48 train files tried have changed"),
        (lambda root: repaint(root, "val/*/*"), "val files tried have changed"),
        (lambda root: save(photo(0), root / "val/ant/new.jpg"), "there were 5 val samples"),
        (lambda root: (root / "train/bee/001.jpg").rename(root / "train/ant/999.jpg"), "labels"),
    ],
)
def test_other_data_is_noticed_and_a_new_path_is_not(change, expected, tiny, photos):
    run(*tiny, "max_steps=1")
    root = shutil.copytree(photos, Path("moved"))
    assert summary(run(*tiny, "data.root=moved", "max_steps=2"))["steps"] == 2
    change(root)
    assert expected in refusal(*tiny, "data.root=moved")


@pytest.mark.parametrize("optim", ["probes.Homemade", "torch.optim.NAdam", "torch.optim.Rprop"])
def test_any_optimiser_continues_exactly(optim, tiny):
    others = (f"~optim.{key}" for key in ("momentum", "nesterov", "weight_decay", "fused"))
    arguments = *tiny, f"optim._target_={optim}", "optim.lr=0.01", *others
    run(*arguments, "max_steps=3")
    assert_same_weights(run(*arguments), run(*arguments, run_dir="unbroken"))
    torch.manual_seed(0)
    same = [torch.equal(a, b) for a, b in zip(weights("run").values(), SmallNet(3, 3).parameters())]
    assert same[:2] == ["Homemade" in optim, False]  # its first group has a rate of 0


def files_scored(root, name, *more):
    return [
        row["file"]
        for row in rows(run(*USE, "mode=eval", f"data.root={root}", *more, run_dir=name))
    ]


def test_eval_scores_all_of_a_new_folder_and_only_the_holdout_of_its_own(tiny, capsys):
    classes = "abeille né", "bee", "éa"
    pool = make_folder(Path("pool"), 60, 0, classes) / "train"
    trained = summary(run(*tiny, f"data.root={pool}", "data.holdout=0.3"))["val"]
    held = files_scored(pool, "own")
    assert summary("own")["val"] == pytest.approx(trained) and len(held) == 18

    for path in list(shutil.copytree(pool, Path("mac")).iterdir()):
        path.rename(unicodedata.normalize("NFD", str(path)))
    again = run(*tiny, "data.root=mac", "data.holdout=0.3", run_dir="again")
    assert_same_weights("run", again)
    save(photo(99), Path("mac/bee/new.jpg"))
    assert [unicodedata.normalize("NFC", name) for name in files_scored("mac", "copy")] == held

    repaint(shutil.copytree(pool, Path("test")), "*/*")  # the same names, and other photos
    assert len(files_scored("test", "new")) == 60 and "flatter" not in capsys.readouterr().out


def test_scoring_the_training_folder_is_called_flattery(tiny, photos, capsys):
    run(*tiny, "max_steps=1")
    assert len(files_scored(photos / "train", "out")) == 48
    assert "these scores flatter it" in capsys.readouterr().out


def test_a_first_release_checkpoint_scores_all_of_a_new_folder():
    shutil.copytree(FORMAT_1 / "runs/finetune/stopped", "run")
    assert len(files_scored(FORMAT_1 / "photos/val", "out")) == 6


def test_whole_oblong_tensors_are_scored_as_trained():
    for split in "train", "val":
        for number in range(4):
            save(
                picture := photo(number, 24, 10),
                Path("files", split, "ab"[number % 2], f"{number}.png"),
            )
            Path("data", split, "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            torch.save(pil_to_tensor(picture), f"data/{split}/{'ab'[number % 2]}/{number}.pt")
    trained = summary(run(*USE[1:], "data=tensors", "data.root=data", "batch_size=4", "epochs=3"))
    files_scored("files", "out")
    assert summary("out")["val"] == pytest.approx(trained["val"])


def test_a_source_that_ignores_the_checkpoints_classes_is_refused(tiny):
    Path("classes.txt").write_text("cat\nbee\nant")
    run(*tiny, "max_steps=1", "data.classes=classes.txt")
    keys = "mode=eval", "weights=run/last.pt", "data._target_=probes.ignores_classes"
    assert "must have [cat, bee, ant]" in refusal(*tiny, *keys, run_dir="out")
