"""Without a GPU, these run under Triton's interpreter."""

import numpy as np
import pytest
import torch
from photos import photo, training_crop, validation_crop
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

pytest.importorskip("triton")
from feedline.data import plan
from feedline.data.images import crops
from feedline.data.images.decoded import Decoded
from feedline.data.images.kernel import fused_crop


@pytest.fixture(autouse=True)
def interpreter_or_gpu(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")


def params_of(images, crop, out):
    sizes = np.array([image.shape[1:] for image in images])
    return crop(sizes, plan.uniform(np.arange(len(images)), crops.DRAWS, "test"), out)


def table_of(images, device):
    return Decoded.of({k: (image.to(device), 0) for k, image in enumerate(images)})


def in_unit_range(images, crop_params, size, device, mode="bilinear"):
    affine = torch.tensor([[1 / 255] * 3, [0.0] * 3], device=device)
    return fused_crop(table_of(images, device), crop_params, (size, size), affine, mode).cpu()


def test_crops_match_pillow(device):
    sizes = [(90, 60), (41, 133), (24, 24), (9, 11), (1, 1), (300, 7)]
    pictures = [photo(seed, *size) for seed, size in enumerate(sizes)]
    images = [pil_to_tensor(picture) for picture in pictures]
    crop_params = params_of(images, crops.RandomResizedCrop(), (21, 21))
    assert set(crop_params[:, 8]) == {0, 1}
    for result, picture, view in zip(
        in_unit_range(images, crop_params, 21, device), pictures, crop_params
    ):
        assert (result - training_crop(picture, view, 21)).abs().max() < 1.1 / 255
    crop_params = params_of(images, crops.CentreCrop(), (21, 21))
    for result, picture in zip(in_unit_range(images, crop_params, 21, device), pictures):
        assert (result - validation_crop(picture, 21)).abs().max() < 1.1 / 255


def test_fine_stripes_in_a_large_photo_are_antialiased(device):
    width, size = (4000, 224) if device == "cuda" else (200, 11)  # the interpreter is slow
    stripes = np.zeros((width * 3 // 4, width, 3), np.uint8)
    stripes[:, ::3], stripes[::2, :, 1] = 255, 90
    picture = Image.fromarray(stripes)
    images = [pil_to_tensor(picture)]
    (result,) = in_unit_range(
        images, params_of(images, crops.CentreCrop(), (size, size)), size, device
    )
    assert (result - validation_crop(picture, size)).abs().max() < 1.1 / 255


def test_bicubic_matches_pillow_also_where_it_overshoots(device):
    edge = Image.new("RGB", (9, 9))
    edge.paste("white", (4, 0, 9, 9))
    for picture in photo(0, 90, 60), photo(1, 10, 13), edge:
        images = [pil_to_tensor(picture)]
        crop_params = params_of(images, crops.CentreCrop(), (21, 21))
        (result,) = in_unit_range(images, crop_params, 21, device, "bicubic")
        errors = 255 * (result - validation_crop(picture, 21, "bicubic")).abs()
        assert errors.mean() < 0.4 and errors.max() < 4  # Pillow also clips between its two passes
        assert result.min() >= 0 and result.max() <= 1 + 1e-6


@pytest.mark.parametrize(("channels", "mode"), [(1, "bilinear"), (3, "bicubic"), (5, "bilinear")])
def test_any_channels_and_strides_match_interpolate(channels, mode, device):
    torch.manual_seed(0)
    images = [
        torch.randn(channels, 30, 45, device=device),
        torch.randn(50, 20, channels, device=device).permute(2, 0, 1),
        torch.randn(channels, 33, 18, device=device).transpose(1, 2),  # as EXIF rotation leaves it
    ]
    affine = torch.randn(2, channels, device=device)
    for crop in crops.RandomResizedCrop(), crops.CentreCrop():
        crop_params = params_of(images, crop, (10, 15))
        expected = [
            crops.crop_one(*pair, (10, 15), affine, mode) for pair in zip(images, crop_params)
        ]
        result = fused_crop(table_of(images, device), crop_params, (10, 15), affine, mode)
        torch.testing.assert_close(result, torch.stack(expected), atol=1e-4, rtol=0)
