"""Batch augmentation, against torchvision's, which works on one image at a time."""

import numpy as np
import pytest
import torch
from photos import MEAN, STD, photo
from running import (
    EVERY_AUGMENT,
    STRATEGIES,
    all_batches,
    assert_same_weights,
    command,
    pair,
    refusal,
    run,
)
from torchvision.transforms import InterpolationMode, v2

from feedline.data import plan
from feedline.data.augment import mix
from feedline.data.augment.geometry import Erase, PadAndCrop
from feedline.data.augment.trivial import OPERATIONS, TrivialAugment
from feedline.data.batch import Batch

EVERYTHING = EVERY_AUGMENT.split()


def pictures(count, width=52, height=40):
    return torch.stack([v2.functional.pil_to_tensor(photo(k, width, height)) for k in range(count)])


def draws(count, stage):
    return plan.uniform(np.arange(count), stage.draws, "test")


def distance(one, other):
    """Kolmogorov-Smirnov: the largest gap between the two samples' cumulative distributions."""
    one, other = np.sort(one), np.sort(other)
    both = np.concatenate([one, other])
    below = [np.searchsorted(each, both, "right") / len(each) for each in (one, other)]
    return np.abs(below[0] - below[1]).max()


@pytest.mark.parametrize("channels", [1, 3])
def test_every_trivial_operation_and_strength_matches_torchvision(channels, device):
    theirs = v2.TrivialAugmentWide()
    space = list(theirs._AUGMENTATION_SPACE.items())
    assert len(space) == len(OPERATIONS)
    cases = np.array([(k, b, sign) for b in range(31) for sign in (0, 1) for k in range(14)])
    varied = pictures(5)[:, :channels]
    varied[1] = varied[1] // 3 + 40  # dull, for autocontrast and equalize to work on
    varied[2] = 77
    varied[3] = torch.randint(256, varied[3].shape, generator=torch.manual_seed(0))
    images = varied[torch.arange(len(cases)) % 5]
    scale, shift = (1 / (255 * STD))[:channels], (-MEAN / STD)[:channels]
    stage = TrivialAugment(scale.to(device), shift.to(device))
    batch = Batch((images * scale + shift).to(device), torch.zeros(0), {})
    results = (stage(batch, (cases + 0.5) / [14, 31, 2]).images.cpu() - shift) / scale
    for (number, bin, positive), image, result in zip(cases, images, results):
        name, (magnitudes, signed) = space[number]
        table = magnitudes(31, 40, 52)
        magnitude = (
            0 if table is None else table[bin].item() * (1 if positive or not signed else -1)
        )
        if name.startswith("Translate"):  # its linspace has 15.999998 for 16
            magnitude = round(magnitude, 4)
        expected = theirs._apply_image_or_video_transform(
            image, name, magnitude, InterpolationMode.BILINEAR, {"others": None}
        )
        errors = (result - expected).abs()
        if name == "Solarize":  # rounding decides a level that lies on the threshold
            errors[(image - 255 * magnitude).abs() < 1e-3] = 0
        assert errors.max() < (2.1 if name in ("Color", "Contrast", "Sharpness") else 1.1), name


def test_pad_and_crop_gives_each_of_torchvisions_crops(device):
    images, stage = pictures(300, 12, 9), PadAndCrop(2, (-MEAN / STD).to(device))
    batch = Batch(((images / 255 - MEAN) / STD).to(device), torch.zeros(0), {})
    results, seen = stage(batch, draws(300, stage)).images.cpu() * STD + MEAN, set()
    for padded, result in zip(v2.functional.pad(images, 2) / 255, results):
        crops = {
            (y, x): v2.functional.crop(padded, y, x, 9, 12) for y in range(5) for x in range(5)
        }
        (place,) = (key for key, crop in crops.items() if torch.allclose(crop, result, atol=1e-5))
        seen.add(place)
    assert len(seen) == 25


def box_of(mask):
    """Top, left, height and width of the one box that a mask holds."""
    rows, columns = mask.any(dim=1).nonzero(), mask.any(dim=0).nonzero()
    assert mask.sum() == len(rows) * len(columns)
    return [rows.min(), columns.min(), len(rows), len(columns)] if len(rows) else [-1, -1, 0, 0]


