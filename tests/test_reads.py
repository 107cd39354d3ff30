"""A resumed or scored run gets what its checkpoint's run read, or is refused."""

import random
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from photos import photo, save
from PIL import Image
from running import REPO, assert_same_weights, curve, refusal, run, summary, weights
from torch import nn

import feedline
from feedline.data.sources.classes import read_classes
from feedline.data.sources.folder import splits
from feedline.data.sources.index import Files
from feedline.errors import UserError
from feedline.tasks.classification import Classification

FROZEN = "augment=model", "augment.model._target_=probes.to_features", "augment.model.draws=0"
FROZEN += "augment.model.validate=true", "augment.model.weights=net.pt"
DISTILL = "task=distill", "task.teacher=teacher/last.pt", "task.temperature=1"


def save_frozen(seed, name="net.pt"):
    generator = torch.Generator().manual_seed(seed)
    state = {"weight": torch.randn(5, 3, 2, 2, generator=generator), "bias": torch.zeros(5)}
    torch.save(state, name)
    return state


def save_tensors(count=24, **fields):
    for k in range(count):
        (path := Path(f"set/{'val' if k % 4 == 3 else 'train'}/{k:02}.pt")).parent.mkdir(
            parents=True, exist_ok=True
        )
        item = {"image": torch.full((3, 16, 16), k, dtype=torch.uint8), "target": k % 2}
        item |= {name: value(k) for name, value in fields.items()}
        torch.save({name: value for name, value in item.items() if value is not None}, path)
    return "data=tensors", "data.root=set"


def pixelwise(channels, outputs, **_):
    return nn.Conv2d(channels, outputs, 1)


def test_one_relabelled_mask_is_refused_until_it_is_accepted(tiny):
    for split, count in ("train", 12), ("val", 2):
        for k in range(count):
            save(photo(k).resize((16, 16)), Path(f"set/{split}/images/{k}.jpg"))
            save(Image.fromarray(np.tri(16, dtype="u1")), Path(f"set/{split}/masks/{k}.png"))
    keys = *tiny, "data=masks", "data.root=set", "task=segmentation"
    keys += ("model._target_=test_reads.pixelwise",)
    run(*keys, "max_steps=1")
    Image.fromarray(1 - np.tri(16, dtype="u1")).save("set/train/masks/5.png")
    message = refusal(*keys)
    assert "in their mask: train/images/5.jpg" in message and "accept_changed_data=true" in message
    assert summary(run(*keys, "accept_changed_data=true"))["steps"] == 2


@pytest.mark.parametrize("field", ["target", "weight"])
def test_labels_and_fields_inside_files_are_compared(field, tiny):
    keys = *tiny, *save_tensors(weight=float)
    run(*keys, "max_steps=1")
    save_tensors(**{"weight": float, field: lambda k: (k + 1) % 2 * (field == "target" or 1.0)})
    assert f"have changed, in their {field}" in refusal(*keys)


def test_only_bad_files_may_be_mended(tiny, photos):
    files = sorted(shutil.copytree(photos, Path("set")).glob("train/*/*"))
    for path in files[:3]:
        path.write_bytes(b"damaged")
    keys = *tiny, "data.root=set", "data.on_error=skip", "data.max_skipped=0.5"
    run(*keys, "max_steps=4")
    for number, path in enumerate(files[:4]):
        save(photo(500 + number), path)
    run(*keys, "max_steps=5")
    for number, path in enumerate(files[4:6]):
        save(photo(600 + number), path)
    assert "2 of 48 train files tried have changed" in refusal(*keys)


