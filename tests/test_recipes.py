"""The moving average, weight decay, synchronised batch norm, two sizes, and the experiments."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from photos import levels_apart, pillow, validation_crop
from running import (
    REPO,
    STRATEGIES,
    all_batches,
    assemble,
    assert_same_weights,
    command,
    configure,
    pair,
    run,
    summary,
    weights,
)
from torch.optim.swa_utils import AveragedModel

from feedline.data.plan import Job
from feedline.training.muon import Muon, orthogonal
from models.resnet9 import ResNet9
from models.speednet import decorrelating_filters, shifted

NET = "model=resnet9", "model.width=4"


def test_the_average_and_the_decay_equal_a_textbook_loop(device, tiny):
    steady = "schedule.warmup_epochs=0", "schedule.decay=step", "optim.lr=0.01"
    recipe = "ema_decay=0.3", "decay_norms_and_biases=false", "optim.weight_decay=0.5"
    arguments = *tiny, *NET, *steady, *recipe, "loader=pinned"
    folder = run(*arguments, f"device={device}", "precision=fp32")

    torch.manual_seed(0)
    model = ResNet9(3, 3, width=4)
    norms = [w for m in model.modules() if type(m) is torch.nn.BatchNorm2d for w in m.parameters()]
    others = [weight for weight in model.parameters() if not any(weight is w for w in norms)]
    groups = [{"params": others, "weight_decay": 0.5}, {"params": norms}]
    optimizer = torch.optim.SGD(groups, 0.01, momentum=0.9)

    def blend(old, new, step):
        return old.double().lerp(new.double(), 1 - min(0.3, step.item() / (9 + step.item())))

    average = AveragedModel(model, avg_fn=blend, use_buffers=True)
    average.update_parameters(model)
    batches = all_batches(*arguments)
    for images, targets in map(pair, batches[:4] + batches[5:9]):
        optimizer.zero_grad()
        F.cross_entropy(model(images), targets).backward()
        optimizer.step()
        average.update_parameters(model)
    for key, reference in ("model", model), ("ema", average.module):
        for name, value in reference.state_dict().items():
            if value.is_floating_point():
                torch.testing.assert_close(weights(folder, key=key)[name], value, atol=2e-4, rtol=0)

    images, targets = pair(batches[-1])
    losses = [F.cross_entropy(net.eval()(images), targets).item() for net in (average, model)]
    scored = run(*tiny, "mode=eval", "weights=run/last.pt", run_dir="scored")
    for result in summary(folder), summary(scored):
        assert abs(result["val"]["loss"] - losses[0]) < abs(losses[1] - losses[0]) / 10


@pytest.mark.gpu
def test_synchronised_batch_norm_equals_one_rank_and_resumes_exactly(tiny):
    arguments = *tiny, *NET, "device=cuda", "precision=fp32", "deterministic=true", "optim.lr=0.01"
    arguments += "ema_decay=0.5", "sync_batchnorm=true"
    two = *arguments, "nproc=2", "backend=gloo"
    command("-m", *two, "max_steps=3,8", "run_dir=two")
    command(*two, "run_dir=two/0")
    assert_same_weights("two/0", "two/1")
    assert_same_weights("two/1", run(*arguments), 1e-3)


@pytest.mark.parametrize("loader", STRATEGIES)
def test_validation_has_its_own_size_under_every_loader(loader, device, tiny, photos):
    keys = "val_image_size=28", "augment.interpolation=bicubic"
    *training, val = all_batches(*tiny, *keys, "epochs=1", f"loader={loader}", f"device={device}")
    assert {batch.images.shape for batch in training} == {(12, 3, 16, 16)}
    for image, path in zip(val.images, sorted(photos.glob("val/*/*")), strict=True):
        cubic, linear = (validation_crop(pillow(path), 28, m) for m in ("bicubic", "bilinear"))
        assert levels_apart(image, cubic) < min(1, levels_apart(image, linear))


RECIPES = {path.stem for path in REPO.glob("conf/experiment/*")}


@pytest.mark.parametrize("name", sorted(RECIPES - {"segmentation"}))  # test_masks.py has that one
def test_an_experiment_trains(name, device, tiny_auto):
    own = {
        "cifar10": "model.width=4",
        "simclr": "model.width=4",
        "cifar10_fast": "model.widths=[4]",
    }
    small = own.get(name, "model.name=test_resnet model.pretrained=false")
    arguments = f"experiment={name}", *small.split(), "image_size=32", f"device={device}"
    if name == "distill":
        arguments += (f"task.teacher={run(*tiny_auto, 'max_steps=1', run_dir='teacher')}/best.pt",)
    assert summary(run(*tiny_auto, *arguments, "max_steps=2"))["val"]["count"] == 5


def test_the_second_recipe_converts_torchvisions_numbers():
    cfg = configure("experiment=imagenet_v2", "data.root=.")
    assert int(cfg.val_image_size / cfg.augment.val.fraction) == 232
    their_share = (1 - 0.99998) * cfg.batch_size * 32 / cfg.epochs  # once in 32 steps
    assert 1 - cfg.ema_decay**32 == pytest.approx(their_share, rel=0.01)


def test_muons_update_has_the_gradients_directions_at_nearly_one_size():
    gradient = torch.randn(8, 4, 3, 3, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
    sizes = left.T @ orthogonal(gradient, rounds=5).flatten(1).float() @ right.T
    assert (sizes - sizes.diag().diag()).abs().max() < 0.05
    assert sizes.diag().min() > 0.6 and sizes.diag().max() < 1.25


def test_muon_moves_a_convolution_that_starts_at_zero():
    weight = torch.zeros(4, 2, 3, 3, requires_grad=True)
    weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    Muon([weight], 0.1, 0.6, 3, 1.0, 0.85, 0.0).step()
    assert (weight * weight.grad).sum() < 0


def test_speednets_first_filters_lose_nothing():
    filters = decorrelating_filters(3).flatten(1)
    torch.testing.assert_close(filters.T @ filters, 2 * torch.eye(12), atol=1e-5, rtol=0)


def test_speednet_shifts_each_image_as_a_random_crop_with_reflection_does():
    images = torch.rand(60, 2, 5, 6, generator=torch.Generator().manual_seed(0))
    padded, seen = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)], "reflect"), set()
    torch.manual_seed(0)
    for whole, found in zip(padded, shifted(images, 1).numpy()):
        places = np.ndindex(3, 3)
        seen.add(*((y, x) for y, x in places if (whole[:, y : y + 5, x : x + 6] == found).all()))
    assert len(seen) == 9


def test_cifar10_fast_learns_and_resumes_exactly(device):
    keys = "experiment=cifar10_fast", "data=demo", "model.widths=[24,32]", "batch_size=100"
    keys += (
        "epochs=3",
        "optim.sgd_scale=100",
        "loader.workers=0",
        f"device={device}",
        "deterministic=true",
    )
    run(*keys, "max_steps=3")
    assert_same_weights(run(*keys), run(*keys, run_dir="unbroken"))
    assert summary("run")["val"]["top1"] > 60


@pytest.mark.gpu
def test_muon_follows_its_schedule_inside_a_cuda_graph():
    keys = "experiment=cifar10_fast", "data=demo", "model.widths=[24,32]", "batch_size=320"
    keys += "epochs=1", "loader.workers=0", "deterministic=true", "precision=fp32"
    folders = (run(*keys, f"cuda_graph={each}", run_dir=f"{each}_") for each in ("false", "true"))
    eager, replayed = (weights(folder)["features.5.weight"] for folder in folders)
    assert eager.ndim == 4 and (replayed - eager).norm() < 0.05 * eager.norm()


@pytest.mark.parametrize("out", [(16, 16), (12, 24)])
@pytest.mark.parametrize("size", [(600, 800), (900, 600), (540, 960)])
def test_finetuning_crops_an_oblong_photo_anywhere_and_as_validation_shows_it(size, out, tiny):
    recipe = "experiment=finetune", "model=small", "model.pretrained=false"
    dataset = assemble(*tiny, *recipe, f"image_size={list(out)}").dataset
    views = dataset.crop_params(Job("train", 0, np.arange(500)), np.tile(size, (500, 1)))[0]
    (left, top, width, height), zoom = views.T[:4], min(size[0] / out[0], size[1] / out[1])
    assert np.median(width / height) == pytest.approx(out[1] / out[0], rel=0.12)
    assert np.median(width * height) == pytest.approx(0.9 * zoom**2 * out[0] * out[1], rel=0.05)
    assert np.unique(views[:, :4], axis=0, return_counts=True)[1].max() < 15
    assert max(left.min(), top.min()) < 10
    assert (left + width).max() > size[1] - 10 and (top + height).max() > size[0] - 10