def assert_alike(ours, theirs):
    for one, other in zip(np.transpose(ours), np.transpose(theirs), strict=True):
        assert distance(one, other) < 0.06  # chance gives about 0.03


def test_erased_boxes_are_distributed_as_torchvisions(device):
    torch.manual_seed(0)
    images, stage = torch.ones(2000, 2, 20, 36), Erase(0.7)
    ours = stage(Batch(images.to(device), torch.zeros(0), {}), draws(2000, stage)).images.cpu()
    theirs = map(v2.RandomErasing(0.7), images)
    assert set(ours.unique().tolist()) == {0, 1} and torch.equal(ours[:, 0], ours[:, 1])
    assert_alike(*([box_of(image[0] == 0) for image in side] for side in (ours, theirs)))


@pytest.mark.parametrize("alpha", [0.02, 0.2, 1, 8, 1000])
def test_shares_follow_the_beta_distribution(alpha):
    ours = mix.beta(alpha, np.linspace(0, 1, 20_000, endpoint=False))
    theirs = np.random.default_rng(0).beta(alpha, alpha, 20_000)
    assert distance(ours.round(6), theirs.round(6)) < 0.015


@pytest.mark.parametrize("kind", ["mixup", "cutmix", "both"])
def test_mixing_is_distributed_as_torchvisions(kind, device):
    """Pairs of a black image of class 0 and a white one of class 2."""
    torch.manual_seed(0)
    pair, labels = torch.arange(2.0).view(2, 1, 1, 1).repeat(1, 1, 20, 36), torch.tensor([0, 2])
    stage = mix.Mix(0.4 * (kind != "cutmix"), 1.0 * (kind != "mixup"), classes=3)
    batch = Batch(pair.repeat(2000, 1, 1, 1).to(device), labels.repeat(2000).to(device), {})
    images, targets = (each.cpu() for each in stage(batch, draws(4000, stage)).tensors())
    white = images.mean(dim=(1, 2, 3))
    torch.testing.assert_close(targets, torch.stack([1 - white, 0 * white, white], dim=1))

    options = {"mixup": v2.MixUp(alpha=0.4, num_classes=3), "cutmix": v2.CutMix(num_classes=3)}
    transform = options.get(kind) or v2.RandomChoice(list(options.values()))
    theirs = [transform(pair, labels)[0][0] for _ in range(2000)]
    assert_alike(
        *([[i.mean(), *box_of(i[0] == 1)] for i in side] for side in (images[::2], theirs))
    )


def test_float_targets_are_mixed_and_an_odd_sample_out_stays_whole():
    values, stage = torch.tensor([[0.0], [10.0], [7.0]]), mix.Mix(1, 0, classes=0)
    images, targets = pair(stage(Batch(values.view(3, 1, 1, 1), values, {}), draws(3, stage)))
    assert torch.allclose(images.flatten(), targets.flatten())
    assert 0 < targets[0] < 10 and 0 < targets[1] < 10 and targets[2] == 7


@pytest.mark.parametrize("loader", STRATEGIES)
def test_every_loader_is_augmented_alike_and_validation_is_not(loader, device, tiny):
    ours = all_batches(*tiny, *EVERYTHING, f"loader={loader}", f"device={device}")
    for one, other, plain in zip(ours, all_batches(*tiny, *EVERYTHING), all_batches(*tiny)):
        torch.testing.assert_close(one.targets.cpu(), other.targets)
        assert (one.images.cpu() - other.images).abs().mean() < 0.03
        changed = (other.images - plain.images).abs().mean() > 0.1
        assert changed == (len(plain.targets) == 12)


def test_two_ranks_augment_and_average_as_one_does(tiny):
    arguments = *tiny, *EVERYTHING, "ema_decay=0.8", "decay_norms_and_biases=false"
    assert "has no effect" in command(*arguments, "nproc=2", "sync_batchnorm=true", "run_dir=two")
    assert_same_weights(run(*arguments), "two", 1e-4)


@pytest.mark.parametrize("mistake", ["erase=2", "pad=1.5", "mixup=-1", "interpolation=nearest"])
def test_a_mistake_names_its_key(mistake, tiny):
    assert f"augment.{mistake}" in refusal(*tiny, f"augment.{mistake}")
