"""mode=eval, predict and export."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from photos import MEAN, STD, make_folder, photo, pillow, save, validation_crop
from running import REPO, command, environment, refusal, rows, run, summary, weights

from models.small import SmallNet

CLASSES = ["ant", "bee", "cat"]
USE = "weights=run/last.pt", "loader.workers=0", "device=cpu"


@pytest.fixture
def chances(tiny):
    """Trains a model, and gives a function that runs it by hand."""
    model = SmallNet(3, 3)
    model.load_state_dict(weights(run(*tiny, "val_image_size=21", "max_steps=3")))
    return lambda path: model((validation_crop(pillow(path), 21)[None] - MEAN) / STD)[0].softmax(0)


def assert_predicts(found, root, chances):
    for row in found:
        confidence, number = chances(root / row["file"].removeprefix("'")).max(0)
        assert row["predicted"] == CLASSES[number]
        assert float(row["confidence"]) == pytest.approx(confidence.item(), abs=2e-3)


def test_eval_needs_only_val_and_reports_each_file_and_class(chances, photos):
    shutil.copytree(photos / "val", "only/val", ignore=shutil.ignore_patterns("bee"))
    Path("only/val/ant/001.jpg").write_text("damaged")
    arguments = *USE, "mode=eval", "data=folder", "data.root=only", "data.on_error=skip"
    found = rows(run(*arguments, "batch_size=2", run_dir="one"))
    assert [row["file"][4:] for row in found] == ["ant/000.jpg", "ant/003.jpg", "cat/002.jpg"]
    assert [row["target"] for row in found] == ["ant", "ant", "cat"]
    assert_predicts(found, Path("only"), chances)
    hits = [100 * (row["predicted"] == row["target"]) for row in found]
    assert [(r["class"], r["count"], float(r["top1"])) for r in rows("one", "per_class.csv")] == [
        ("ant", "2", sum(hits[:2]) / 2),
        ("cat", "1", hits[2]),
    ]
    result = summary("one")
    assert result["val"]["top1"] == pytest.approx(sum(hits) / 3) and len(result["skipped"]) == 1
    assert result["val"]["loss"] == pytest.approx(sum(float(row["loss"]) for row in found) / 3)

    command(*arguments, "nproc=3", "batch_size=3", "run_dir=three")
    assert [row["file"] for row in rows("three")] == [row["file"] for row in found]
    assert_predicts(rows("three"), Path("only"), chances)
    assert summary("three")["skipped"] == result["skipped"]


def test_eval_with_no_data_named_and_the_runs_own_gone_asks_for_some(tiny, photos):
    run(*tiny, f"data.root={shutil.copytree(photos, 'gone')}", "max_steps=1")
    shutil.rmtree("gone")
    assert "data=folder data.root=PATH" in refusal(*USE, "mode=eval", run_dir="scored")
    assert rows(run(*USE, "mode=eval", f"data.root={photos}", run_dir="scored"))


@pytest.mark.parametrize("loader", ["pinned", "gpu_preprocess", "resident", "auto"])
def test_predict_labels_any_folder(loader, device, chances):
    names = ['=1+1,"x".jpg', "b é.PNG", "deep/er/c.jpg"]
    for seed, name in enumerate(names):
        save(photo(seed), Path("new", name))
    Path("new/notes.txt").write_text("not an image")
    keys = f"loader={loader}", f"device={device}", "precision=fp32", "batch_size=2"
    found = rows(run(*USE, *keys, "mode=predict", "data.root=new", run_dir="labels"))
    assert [row["file"] for row in found] == ["'" + names[0], *names[1:]]
    assert list(found[0]) == ["file", "predicted", "confidence"]
    assert_predicts(found, Path("new"), chances)


def test_a_class_that_looks_like_a_formula_stays_text(tiny):
    root = f"data.root={make_folder(Path('odd'), 12, 2, ['+a', '@b'])}"
    run(*tiny, root, "max_steps=1")
    folder = run(*USE, "mode=eval", "data=folder", root, run_dir="scored")
    assert [row["class"] for row in rows(folder, "per_class.csv")] == ["'+a", "'@b"]
    assert all(row[key][0] == "'" for row in rows(folder) for key in ("target", "predicted"))


def test_regression_is_scored_predicted_and_exported():
    torch.manual_seed(0)
    images = torch.randn(4, 2, 10, 14)
    for split in "train", "val", "new":
        Path("data", split).mkdir(parents=True)
        for number, image in enumerate(images):
            target = {} if split == "new" else {"target": torch.tensor([-1.0, number])}
            torch.save({"image": image.clone(), **target}, f"data/{split}/{number}.pt")
    model = SmallNet(2, 2)
    keys = "data=tensors", "data.root=data", "batch_size=4", *USE[1:]
    model.load_state_dict(weights(run(*keys, "epochs=2")))
    scored = rows(run(*keys, *USE, "mode=eval", run_dir="scored"))
    assert [(row["target_0"], float(row["target_1"])) for row in scored][3] == ("-1.0", 3)
    for found in scored, rows(run(*keys, *USE, "mode=predict", "data.root=data/new", run_dir="p")):
        values = [[float(row[f"predicted_{k}"]) for k in (0, 1)] for row in found]
        torch.testing.assert_close(torch.tensor(values), model(images))
    program = torch.export.load(run(*USE, "mode=export", run_dir="out") / "model.pt2")
    torch.testing.assert_close(program.module()(images), model(images))
    about = json.loads(Path("out/model.json").read_text())
    assert (about["crop"], about["divide_by"], about["std"]) == ([10, 14], 1, [1, 1])
    assert "uint8 gray or RGB" in refusal(*keys, "augment.trivial=true", run_dir="other")


def test_the_manuals_snippet_runs_an_exported_model_without_feedline(tiny, photos):
    recipe = "model=resnet9", "model.width=4", "ema_decay=0.9", "val_image_size=24"
    encoder = "+augment.model={_target_:probes.to_features,validate:true}"
    run(*tiny, *recipe, encoder, "augment.interpolation=bicubic", "augment.mean=[0.3]")
    run("mode=export", "weights=run/last.pt", encoder, run_dir="EXPORT")
    Path("new").mkdir()
    shutil.copy(shutil.copy(photos / "val/ant/000.jpg", "photo.jpg"), "new")
    (row,) = rows(run(*USE, "mode=predict", "data.root=new", encoder, run_dir="labels"))
    (snippet,) = re.findall(
        r"```python\n(import json\n\nimport torch.*?)```",
        (REPO / "docs/models.md").read_text(),
        re.S,
    )
    script = f"import sys\nsys.modules['feedline'] = None\n{snippet}"
    name, confidence = subprocess.check_output(
        [sys.executable, "-c", script], text=True, env=environment(warm=True)
    ).split()
    assert name == row["predicted"]
    assert float(confidence) == pytest.approx(float(row["confidence"]), abs=1e-4)


@pytest.mark.parametrize(
    ("trained", "used", "expected"),
    [
        ("model._target_=probes.Noisy", "mode=export", "differs from the model"),
        ("model._target_=probes.Branches", "mode=export", "cannot trace"),
        ("augment=model augment.model.validate=true", "mode=export", "takes random draws"),
        ("", "mode=export weights=null", "mode=export needs weights="),
        ("", "mode=predict data.root=run", "has no image files"),
        ("", "mode=predict data.root=absent", "absent is not a folder"),
    ],
)
def test_what_cannot_be_done_is_explained(trained, used, expected, tiny):
    run(*tiny, "max_steps=1", *trained.split())
    assert expected in refusal(*USE, *trained.split(), *used.split(), run_dir="out")
    assert not Path("out/model.pt2").exists()
