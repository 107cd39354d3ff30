import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from photos import pillow
from running import (
    ONE_LEVEL,
    STRATEGIES,
    all_batches,
    assert_same_batches,
    loading,
    refusal,
    run,
    summary,
    weights,
)
from torchvision.transforms.functional import pil_to_tensor

from models.small import SmallNet

ARGUMENTS = "data=tensors", "data.root=data", "batch_size=4", "epochs=2", "device=cpu"
ARGUMENTS += ("loader.workers=0",)


def store(content, name):
    Path("data", name).parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, Path("data", name))


def fill(make, train=8, val=3):
    """`make(number)` gives a file's content. Returns the contents, by split."""
    torch.manual_seed(0)
    contents = {"train": [make(k) for k in range(train)], "val": [make(k) for k in range(val)]}
    for split, files in contents.items():
        for number, content in enumerate(files):
            store(content, f"{split}/{number:03}.pt")
    return contents


@pytest.mark.parametrize("loader", STRATEGIES)
def test_float_images_and_targets_arrive_unchanged(loader, device):
    saved = fill(lambda _: {"images": torch.randn(5, 12, 20), "targets": torch.randn(2)})
    chosen = f"loader={loader}", f"device={device}", "loader.workers=1", "epochs=4"
    with loading(*ARGUMENTS, *chosen) as (_, jobs, batches):
        for job, batch in zip(jobs, batches, strict=True):
            for key, got in ("images", batch.images), ("targets", batch.targets):
                expected = torch.stack([saved[job.split][index][key] for index in job.indices])
                assert torch.equal(got.cpu(), expected)


@pytest.mark.parametrize("loader", STRATEGIES)
def test_bare_tensors_give_the_batches_of_their_photos(loader, device, photos, tiny):
    for path in photos.rglob("*.jpg"):
        store(pil_to_tensor(pillow(path)), path.relative_to(photos).with_suffix(".pt"))
    chosen = (
        "data=tensors",
        "data.root=data",
        "augment=crop",
        f"loader={loader}",
        f"device={device}",
    )
    assert_same_batches(all_batches(*tiny, *chosen), all_batches(*tiny), ONE_LEVEL)


@pytest.mark.parametrize(
    ("wrap", "keys"),
    [
        (lambda image, label: (image, label), []),
        (lambda image, label: [image[0].half(), torch.tensor([label], dtype=torch.int8)], []),
        (lambda image, label: {"image": image.requires_grad_(), "target": label, "id": "a"}, []),
        (lambda image, label: {"x": image, "y": label}, ["data.image_key=x", "data.target_key=y"]),
    ],
)
def test_pairs_and_dicts_with_class_numbers(wrap, keys):
    fill(lambda k: wrap(torch.full((9, 1, 8, 8), float(k))[3], k % 3))  # a slice, saved whole
    with loading(*ARGUMENTS, *keys) as (dataset, jobs, batches):
        assert dataset.classes == ["0", "1", "2"]
        for job, batch in zip(jobs, batches, strict=True):
            assert batch.images.mean(dim=(1, 2, 3)).tolist() == job.indices.tolist()
            assert batch.targets.tolist() == (job.indices % 3).tolist()


def test_regression_on_512_px_images_learns(device):
    def example(_):
        level = torch.rand(())
        return {"images": level + 0.1 * torch.randn(1, 512, 512), "targets": level}

    val = fill(example, train=16, val=8)["val"]
    recipe = "model.width=4", "optim=adamw", "optim.lr=0.02", "epochs=12", "precision=fp32"
    scores = summary(run(*ARGUMENTS, *recipe, f"device={device}"))["val"]
    model = SmallNet(1, 1, width=4)
    model.load_state_dict(weights("run"))
    targets = torch.stack([file["targets"] for file in val])
    errors = model(torch.stack([file["images"] for file in val]))[:, 0].detach() - targets
    expected = {"loss": errors.square().mean(), "mae": errors.abs().mean(), "count": 8}
    assert scores == pytest.approx(
        {name: float(value) for name, value in expected.items()}, abs=1e-3
    )
    assert scores["loss"] < targets.var() / 2
    again = run(*ARGUMENTS, "mode=eval", "weights=run/last.pt", run_dir="eval")
    assert summary(again)["val"] == pytest.approx(scores, abs=1e-3)


def test_files_saved_from_a_gpu_load_in_a_worker(device):
    with patch("torch.serialization.location_tag", lambda _: "cuda:3"):
        fill(lambda k: (torch.full((1, 8, 8), float(k), device=device), 0.5))
    assert b"cuda:3" in Path("data/val/000.pt").read_bytes()
    *_, last = all_batches(*ARGUMENTS, "loader.workers=1", f"device={device}")
    assert last.images.mean(dim=(1, 2, 3)).tolist() == [0, 1, 2]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_pickled_objects_are_refused_and_never_run(tiny):
    fill(lambda _: (torch.zeros(1, 8, 8), 0.5))
    store((torch.zeros(1, 8, 8), MakesAFolder()), "train/003.pt")
    assert "003.pt: it is damaged, or holds objects" in refusal(*ARGUMENTS)
    assert "003.pt is damaged, or holds objects" in refusal(*tiny, "weights=data/train/003.pt")
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    "odd",
    [
        (torch.zeros(1, 8, 9), 0.5),
        (torch.zeros(2, 8, 8), 0.5),
        (torch.zeros(1, 8, 8, dtype=torch.uint8), 0.5),
        (torch.zeros(1, 8, 8), [0.5, 0.5]),
        (torch.zeros(1, 8, 8), 1),
    ],
)
def test_samples_that_cannot_be_batched_are_both_named(odd):
    fill(lambda _: (torch.zeros(1, 8, 8), 0.5))
    store(odd, "train/005.pt")
    message = refusal(*ARGUMENTS, "loader.workers=1", "data.on_error=skip")
    assert "train/005.pt has" in message and "train/000.pt has" in message


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"x": torch.zeros(1, 8, 8), "y": 1}, "data.image_key"),
        ((torch.zeros(8, 8, 3), 1), "permute"),
        ((torch.zeros(2, 3, 8, 8), 1), "not [C, H, W]"),
        ((torch.zeros(8, 8, dtype=torch.int16), 1), "torch.int16"),
        ((np.zeros((8, 8)), 1), "NumPy"),
        ((torch.zeros(8, 8), "cat"), "not a number"),
        ((torch.zeros(8, 8), float("nan")), "NaN"),
        ((torch.zeros(8, 8), -1), "its class is -1"),
        ((torch.zeros(8, 8), 10**9), "the limit is"),
        (torch.zeros(8, 8), "have no targets"),
    ],
)
def test_a_file_of_the_wrong_form_is_explained(content, expected):
    fill(lambda _: content)
    assert expected in refusal(*ARGUMENTS)
