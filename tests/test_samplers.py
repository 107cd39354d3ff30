"""Any torch Sampler orders the training set, alike on any number of ranks and after a resume."""

import threading

import numpy as np
import pytest
import torch
from methods import Restless
from running import ONE_LEVEL, STRATEGIES, assert_same_weights, command, refusal, run, summary
from test_editing import training_batches
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import feedline
from feedline.data.samplers import Orders
from feedline.errors import UserError

NUMBERED = TensorDataset(
    torch.randint(256, (40, 3, 12, 12), dtype=torch.uint8), torch.arange(40.0)[:, None]
)
RESTLESS = "+sampler._target_=methods.Restless"


def loader(sampler, batch_size=6, **keys):
    keys = {"image_size": 8, "workers": 0, "device": "cpu"} | keys
    return feedline.Loader(NUMBERED, batch_size, sampler=sampler, **keys)


def order_of(batches):
    return [int(number) for batch in batches for number in batch.targets]


def test_the_order_is_the_samplers_own():
    sampler = DistributedSampler(NUMBERED, num_replicas=1, rank=0, seed=5)
    found = order_of(loader(sampler, 8).batches(0, 10))
    for epoch in 0, 1:
        sampler.set_epoch(epoch)
        assert found[40 * epoch : 40 * epoch + 40] == list(sampler)


@pytest.mark.parametrize(
    ("sampler", "steps"),
    [
        (RandomSampler(NUMBERED), 6),
        (RandomSampler(NUMBERED, True, 60, torch.Generator()), 10),
        (SubsetRandomSampler(torch.arange(5, 17)), 2),
        (WeightedRandomSampler([1] * 3 + [0] * 37, 18), 3),
        (Restless(NUMBERED), 6),
    ],
)
def test_ranks_and_resumed_runs_get_the_same_batches_and_epochs_do_not(sampler, steps):
    whole = loader(sampler)
    state, batches = torch.get_rng_state(), list(whole.batches(0, 3 * steps))
    assert len(whole) == steps and torch.equal(state, torch.get_rng_state())
    assert order_of(batches[:steps]) != order_of(batches[steps : 2 * steps])
    assert order_of(batches) != order_of(loader(sampler, seed=1).batches(0, 3 * steps))
    first = 2 * steps - 1
    halves = [loader(sampler, 3, rank=k, world_size=2).batches(first, 3 * steps) for k in (0, 1)]
    for batch, *parts in zip(batches[first:], *halves, strict=True):
        assert torch.equal(batch.images, torch.cat([part.images for part in parts]))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_sample_that_repeats_in_a_batch_gets_other_crops(strategy, device):
    thrice, keys = Restless(NUMBERED), {"erase": 1.0, "scale": (0.1, 0.3)}
    with loader(thrice, strategy=strategy, device=device, **keys) as own:
        found = [batch.images.cpu() for batch in own.batches(0, 18)]
    for images, expected in zip(found, loader(thrice, strategy="pinned", **keys).batches(0, 18)):
        assert len(images.unique(dim=0)) == 6
        assert (images - expected.images).abs().mean() < ONE_LEVEL


def test_no_order_is_drawn_in_a_loaders_thread(monkeypatch):
    """It would share the global generators with the training step."""
    draw, threads = Orders.draw, set()
    monkeypatch.setattr(Orders, "draw", lambda *a: threads.add(threading.get_ident()) or draw(*a))
    with loader(SubsetRandomSampler(range(6)), strategy="gpu_decode", workers=2) as short:
        assert len(list(short.batches(0, 30))) == 30
    assert threads == {threading.get_ident()}


class Unseeded(Restless):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(40))


class Growing(Restless):
    def set_epoch(self, epoch):
        self.indices = self.indices[: 12 + epoch]

    def __iter__(self):
        return iter(self.indices)


@pytest.mark.parametrize(
    ("sampler", "words"),
    [
        (DistributedSampler(NUMBERED, 2, 0), "num_replicas=1"),
        (BatchSampler(RandomSampler(NUMBERED), 6, True), "single indices"),
        (SubsetRandomSampler(range(30, 50)), "from 0 to 39"),
        (WeightedRandomSampler([0.1, 0.9], 18), "one for each of the 40"),
        (Unseeded(NUMBERED), "another order each time"),
        (Growing(NUMBERED), "Every epoch needs the same number"),
    ],
)
def test_a_sampler_that_cannot_be_shared_out_is_refused(sampler, words):
    with pytest.raises(UserError, match=words):
        list(loader(sampler).batches(0, 4))


def test_train_py_takes_a_sampler_as_loader_does(tiny, photos):
    sampler = Restless(range(48))
    own = feedline.Loader(photos, 12, image_size=16, sampler=sampler, device="cpu", workers=0)
    for one, other in zip(training_batches(*tiny, RESTLESS), own.batches(0, 6), strict=True):
        assert torch.equal(one.targets, other.targets)
        assert (one.images - other.images).abs().max() < 1e-5

    whole = run(*tiny, RESTLESS, run_dir="whole")
    assert summary(whole)["steps"] == 6
    run(*tiny, RESTLESS, "max_steps=4")
    assert "sampler._target_ was" in refusal(
        *tiny, "+sampler._target_=torch.utils.data.RandomSampler"
    )
    assert_same_weights(run(*tiny, RESTLESS), whole)
    command(*tiny, RESTLESS, "nproc=2", "run_dir=two")
    assert_same_weights("two", whole, 1e-5)
    assert "a sampler too" in refusal(*tiny, RESTLESS, "balance=sampling", run_dir="both")
