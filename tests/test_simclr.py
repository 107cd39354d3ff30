"""experiment=simclr: its loss, its score, and data that has no labels."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from photos import make_folder
from running import (
    all_batches,
    assemble,
    assert_same_weights,
    command,
    curve,
    refusal,
    rows,
    run,
    summary,
    weights,
)
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import feedline
import pack
from feedline.errors import UserError


@pytest.fixture
def simclr(tiny):
    make_folder(Path("photos"), 24, 20)
    own = "model=small", "task.neighbours=1", "task.temperature=0.2"
    return "experiment=simclr", *tiny, "data.root=photos", *own


def test_simclr_has_the_papers_loss(simclr):
    simclr += "augment.views=2", "task.decorrelation=0"
    parts, batch = assemble(*simclr), all_batches(*simclr)[0]
    points = F.normalize(parts.task.project(parts.network(torch.cat(batch["image"]))))
    likeness, expected = (points @ points.T / 0.2).exp(), 0
    for i in range(24):
        others = likeness[i].sum() - likeness[i, i]
        expected -= (likeness[i, (i + 12) % 24] / others).log().item() / 24
    assert curve(run(*simclr, "max_steps=1"), "train/loss") == [(1, pytest.approx(expected, 1e-4))]


def test_simclr_takes_every_other_view_of_an_image_as_a_partner(simclr):
    keys = *simclr, "augment.views=[{},{count:2,image_size:8}]", "task.decorrelation=3"
    parts, batch = assemble(*keys), all_batches(*keys)[0]
    embeddings = torch.cat([parts.network(view) for view in batch.images])
    points, losses = F.normalize(parts.task.project(embeddings)), []
    for one, other in itertools.permutations(range(36), 2):
        if one % 12 == other % 12:
            odds = (points @ points[one] / 0.2).exp()
            losses.append(-(odds[other] / (odds.sum() - odds[one])).log().item())
    cosines = F.cosine_similarity(embeddings[:, None], embeddings[None], dim=2)
    expected = np.mean(losses) + 3 * cosines.square().mean().item()
    assert parts.task.step(parts.network, batch)["loss"].item() == pytest.approx(expected, 1e-4)


def test_simclr_resumes_and_scores_alike_on_two_ranks_and_writes_embeddings(simclr):
    keys = *simclr, "epochs=3"
    run(*keys, "max_steps=3")
    assert_same_weights(run(*keys, "report=true"), run(*keys, run_dir="unbroken"))
    command(*keys, "nproc=2", "run_dir=two")
    assert_same_weights("run", "two", 1e-5)
    assert summary("two")["val"] == pytest.approx(summary("run")["val"], abs=1e-4)

    use = "mode=predict", "weights=run/last.pt", "loader.workers=0", "device=cpu"
    labels = [row["file"][:3] for row in rows(run(*use, "data.root=photos/val", run_dir="out"))]
    nearest = KNeighborsClassifier(1, metric="cosine")
    hits = cross_val_score(
        nearest, np.load("out/embeddings.npy").astype(float), labels, cv=LeaveOneOut()
    )
    assert summary("run")["val"]["knn"] == pytest.approx(100 * hits.mean())
    run(*use, "data.root=photos/val", "predict.embeddings=true", run_dir="asked")
    assert np.array_equal(np.load("asked/embeddings.npy"), np.load("out/embeddings.npy"))


@pytest.mark.parametrize(("size", "scored"), [("24", 32), ("[12,18]", [16, 24])])
def test_simclrs_validation_size_follows_image_size(size, scored, simclr):
    run(*simclr, f"image_size={size}", "max_steps=1")
    assert weights(run("max_steps=2"), key="config")["val_image_size"] == scored
    again = run("mode=eval", "weights=run/last.pt", "device=cpu", run_dir="again")
    assert summary(again)["val"] == pytest.approx(summary("run")["val"])


def test_a_flat_folder_of_unlabelled_photos_trains(simclr):
    folder = run(
        *simclr, "data.root=photos/train/ant", "batch_size=4", "data.holdout=0.3", "report=true"
    )
    assert (
        summary(folder)["val"].keys() == {"loss", "count"} and summary(folder)["best"]["step"] == 2
    )
    scored = run("mode=eval", "weights=run/best.pt", "data.root=photos", run_dir="scored")
    assert summary(scored)["val"]["count"] == 20 and "knn" in summary(scored)["val"]


def test_what_needs_labels_is_refused_without_them(simclr):
    keys = *simclr, "data.root=photos/train/ant", "batch_size=4", "data.holdout=0.3"
    assert "balance needs a class" in refusal(*keys, "balance=sampling")
    assert "monitor=loss" in refusal(*keys, "patience=1")
    assert "one class each" in refusal("data.root=photos/train/ant", "out=a", script=pack)
    assert summary(run(*keys, "patience=1", "monitor=loss"))["best"]["monitor"] == "loss"
    with pytest.raises(UserError, match="embedding, use mode=predict"):
        feedline.load("run/best.pt")(next(Path("photos/val/ant").iterdir()))


def test_photos_in_a_single_subfolder_get_no_knn_score(simclr):
    shutil.copytree("photos/train/ant", "one/images")
    folder = run(*simclr, "data.root=one", "batch_size=4", "data.holdout=0.3", "max_steps=1")
    assert summary(folder)["val"].keys() == {"loss", "count"}


@pytest.mark.parametrize(("views", "count"), [("simclr_small", 4), ("simclr", 2), ("dino", 10)])
def test_the_recipe_takes_another_set_of_views(views, count, simclr):
    assert len(assemble(*simclr, f"augment={views}").dataset.train_views) == count
