"""Named fields and several views, under every loader."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from running import (
    STRATEGIES,
    all_batches,
    assemble,
    assert_same_weights,
    curve,
    loading,
    refusal,
    run,
)
from torch.utils.data import default_collate
from torchvision.transforms.v2 import functional as reference

import feedline
from feedline.data.augment import colour, colour_kernels
from feedline.data.batch import Batch
from feedline.data.sources import tensors
from feedline.data.sources.folder import splits
from feedline.tasks.classification import Classification


class Extended:
    """A source of the user's own, made from another by a function of the image and its index."""

    def __init__(self, files, make):
        self.files, self.make, self.classes, self.name = files, make, files.classes, files.name

    def __len__(self):
        return len(self.files)

    def read(self, index):
        return self.make(*self.files.read(index), index)


def with_fields(image, target, index):
    more = {"weight": 1 + index / 7, "box": np.arange(4, dtype=np.int16) + index, "on": index > 9}
    return {"image": image, "target": target, "grid": torch.eye(3) * index, **more}


KINDS = {
    "fields": with_fields,
    "unlabelled": lambda image, target, index: {"image": image},
    "vectors": lambda image, target, index: (torch.arange(5.0) + target, target),
    "tokens": lambda image, target, index: {"tokens": torch.arange(6) + index, "target": target},
    "own_views": lambda image, target, index: ([torch.full((3, 4, 4), index / 9)] * 2, target),
    "text": lambda image, target, index: {"image": image, "target": target, "path": "a.jpg"},
    "object": lambda image, target, index: {"image": image, "target": target, "path": Path("a")},
    "depth": lambda *_: {"image": torch.zeros(3, 20, 20), "target": 0, "depth": torch.ones(20, 20)},
}


def extended(kind, root, classes, training, **_):
    return {k: Extended(files, KINDS[kind]) for k, files in splits(root, classes, training).items()}


def source(kind):
    return "data._target_=test_fields.extended", f"+data.kind={kind}"


class Weighted(Classification):
    def __init__(self, dataset, **_):
        super().__init__(len(dataset.classes))

    def step(self, model, batch):
        each = F.cross_entropy(model(batch["image"]), batch["target"], reduction="none")
        return {"loss": (each * batch["weight"].float()).mean(), "weight": batch["weight"].mean()}


class OnTokens(Weighted):
    step = None

    def forward(self, model, batch):
        return model(batch["tokens"].float())


def linear(channels, outputs, **_):
    return torch.nn.Linear(channels or 6, outputs)


def loses_fields(dataset, jobs, device, workers):
    for batch in map(dataset.make_on_cpu, jobs):
        yield Batch(batch.images, batch.targets, batch.skipped)


def two_epochs(data, **options):
    with feedline.Loader(data, 12, image_size=16, workers=2, **options) as loader:
        return [*loader, *loader], list(loader.feed.plan.train_jobs(0, 8))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fields_arrive_as_a_dataloader_would_batch_them(strategy, device, photos):
    files = splits(photos, None, True)["train"]
    pairs, _ = two_epochs(files, strategy=strategy, device=device)
    batches, jobs = two_epochs(Extended(files, with_fields), strategy=strategy, device=device)
    for batch, job, (images, _) in zip(batches, jobs, pairs, strict=True):
        expected = default_collate(
            [with_fields(0, int(files.labels[i]), i) for i in job.indices.tolist()]
        )
        assert list(batch) == list(expected) and torch.equal(batch.pop("image"), images)
        assert {value.device.type for value in batch.values()} == {device}
        del expected["image"]
        torch.testing.assert_close(batch, expected, atol=0, rtol=0, check_device=False)


@pytest.mark.parametrize("strategy", ["pinned", "gpu_preprocess", "resident"])
@pytest.mark.parametrize("kind", ["unlabelled", "vectors", "tokens", "own_views"])
def test_the_image_and_the_target_are_optional(kind, strategy, device, photos):
    data = Extended(splits(photos, None, True)["train"], KINDS[kind])
    batches, jobs = two_epochs(data, strategy=strategy, device=device)
    for batch, job in zip(batches, jobs, strict=True):
        if kind == "unlabelled":
            assert list(batch) == ["image"] and batch["image"].shape == (12, 3, 16, 16)
        else:
            expected = default_collate([data.read(index) for index in job.indices.tolist()])
            torch.testing.assert_close(batch, expected, atol=0, rtol=0, check_device=False)