@pytest.mark.parametrize("release", ["format2", "format3"])
def test_an_earlier_format_still_lets_a_tenth_of_its_images_change(release):
    fixtures = REPO / "tests/fixtures" / release
    saved = next(p for p in sorted(fixtures.glob("runs/*")) if "data=folder" in keys_of(p))
    shutil.copytree(fixtures / "photos", "photos")
    names = [name for name, _ in weights(saved / "stopped", key="data")["train"]["probes"]]
    for folder, count in ("few", max(1, len(names) // 10)), ("more", len(names) // 10 + 2):
        for name in names[:count]:
            save(photo(700), Path("photos", name))
        shutil.copytree(saved / "stopped", folder)
        if folder == "few":
            run(*keys_of(saved), "max_steps=4", run_dir=folder)
    assert "files tried have changed" in refusal(*keys_of(saved), run_dir="more")


def keys_of(saved):
    return (saved / "keys.txt").read_text().split()


def test_a_frozen_network_may_move_and_may_not_change(tiny):
    keys = *tiny, *FROZEN
    save_frozen(0)
    run(*keys, "max_steps=2")
    save_frozen(1)
    for mode in "train", "eval", "predict", "export":
        using = [f"mode={mode}", "weights=run/last.pt", "run_dir=out"] * (mode != "train")
        assert "augment.model.weights has changed" in refusal(*keys, *using)
    with pytest.raises(UserError, match=r"augment\.model\.weights has changed"):
        feedline.load("run/last.pt", trust="probes.to_features")

    save_frozen(0, "copy.pt")
    keys += ("augment.model.weights=copy.pt",)
    scored = run(*keys, "mode=eval", "weights=run/last.pt", run_dir="out")
    assert summary(scored)["val"] == pytest.approx(summary("run")["val"])
    assert_same_weights(run(*keys), run(*keys, run_dir="unbroken"))


def test_scoring_needs_no_network_that_only_augmented(tiny):
    torch.save({}, "net.pt")
    keys = "augment=model", "augment.model._target_=torch.nn.Identity", "augment.model.draws=0"
    run(*tiny, *keys, "augment.model.weights=net.pt", "max_steps=1")
    Path("net.pt").unlink()
    run(*tiny, *keys, "mode=eval", "weights=run/last.pt", run_dir="out")
    assert "Cannot load augment.model.weights" in refusal(*tiny, *keys)


class WithPrior(Classification):
    def __init__(self, dataset, prior, label_smoothing):
        super().__init__(len(dataset.classes), label_smoothing)
        dataset.depends_on("task.prior", prior)


def test_a_task_adds_a_file_of_its_own(tiny):
    keys = *tiny, "task._target_=test_reads.WithPrior", "+task.prior=prior.txt"
    assert "prior.txt is not a file" in refusal(*keys)
    Path("prior.txt").write_text("1 2 3")
    run(*keys, "max_steps=1")
    Path("prior.txt").rename("copy.txt")
    Path("prior.txt").write_text("3 2 1")
    assert "task.prior has changed" in refusal(*keys)
    assert "task.prior has" in refusal(*keys, "mode=eval", "weights=run/last.pt", run_dir="out")
    assert summary(run(*keys, "+task.prior=copy.txt", "max_steps=2"))["steps"] == 2


def test_another_teacher_is_refused_and_a_moved_one_is_not(tiny):
    run(*tiny, "max_steps=1", run_dir="teacher")
    run(*tiny, *DISTILL, "max_steps=1")
    shutil.copy("teacher/last.pt", "copy.pt")
    run(*tiny, "max_steps=2", run_dir="teacher")
    assert "task.teacher has changed" in refusal(*tiny, *DISTILL)
    assert summary(run(*tiny, *DISTILL, "task.teacher=copy.pt", "max_steps=2"))["steps"] == 2


def teachers_input(kind, monkeypatch, *keys):
    """Return the student's first batch, and what the teacher, whose weights are frozen, got."""
    seen, forward = {}, kind.forward

    def noting(self, images):
        if images.std() > 0 and len(images) == 12:
            seen.setdefault(next(self.parameters()).requires_grad, images.detach().cpu())
        return forward(self, images)

    monkeypatch.setattr(kind, "forward", noting)
    run(*keys, "max_steps=1", "cuda_graph=false", "compile=false", "precision=fp32")
    return seen[True], seen[False]


def test_a_runs_teacher_gets_its_own_size_normalisation_and_frozen_network(
    device, tiny, monkeypatch
):
    state = save_frozen(0)
    own = "image_size=40", "augment.mean=[0.5]", "augment.std=[0.25]"
    run(*tiny, *FROZEN, *own, "max_steps=1", run_dir="teacher")
    keys = *tiny, *DISTILL, "task.trust=probes.to_features", f"device={device}"
    plain = "augment.mean=[0]", "augment.std=[1]"
    kind = feedline.load("teacher/last.pt", trust="probes.to_features").module.__class__
    images, got = teachers_input(kind, monkeypatch, *keys, *plain)
    enlarged = (F.interpolate(images, 40, mode="bilinear") - 0.5) / 0.25
    torch.testing.assert_close(got, F.conv2d(enlarged, **state, stride=2), atol=1e-3, rtol=0)

    assert "outputs of augment.model" in refusal(*keys, *FROZEN, run_dir="other")
    run(*keys, *FROZEN, *own, "max_steps=1", run_dir="alike")


@pytest.mark.parametrize(("keys", "side"), [((), 160), (("task.teacher_size=48",), 48)])
def test_timms_teacher_gets_its_own_size(keys, side, tiny, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **k: create(name, **k))
    keys = *tiny, *keys, "task=distill", "task.teacher=test_resnet"
    _, got = teachers_input(timm.models.ResNet, monkeypatch, *keys, "model=resnet18")
    assert got.shape == (12, 3, side, side)


class Noisy:
    """Each quarter of an image holds a draw from one kind of generator."""

    classes = ("a", "b")

    def __init__(self, thread_safe=False, own=False):
        self.thread_safe = thread_safe
        self.rng = np.random.default_rng() if own else None

    def __len__(self):
        return 28

    def __getitem__(self, index):
        draws = [random.random(), np.random.rand(), torch.rand(()), (self.rng or random).random()]
        return torch.tensor(draws).float().view(1, 2, 2).repeat(1, 8, 8), index % 2


class WithAlbumentations(Noisy):
    def __init__(self):
        import albumentations as A

        self.transform = A.Compose([A.GaussNoise(p=1)])

    def __getitem__(self, index):
        return self.transform(image=np.full((16, 16, 1), 0.5, np.float32))["image"], index % 2


def epochs_of(data, split="train", **options):
    plain = {"image_size": None, "scale": None, "flip": 0, "fraction": 1, "device": "cpu"}
    with feedline.Loader(data, split=split, batch_size=14, **plain, **options) as loader:
        return [torch.cat([images for images, _ in loader]) for _ in range(2)]


@pytest.mark.parametrize(
    "make", [Noisy, partial(Noisy, thread_safe=True), partial(Noisy, own=True), WithAlbumentations]
)
def test_a_random_dataset_is_seeded_for_each_sample(make):
    first, second = epochs_of(make(), workers=0, strategy="pinned")
    draws = torch.cat([first, second])[:, 0, :2, :2].flatten(1)
    assert all(len(column.unique()) > 40 for column in draws.T)  # of 56
    for strategy in "pinned", "gpu_decode":
        again = epochs_of(make(), workers=2, strategy=strategy)
        torch.testing.assert_close(again, [first, second], atol=1e-6, rtol=0)
    assert not torch.equal(epochs_of(make(), workers=0, seed=1)[0].sum(), first.sum())
    assert torch.equal(*epochs_of(make(), "val", workers=0))


def test_a_random_dataset_resumes_exactly(tiny):
    keys = *tiny, "data=torch", "data.train._target_=test_reads.Noisy"
    run(*keys, "max_steps=1")
    assert_same_weights(run(*keys, "loader.workers=2"), run(*keys, run_dir="unbroken"))


class SeldomBlank(Files):
    def read(self, index):
        image, target = super().read(index)
        return torch.zeros(
            3, 16, 16, dtype=torch.uint8
        ) if random.random() < 1e-6 else image, target


def seldom_splits(**options):
    return {split: SeldomBlank(**vars(files)) for split, files in splits(**options).items()}


def test_a_source_that_is_seldom_random_is_not_cached_unasked(tiny):
    keys = *tiny, "max_steps=1", "data._target_=test_reads.seldom_splits"
    assert summary(run(*keys))["loader"] == "pinned"


def test_plain_files_are_not_seeded(photos, monkeypatch):
    with feedline.Loader(photos, batch_size=12, image_size=16, workers=0, strategy="pinned") as one:
        monkeypatch.setattr("feedline.data.samples.seeded", None)
        assert len(list(one)) == 4


class Weighted(Noisy):
    def __getitem__(self, index):
        return {"image": torch.ones(1, 16, 16), "label": index % 2, "age": 3.0} | (
            {"certainty": 2.0} if index else {}
        )


@pytest.mark.parametrize("source", ["torch", "tensors"])
def test_a_field_that_the_first_sample_lacks_is_refused(source, tiny):
    keys = *tiny, "data=torch", "data.train._target_=test_reads.Weighted"
    if source == "tensors":
        keys = *tiny, *save_tensors(age=float, certainty=lambda k: 2.0 if k > 3 else None)
    message = refusal(*keys)
    assert 'has the field "certainty"' in message
    advice = shlex.split(message.rpartition("command: ")[2])
    assert advice == ["data.fields=[age]"] and summary(run(*keys, *advice))["steps"]


def test_a_test_score_that_failed_is_made_by_the_next_command(tiny, photos, capsys):
    root = shutil.copytree(photos, Path("set"))
    file = next(shutil.copytree(root / "val", root / "test").glob("*/*"))
    content = file.read_bytes()
    file.write_bytes(b"")
    keys = *tiny, "data.root=set", "epochs=1"
    assert "test" not in summary(run(*keys))
    before = weights("run"), curve("run", "val/loss")
    file.write_bytes(content)
    result = summary(run(*keys, "report=true"))
    assert result["test"] == pytest.approx(result["val"]) and Path("run/report.html").exists()
    torch.testing.assert_close((weights("run"), curve("run", "val/loss")), before)


def test_a_test_split_without_labels_lets_the_run_finish(tiny, photos, capsys):
    shutil.copytree(shutil.copytree(photos, Path("set")) / "val/ant", "set/test")
    for _ in range(2):
        run(*tiny, "data.root=set", "epochs=1")
    assert "This run is finished" in capsys.readouterr().out


def test_roboflows_table_is_no_list_of_classes(tiny):
    for split, count in ("train", 12), ("valid", 2):
        for k in range(count):
            save(photo(k), Path(f"set/{split}/photo{k}.jpg"))
        lines = [f"photo{k}.jpg, {k % 2}, {1 - k % 2}" for k in range(count)]
        Path(f"set/{split}/_classes.csv").write_text("\n".join(["filename, cat, dog", *lines]))
    keys = *tiny, "data.root=set", "epochs=1"
    assert "data=table task=classification" in refusal(*keys, "data.classes=set/train/_classes.csv")
    assert summary(run(*keys, "data=table", "task=classification"))["classes"] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("name", "text", "is_list"),
    [
        ("a.csv", "cat,0\ndog,1", False),
        ("a.csv", "id;name\n0;cat", False),
        ("a.tsv", "0\tcat\n1\tdog", False),
        ("a.csv", "class_name\ncat\ndog", False),
        ("a.csv", "cat\ndog, wild", True),
        ("a.txt", "tench, Tinca tinca\ngoldfish, Carassius auratus", True),
    ],
)
def test_a_table_is_told_from_a_list_of_classes(name, text, is_list):
    Path(name).write_text(text)
    if is_list:
        assert read_classes(Path(name)) == text.splitlines()
    else:
        with pytest.raises(UserError, match="is a table"):
            read_classes(Path(name))
