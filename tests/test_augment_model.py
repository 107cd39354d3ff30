"""augment=model: a frozen network between the loader and the loop."""

import pytest
import torch
import torch.nn.functional as F
from running import (
    STRATEGIES,
    all_batches,
    assert_same_weights,
    command,
    loading,
    refusal,
    run,
    summary,
    weights,
)

ADDS = "augment=model", "augment.model._target_=probes.AddsItsDraw", "precision=fp32"
FEATURES = "augment=model", "augment.model._target_=probes.to_features", "augment.model.draws=0"


def draws_seen(*arguments):
    """By split, epoch and sample."""
    plain, seen = all_batches(*arguments), {}
    with loading(*arguments, *ADDS) as (_, jobs, batches):
        for job, before, after in zip(jobs, plain, batches, strict=True):
            assert not after.images.requires_grad and torch.equal(before.targets, after.targets)
            added = (after.images - before.images).flatten(1)
            assert added.std(dim=1).max() < 1e-5
            for index, draw in zip(job.indices, added.mean(dim=1).tolist()):
                seen[job.split, job.epoch, index] = draw
    return seen


@pytest.mark.parametrize("loader", STRATEGIES)
def test_a_samples_draws_are_its_own_under_every_loader(loader, device, tiny):
    seen = draws_seen(*tiny, f"loader={loader}", f"device={device}", "loader.workers=2")
    assert seen == pytest.approx(draws_seen(*tiny, "batch_size=8"), abs=1e-5)
    training = {round(draw, 6) for key, draw in seen.items() if key[0] == "train"}
    assert len(training) == 2 * 48 and 0 < min(training) < 0.1 and 0.9 < max(training) < 1
    assert all(abs(draw) < 1e-5 for key, draw in seen.items() if key[0] == "val")


def test_it_stays_out_of_ddp_and_the_checkpoint(device, tiny):
    arguments = *tiny, "augment=model", f"device={device}", "precision=fp32", "backend=gloo"
    command(*arguments, "nproc=2", "run_dir=two")
    assert_same_weights(run(*arguments), "two", 1e-4)
    with_it, without = weights("two"), weights(run(*tiny, run_dir="plain"))
    assert with_it.keys() == without.keys()
    assert not torch.allclose(with_it["head.1.weight"], without["head.1.weight"], atol=1e-4)


def test_preprocessing_may_change_the_shape(device, tiny):
    state = {"weight": torch.randn(5, 3, 2, 2), "bias": torch.randn(5)}
    torch.save(state, "my net.pt")
    own = *FEATURES, "augment.model.validate=true", "augment.model.weights=my net.pt"
    for before, after in zip(all_batches(*tiny), all_batches(*tiny, *own), strict=True):
        torch.testing.assert_close(after.images, F.conv2d(before.images, **state, stride=2))
    trained = run(*tiny, *own, f"device={device}", "cuda_graph=true", "loader=auto")
    scored = run(
        *tiny, f"device={device}", "mode=eval", "weights=run/last.pt", *FEATURES, run_dir="scored"
    )
    assert summary(scored)["val"] == pytest.approx(summary(trained)["val"], rel=1e-3)


def test_it_can_be_added_to_images_that_are_not_cropped(tiny):
    whole = *tiny, "augment=none"
    added = "+augment.model={_target_:probes.AddsItsDraw,draws:1}"
    change = all_batches(*whole, added)[0].images - all_batches(*whole)[0].images
    assert change.min() > 0 and change.flatten(1).std(dim=1).max() < 1e-5


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("seed=0", "turns [3, 16, 16] into [5, 8, 8]"),
        ("augment.model._target_=probes.flattens", "must return one tensor"),
        ("augment.model._target_=probes.nothing", "probes.nothing"),
        ("augment.model.draws=3", "augment.model.draws=3"),
        ("augment.model.draws=-1", "greater than or equal to 0"),
        ("augment.model.weights=absent.pt", "absent.pt is not a file"),
        ("augment.model.weights=other.pt", "other.pt is not a state dict of probes.to_features"),
    ],
)
def test_mistakes_are_explained(change, expected, tiny):
    torch.save({"other": torch.ones(1)}, "other.pt")
    assert expected in refusal(*tiny, *FEATURES, change)