def test_a_field_reaches_the_task_and_the_run_resumes(device, tiny):
    keys = *tiny, *source("fields"), "task._target_=test_fields.Weighted", "accumulate=2"
    keys += f"device={device}", "deterministic=true"
    run(*keys, "max_steps=3")
    assert_same_weights(run(*keys), run(*keys, run_dir="unbroken"))
    weights = [value for _, value in curve("run", "train/weight")]
    assert np.mean(weights[:4]) == pytest.approx(1 + 23.5 / 7)  # an epoch has each of 48 once


@pytest.mark.parametrize(("kind", "task"), [("vectors", "Weighted"), ("tokens", "OnTokens")])
def test_samples_without_an_image_train(kind, task, tiny):
    keys = *tiny, *source(kind), "model._target_=test_fields.linear", "report=true", "optim.lr=1e-3"
    keys += (f"task._target_=test_fields.{task}",) * (kind == "tokens")
    first, *_, last = curve(run(*keys, "epochs=5"), "val/loss")
    assert last[1] < first[1] and Path("run/report.html").exists()
    assert "takes no images" in refusal(*keys, "mode=export", "weights=run/last.pt", run_dir="out")


@pytest.mark.parametrize(
    ("kind", "keys", "said"),
    [
        ("fields", "augment.mixup=0.2", 'cannot transform "grid"'),
        ("fields", "loader._target_=test_fields.loses_fields", "has lost the batch's grid and"),
        ("unlabelled", "", "have no targets"),
        ("tokens", "", "needs a forward"),
        ("vectors", "augment.blur=0.5", "samples that have no image"),
        ("object", "", 'The field "path"'),
        ("text", "augment.mixup=0.2", 'cannot transform "path"'),
        ("depth", "", '"depth" has the size of the image'),
    ],
)
def test_nothing_is_dropped_or_left_behind(kind, keys, said, tiny):
    assert said in refusal(*tiny, *source(kind), *keys.split())


VIEWS = [{}, {"scale": (0.5, 0.6), "gray": 1.0}, {"count": 2, "image_size": (8, 6), "jitter": 0}]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_view_has_its_own_settings_and_the_first_is_the_single_one(strategy, device, photos):
    options = {"device": device, "jitter": 0.4, "blur": 0.5, "mean": [0.5], "std": [0.25]}
    single, _ = two_epochs(photos, strategy=strategy, **options)
    batches, _ = two_epochs(photos, strategy=strategy, views=VIEWS, **options)
    plain, _ = two_epochs(photos, strategy="naive", views=VIEWS, **options)
    for (views, targets), (images, labels), (others, _) in zip(batches, single, plain, strict=True):
        assert [view.shape[2:] for view in views] == [(16, 16), (16, 16), (8, 6), (8, 6)]
        assert torch.equal(views[0], images) and torch.equal(targets, labels)
        assert views[1].std(dim=1).max() < 1e-5 < views[2].std(dim=1).max()
        assert not (views[2] == views[3]).flatten(1).all(dim=1).any()
        assert all((a - b).abs().mean() < 0.03 for a, b in zip(views, others))


def test_a_small_view_is_torchvisions_crop_of_the_photo(tiny):
    keys = *tiny, "augment=dino", "augment.jitter=0", "augment.gray=0"
    keys += ("augment.views=[{},{image_size:12,scale:[0.05,0.4]}]",)
    parts, batch = assemble(*keys), all_batches(*keys)[0]
    dataset, job = parts.dataset, next(parts.plan.train_jobs(0, 1))
    photos = [dataset.read("train", index)["image"] for index in job.indices]
    table = dataset.crop_params(job, np.array([photo.shape[1:] for photo in photos]))[1]
    for photo, view, (left, top, width, height, *_, flip) in zip(photos, batch["image"][1], table):
        assert 0.04 < width * height / photo[0].numel() < 0.42
        crop = reference.resized_crop(photo, top, left, height, width, [12, 12], 3)
        crop = reference.normalize(
            (crop.flip(2) if flip else crop) / 255, dataset.mean, dataset.std
        )
        assert (view - crop).abs().max() < 0.02


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("augment.views=2 augment.mixup=1", "several views"),
        ("augment.views=[{size:8}]", "no key size"),
        ("augment.views=2", "needs a `step`"),
    ],
)
def test_wrong_views_are_refused(keys, said, tiny):
    assert said in refusal(*tiny, *keys.split())


def test_both_sets_of_views_in_conf_load(tiny):
    sizes = {"simclr": [16] * 2, "dino": [16] * 2 + [96] * 8}
    for name, expected in sizes.items():
        batch = all_batches(*tiny, f"augment={name}", "epochs=1")[0]
        assert [view.shape[2] for view in batch["image"]] == expected


