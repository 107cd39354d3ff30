"""Scores against scikit-learn's; rare classes; and augmentation against torchvision's."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from photos import MEAN, STD, levels_apart, make_folder, photo, pillow
from PIL import Image, ImageOps
from running import (
    ONE_LEVEL,
    STRATEGIES,
    all_batches,
    assemble,
    assert_same_batches,
    assert_same_weights,
    command,
    curve,
    refusal,
    rows,
    run,
    summary,
    weights,
)
from torchvision.transforms.v2 import functional as T

from feedline.data import plan
from feedline.data.augment import colour, geometry
from feedline.data.batch import Batch
from feedline.data.images import crops
from feedline.data.images.decoded import Decoded
from feedline.data.images.kernel import fused_crop
from feedline.data.plan import Plan
from feedline.data.samplers import BalancedSampler, Orders
from feedline.tasks import metrics
from feedline.tasks.classification import Classification

sklearn = pytest.importorskip("sklearn.metrics")


@pytest.mark.filterwarnings("ignore:y_pred contains")
@pytest.mark.parametrize("seed", range(5))
def test_scores_with_ties_and_absent_classes_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    scores, positive = rng.integers(0, 6, 40).astype(float), rng.random(40) < 0.3
    assert metrics.auroc(scores, positive) == pytest.approx(
        100 * sklearn.roc_auc_score(positive, scores)
    )
    expected = 100 * sklearn.average_precision_score(positive, scores)
    assert metrics.average_precision(scores, positive) == pytest.approx(expected)
    target, predicted = rng.integers(0, 4, 40), rng.integers(1, 5, 40)
    assert Classification(7).totals({"_target": target, "_predicted": predicted}) == pytest.approx(
        {
            "f1": 100 * sklearn.f1_score(target, predicted, average="macro"),
            "balanced_accuracy": 100 * sklearn.balanced_accuracy_score(target, predicted),
        }
    )


@pytest.fixture
def lopsided(tiny):
    make_folder(Path("data"), 48, 23, ["common"] * 7 + ["rare"])
    return *tiny, "data.root=data"


def test_two_ranks_weight_the_loss_and_score_as_one_does(lopsided):
    arguments = *lopsided, "balance=loss", "monitor=auroc"
    command(*arguments, "nproc=2", "run_dir=two")
    assert_same_weights("two", run(*arguments), 1e-5)
    found = rows(run(*lopsided, "mode=eval", "weights=two/last.pt", run_dir="scored"))
    target, predicted = ([row[key] == "rare" for row in found] for key in ("target", "predicted"))
    chance = [abs(float(row["confidence"]) - (row["predicted"] == "common")) for row in found]
    val = summary("two")["val"]
    assert val["auroc"] == pytest.approx(100 * sklearn.roc_auc_score(target, chance))
    assert val["f1"] == pytest.approx(100 * sklearn.f1_score(target, predicted, average="macro"))


def test_the_weighted_loss_is_pytorchs_over_the_whole_set(lopsided):
    parts = assemble(*lopsided, "balance=loss")
    outputs, targets = (
        torch.randn(48, 2),
        torch.tensor(parts.dataset.sources["train"].labels).long(),
    )
    expected = F.cross_entropy(outputs, targets, torch.tensor([1 / 42, 1 / 6]))
    for form in targets, F.one_hot(targets).float():
        torch.testing.assert_close(parts.task.loss(outputs, form), expected)


def test_balanced_sampling_is_even_and_a_function_of_the_step():
    labels = np.repeat([0, 1, 3], [100, 15, 5])
    orders = Orders(BalancedSampler(labels, 0), 0, labels)
    jobs = list(Plan(120, 0, 12, 0, orders=orders).train_jobs(0, 25))
    seen = Counter(np.concatenate([job.indices for job in jobs[:10]]).tolist())
    assert np.bincount(labels[list(seen.elements())]).tolist() == [40, 40, 0, 40]
    assert {seen[k] for k in range(100)} == {0, 1} and {seen[k] for k in range(115, 120)} == {8}
    halves = [Plan(120, 0, 12, 0, r, 2, orders=orders).train_jobs(13, 25) for r in (0, 1)]
    for job, one, other in zip(jobs[13:], *halves, strict=True):
        assert job.indices.tolist() == [*one.indices, *other.indices] and job.epoch == one.epoch


def test_a_lopsided_run_points_to_balance_and_a_balanced_one_resumes(lopsided, capsys):
    run(*lopsided, "max_steps=1", run_dir="plain")
    assert "from 6 to 42 samples" in capsys.readouterr().out
    arguments = *lopsided, "balance=sampling"
    run(*arguments, "max_steps=3", "loader=cached")
    assert_same_weights(run(*arguments), run(*arguments, run_dir="unbroken"))
    assert sum(batch.targets.sum() for batch in all_batches(*arguments)[:4]) == 24


def test_monitor_picks_best(tiny):
    folder = run(*tiny, "epochs=6", "monitor=loss")
    assert (
        weights(folder, "best.pt", "step") == min(curve(folder, "val/loss"), key=lambda p: p[1])[0]
    )
    assert "top1, top5, loss, f1" in refusal(*tiny, "monitor=auroc", run_dir="other")


@pytest.mark.parametrize("loader", STRATEGIES)
def test_an_oblong_padded_fit_is_pillows(loader, device, tiny, photos):
    keys = "augment=fit", "image_size=[20,36]", f"loader={loader}", f"device={device}"
    images = all_batches(*tiny, *keys, "epochs=1")[-1].images
    for image, path in zip(images, sorted(photos.glob("val/*/*")), strict=True):
        small = ImageOps.contain(pillow(path), (36, 20), Image.Resampling.BILINEAR)
        canvas = Image.new("RGB", (36, 20))
        canvas.paste(small, ((36 - small.width) // 2, (20 - small.height) // 2))
        assert levels_apart(image, T.pil_to_tensor(canvas) / 255) < 1


def test_the_kernel_pads_as_pytorch_does(device):
    images = [torch.rand(3, *size, device=device) for size in ((40, 9), (5, 30))]
    decoded = Decoded.of({k: (image, 0) for k, image in enumerate(images)})
    views = crops.Fit(flip=1)(decoded.rows["size"], np.zeros((2, 1)), (15, 21))
    affine = torch.tensor([[2.0] * 3, [-1.0] * 3], device=device)
    for found, image, view in zip(
        fused_crop(decoded, views, (15, 21), affine, "bicubic"), images, views
    ):
        torch.testing.assert_close(
            found, crops.crop_one(image, view, (15, 21), affine, "bicubic"), atol=1e-4, rtol=0
        )


def jitter(image, draws):
    changes = T.adjust_brightness, T.adjust_contrast, T.adjust_saturation, T.adjust_hue
    amounts = [*(0.5 + draws[:3]), 0.6 * draws[3] - 0.3]
    for number in draws[4:].argsort():
        image = changes[number](image, amounts[number])
    return image


def rotated(image, draws):
    return T.rotate(image, 60 * draws[0] - 30, T.InterpolationMode.BILINEAR)


STAGES = {  # how to make ours, and what torchvision does with the same draws
    "jitter": (lambda s, b: colour.Jitter([0.5, 0.5, 0.5, 0.3], 1.0, s, b), jitter),
    "gray": (
        lambda s, b: colour.Gray(0.5, s, b),
        lambda x, d: T.rgb_to_grayscale(x, 3) if d[0] < 0.5 else x,
    ),
    "blur": (
        lambda *_: colour.Blur(0.5),
        lambda x, d: T.gaussian_blur(x, 13, 0.1 + 1.9 * d[1]) if d[0] < 0.5 else x,
    ),
    "vflip": (
        lambda *_: geometry.VerticalFlip(0.5),
        lambda x, d: T.vertical_flip(x) if d[0] < 0.5 else x,
    ),
    "turns": (lambda *_: geometry.QuarterTurns(), lambda x, d: T.rotate(x, 90 * int(4 * d[0]))),
    "rotate": (lambda _, b: geometry.Rotate(30, b), rotated),
}


@pytest.mark.parametrize("name", STAGES)
def test_a_stage_gives_torchvisions_pixels(name, device):
    images = torch.stack([T.pil_to_tensor(photo(seed, 24, 24)) / 255 for seed in range(16)])
    make, reference = STAGES[name]
    stage = make((1 / 255 / STD).to(device), (-MEAN / STD).to(device))
    draws = plan.uniform(np.arange(16), stage.draws, name)
    found = stage(Batch(((images - MEAN) / STD).to(device), torch.zeros(16), {}), draws).images
    for ours, image, own in zip(found, images, draws):
        assert levels_apart(ours, reference(image, own)) < 0.05


@pytest.mark.parametrize(
    "target", ["torchvision.transforms.v2.RandAugment", "probes.albumentations"]
)
def test_a_transform_of_ones_own_is_seeded_from_the_plan(target, device, tiny):
    if "albu" in target:
        pytest.importorskip("albumentations")
    arguments = *tiny, "augment=none", f"+augment.transform._target_={target}"
    expected, plain = all_batches(*arguments), all_batches(*tiny, "augment=none")
    for loader in "pinned", "gpu_preprocess", "cached":
        found = all_batches(*arguments, f"loader={loader}", "loader.workers=2", f"device={device}")
        assert_same_batches(found, expected, ONE_LEVEL * (device == "cuda"))
    assert torch.equal(expected[-1].images, plain[-1].images)
    seen = torch.cat([batch.images for batch in expected[:4] + expected[5:9] + plain[:4]])
    assert len(seen.unique(dim=0)) > 135  # of 144: each epoch has draws of its own
    run(*arguments, "max_steps=3", "model.dropout=0.2")
    assert_same_weights(
        run(*arguments, "model.dropout=0.2"),
        run(*arguments, "model.dropout=0.2", run_dir="unbroken"),
    )


@pytest.mark.parametrize("balance", ["loss", "sampling"])
def test_balance_names_or_skips_a_file_whose_label_cannot_be_read(balance):
    for split in "train", "val":
        Path("set", split).mkdir(parents=True)
        for number in range(8):
            torch.save((torch.rand(3, 8, 8), number % 2), f"set/{split}/{number}.pt")
    Path("set/train/5.pt").write_bytes(b"cut short")
    keys = "data=tensors", "data.root=set", f"balance={balance}", "batch_size=4", "epochs=1"
    keys += "device=cpu", "loader.workers=0"
    assert "5.pt" in refusal(*keys)
    assert summary(run(*keys, "data.on_error=skip", run_dir="skipping"))["val"]["count"] == 8
