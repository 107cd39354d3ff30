import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import RandomResizedCrop as Reference

from feedline.data.images import crops
from feedline.data.plan import Plan, uniform

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def batches(plan, start, stop):
    return [job.indices.tolist() for job in plan.train_jobs(start, stop)]


@quick
@given(st.integers(24, 200), st.sampled_from([1, 2, 3, 4]), st.integers(0, 40), st.integers(0, 9))
def test_ranks_slice_one_global_batch_from_any_step(size, world_size, start, seed):
    whole = batches(Plan(size, 0, 12, seed), 0, 50)[start:]
    ranks = [batches(Plan(size, 0, 12, seed, r, world_size), start, 50) for r in range(world_size)]
    assert np.hstack(ranks).tolist() == whole


def test_an_epoch_takes_each_sample_once_in_an_order_of_its_own():
    orders = [
        np.ravel(batches(Plan(100, 0, 10, seed), 10 * epoch, 10 * epoch + 10)).tolist()
        for seed in (0, 1)
        for epoch in (0, 1)
    ]
    assert all(sorted(order) == list(range(100)) for order in orders)
    assert len({tuple(order) for order in orders}) == 4


@quick
@given(st.integers(1, 60), st.sampled_from([1, 2, 3, 6]))
def test_validation_takes_each_sample_once(size, world_size):
    jobs = [job for r in range(world_size) for job in Plan(0, size, 6, 0, r, world_size).val_jobs()]
    assert sorted(np.concatenate([job.indices for job in jobs])) == list(range(size))


def test_draws_are_uniform_independent_and_belong_to_their_sample():
    draws = uniform(np.arange(20_000), 4, "crop", 0, 0)
    next_epoch = uniform(np.arange(20_000), 4, "crop", 0, 1)
    assert np.abs(np.sort(draws, axis=0) - np.linspace(0, 1, 20_000)[:, None]).max() < 0.015
    assert np.abs(np.corrcoef(np.hstack([draws, next_epoch]).T) - np.eye(8)).max() < 0.03
    assert (uniform(np.array([77, 5]), 4, "crop", 0, 0) == draws[[77, 5]]).all()


@pytest.mark.parametrize("size", [(375, 500), (500, 120), (20, 900)])
def test_random_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    image, count = torch.empty(3, *size), 2000
    theirs = np.array(
        [Reference.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(count)]
    )
    draws = uniform(np.arange(count), crops.DRAWS, "test")
    views = crops.RandomResizedCrop()(np.tile(size, (count, 1)), draws, (224, 224))
    for mine, reference in zip(views[:, [1, 0, 3, 2]].T, theirs.T):  # Kolmogorov-Smirnov
        cdfs = [np.searchsorted(np.sort(x), np.arange(901), "right") for x in (mine, reference)]
        assert np.abs(cdfs[0] - cdfs[1]).max() / count < 0.06
    assert views[:, 8].mean() == pytest.approx(0.5, abs=0.04)


@quick
@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(1, 300), st.integers(1, 300))
def test_views_stay_inside_any_image(height, width, out_height, out_width):
    sizes, draws = np.tile((height, width), (50, 1)), uniform(np.arange(50), crops.DRAWS, width)
    for crop in crops.RandomResizedCrop(), crops.RandomWindow(), crops.CentreCrop():
        views = crop(sizes, draws, (out_height, out_width))
        left, top, w, h, new_w, new_h, x, y, _ = views.T
        assert (views >= 0).all() and (w > 0).all() and (h > 0).all()
        assert (left + w <= width).all() and (top + h <= height).all()
        assert (x + out_width <= new_w).all() and (y + out_height <= new_h).all()


def test_a_window_on_a_square_image_is_the_usual_crop():
    sizes = np.arange(1, 2001).repeat(2).reshape(-1, 2)
    draws = uniform(np.arange(2000), crops.DRAWS)
    usual, window = crops.RandomResizedCrop((0.8, 1)), crops.RandomWindow((0.8, 1))
    assert np.array_equal(window(sizes, draws, (224, 224)), usual(sizes, draws, (224, 224)))


def test_random_crops_have_about_the_shape_of_an_oblong_output():
    draws = np.random.default_rng(0).random((500, crops.DRAWS))
    views = crops.RandomResizedCrop()(np.full((500, 2), 900), draws, (20, 60))
    assert (
        2.2
        < (views[:, 2] / views[:, 3]).min()
        < 2.5
        < 3.7
        < (views[:, 2] / views[:, 3]).max()
        < 4.1
    )