SCALE, SHIFT = torch.tensor([[0.017, 0.018, 0.02], [-2.1, -2.0, -1.8]])[:, :, None, None]


def test_solarising_and_the_chance_of_jitter_are_torchvisions():
    pixels = torch.randint(256, (400, 3, 4, 4), dtype=torch.uint8)
    batch, draws = (
        Batch(pixels * SCALE + SHIFT, None, {}),
        np.random.default_rng(0).random((400, 9)),
    )
    found = colour.Solarize(0.3, SCALE, SHIFT)(batch, draws[:, :1]).images
    chosen = torch.from_numpy(draws[:, 0] < 0.3)[:, None, None, None]
    torch.testing.assert_close(
        found, reference.solarize(pixels, 128).where(chosen, pixels) * SCALE + SHIFT
    )
    jittered = colour.Jitter([0.8] * 3 + [0.2], 0.8, SCALE, SHIFT)(batch, draws).images
    changed = (jittered - batch.images).abs().amax(dim=(1, 2, 3)) > 1e-4
    assert changed.float().mean() == pytest.approx(0.8, abs=0.06)


@pytest.mark.parametrize("size", [(5, 9), (36, 30)])
def test_the_fused_colour_stages_equal_the_plain_ones(size, device, monkeypatch):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is on only without a GPU")
    scale, shift, rng = SCALE.to(device), SHIFT.to(device), np.random.default_rng(0)
    batch = Batch(torch.randint(256, (8, 3, *size), device=device) * scale + shift, None, {})
    jitter = colour.Jitter([0.8, 0.8, 0.8, 0.2], 0.8, scale, shift)
    for stage in jitter, colour.Gray(0.5, scale, shift), colour.Blur(0.5):
        draws, results = rng.random((8, stage.draws)), []
        for kernels in None, colour_kernels:
            monkeypatch.setattr(colour, "fused", lambda _, kernels=kernels: kernels)
            results.append(stage(batch, draws).images)
        torch.testing.assert_close(*results, atol=1e-3, rtol=0)


class Items(torch.utils.data.Dataset):
    def __init__(self, form):
        self.make = ITEMS[form]

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.make(torch.full((3, 16, 16), index / 24), index)


ITEMS = {
    "dict": lambda image, i: {"image": image, "target": i % 2, "weight": torch.tensor(i / 2)},
    "two_views": lambda image, i: (image, 2 * image),
    "views_and_class": lambda image, i: ([image, 2 * image], i % 2),
    "vector": lambda image, i: (torch.arange(7.0) * i, i % 2),
    "next_tokens": lambda image, i: (torch.arange(5) + i, torch.arange(1, 6) + i),
    "tokens": lambda image, i: {"ids": torch.arange(5) + i, "mask": torch.arange(5) < i},
}


@pytest.mark.parametrize("form", ITEMS)
@pytest.mark.parametrize("kind", ["Dataset", "files"])
def test_items_and_tensor_files_of_any_form_arrive_whole(form, kind):
    data = items = Items(form)
    if kind == "files":
        Path("files").mkdir()
        for index in range(24):
            torch.save(items[index], f"files/{index:02}.pt")
        data = tensors.splits(Path("files"), None, False)["val"]
    with feedline.Loader(data, 24, split="val", image_size=None, workers=0) as loader:
        (batch,) = loader
    if isinstance(batch, dict) and form == "two_views":
        batch = batch["image"]
    torch.testing.assert_close(batch, default_collate([items[i] for i in range(24)]))


def test_a_loader_keeps_a_datasets_own_names_and_says_what_it_leaves_out(capsys, caplog):
    items = [{"img": torch.zeros(3, 4, 4), "label": i % 2, "id": i, "note": {}} for i in range(4)]
    with caplog.at_level("WARNING"), feedline.Loader(items, 4, image_size=4, workers=0) as loader:
        assert list(next(iter(loader))) == ["img", "label", "id"]
    assert "data.fields lists them: note" in caplog.text + capsys.readouterr().out


def test_a_tables_further_columns_are_fields(tiny, photos):
    files = sorted(photos.glob("train/*/*"))
    lines = [
        f"{file.relative_to(photos)},{file.parent.name},{int(file.stem) / 4}" for file in files
    ]
    Path("t.csv").write_text("\n".join(["file,kind,weight", *lines]))
    keys = *tiny, "data=table", "data.table=t.csv", "data.fields=[weight]"
    with loading(*keys) as (dataset, jobs, batches):
        for job, batch in zip(jobs, batches):
            names = map(dataset.sources[job.split].name, job.indices)
            assert batch["weight"].tolist() == [int(Path(name).stem) / 4 for name in names]
