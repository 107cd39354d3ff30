"""Each example equals a few lines of plain PyTorch, resumes exactly, and runs on two ranks."""

import copy
from collections import Counter
from itertools import permutations, product

import pytest
import torch
import torch.nn.functional as F
from running import REPO, assert_same_weights, command, refusal, run, summary, weights
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_editing import STEADY, training_batches
from test_methods import descend
from torch import nn

import feedline
from examples import dino, fixmatch, gan
from models.small import SmallNet

CONF = f"hydra.searchpath=[file://{REPO}/examples/conf]"  # as --config-dir examples/conf
SMALL = {
    "dino": ("task.neighbours=3", "task.prototypes=16"),
    "triplets": ("sampler.k=4",),
    "fixmatch": ("task.batch_size=8", "task.threshold=0.4", "sampler.length=48"),
}


def keys_of(name, tiny):
    sgd = "optim=sgd", "optim.lr=0.05", "optim.momentum=0", "optim.weight_decay=0"
    return CONF, f"experiment={name}", *tiny, *STEADY, *sgd, *SMALL[name]


def trained(keys):
    """A run that was stopped and continued, after checking that it equals an unbroken one."""
    run(*keys, "max_steps=5")
    assert_same_weights(folder := run(*keys), whole := run(*keys, run_dir="whole"))
    assert summary(folder)["val"] == summary(whole)["val"]
    return folder


def first_network(outputs):
    torch.manual_seed(0)
    return SmallNet(3, outputs)


@torch.no_grad()
def embedded(network, data):
    loader = feedline.Loader(data, split="val", holdout=0, image_size=16, device="cpu", workers=0)
    images, targets = next(iter(loader))
    return network(images), targets


def test_dino(tiny, photos):
    folder = trained(keys := keys_of("dino", tiny))
    torch.manual_seed(1)
    head = dino.Head(64, 16)
    student = nn.Sequential(first_network(64), head)
    teacher, centre = copy.deepcopy(student).requires_grad_(False), torch.zeros(16)
    optimizer = torch.optim.SGD(student.parameters(), 0.05)
    for batch in training_batches(*keys):
        said, wanted = [*map(student, batch.images)], [*map(teacher, batch.images[:2])]
        losses = [
            F.cross_entropy(said[j] / 0.1, ((wanted[i] - centre) / 0.04).softmax(1))
            for i, j in product(range(2), range(6))
            if i != j
        ]
        descend(optimizer, sum(losses) / 10)
        centre = 0.9 * centre + 0.1 * torch.cat(wanted).mean(0)
        for own, new in zip(teacher.parameters(), student.parameters()):
            own.copy_(0.95 * own + 0.05 * new.detach())
    torch.testing.assert_close(weights(folder), student[0].state_dict(), atol=1e-4, rtol=0)
    bank, val = (embedded(teacher[0], photos / split) for split in ("train", "val"))
    knn = 100 * KNeighborsClassifier(3, metric="cosine").fit(*bank).score(*val)
    assert summary(folder)["val"]["knn"] == pytest.approx(knn)

    scored = run(CONF, "mode=eval", "weights=run/last.pt", "device=cpu", run_dir="eval")
    assert summary(scored)["val"] == summary(folder)["val"]
    command(*keys, "nproc=2", "run_dir=two")
    assert_same_weights("two", folder, 1e-4)


def test_triplets(tiny, photos):
    folder = trained(keys := keys_of("triplets", tiny))
    network = first_network(64)
    optimizer = torch.optim.SGD(network.parameters(), 0.05)
    for batch in training_batches(*keys):
        assert sorted(Counter(batch.targets.tolist()).values()) == [4, 4, 4]
        points, of = F.normalize(network(batch.images)), batch.targets.tolist()
        triplets = [(a, p, n) for a, p, n in permutations(range(12), 3) if of[a] == of[p] != of[n]]
        losses = F.triplet_margin_with_distance_loss(
            *points[torch.tensor(triplets).T],
            distance_function=lambda one, other: (one - other).square().sum(dim=1),
            margin=0.2,
            reduction="none",
        )
        descend(optimizer, losses[losses > 0].mean())
    torch.testing.assert_close(weights(folder), network.state_dict(), atol=1e-4, rtol=0)
    points, targets = embedded(network, photos / "val")
    nearest = NearestNeighbors(n_neighbors=1, metric="cosine").fit(points).kneighbors()[1][:, 0]
    recall = 100 * (targets[nearest] == targets).double().mean().item()
    assert summary(folder)["val"]["recall_at_1"] == pytest.approx(recall)
    command(*keys, "nproc=2", "run_dir=two")
    assert summary("two")["steps"] == 8


def test_fixmatch(tiny, photos):
    folder = trained(keys := keys_of("fixmatch", tiny))
    network, views = first_network(3), [fixmatch.WEAK, fixmatch.STRONG]
    optimizer, used = torch.optim.SGD(network.parameters(), 0.05), 0
    more = feedline.Loader(
        photos / "train", 8, image_size=16, scale=None, views=views, device="cpu"
    )
    for batch, unlabelled in zip(training_batches(*keys), more.batches(0, 8), strict=True):
        weak, strong = map(network, unlabelled.images)
        sure = weak.softmax(1).amax(1) >= 0.4
        agreement = F.cross_entropy(strong[sure], weak[sure].argmax(1), reduction="sum") / 8
        descend(optimizer, F.cross_entropy(network(batch.images), batch.targets) + agreement)
        used += sure.sum()
    assert 0 < used < 64
    torch.testing.assert_close(weights(folder), network.state_dict(), atol=1e-4, rtol=0)
    command(*keys, "nproc=2", "run_dir=two")
    assert_same_weights("two", folder, 1e-4)
    assert "task.unlabelled has changed" in refusal(*keys, f"task.unlabelled={photos}/train/ant")


def test_gan():
    options = "--batch-size=8", "--width=4"
    for steps in 2, 4:
        gan.train(gan.parse(["run", f"--steps={steps}", *options]), torch.device("cpu"))
    torch.manual_seed(0)
    generator, critic = gan.make_generator(4), gan.make_critic(4)
    opt_g, opt_c = (
        torch.optim.Adam(m.parameters(), 4e-4, (0.5, 0.999)) for m in (generator, critic)
    )
    half = {"mean": [0.5] * 3, "std": [0.5] * 3}
    loader = feedline.Loader(gan.discs(), 8, image_size=32, scale=None, device="cpu", **half)

    def loss(images, label):
        return F.binary_cross_entropy_with_logits(critic(images), torch.full((8, 1), label))

    for step, batch in enumerate(loader.batches(0, 4), 1):
        torch.manual_seed(step)
        fakes = generator(torch.randn(8, gan.NOISE))
        descend(opt_c, loss(batch.images, 1.0) + loss(fakes.detach(), 0.0))
        descend(opt_g, loss(fakes, 1.0))
    for name, network in ("generator", generator), ("critic", critic):
        torch.testing.assert_close(
            weights("run", key=name), network.state_dict(), atol=1e-4, rtol=0
        )
    assert "train/drawn" in EventAccumulator("run").Reload().Tags()["images"]

    for folder, steps in ("two", 2), ("two", 4), ("whole", 4):
        command(folder, f"--steps={steps}", "--nproc=2", *options, script="examples/gan.py")
    for name in "generator", "critic":
        torch.testing.assert_close(
            weights("two", key=name), weights("whole", key=name), atol=0, rtol=0
        )
