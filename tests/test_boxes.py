"""Boxes and keypoints follow their image, as under torchvision's transforms."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from running import STRATEGIES, refusal
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

import feedline
from feedline.data import plan
from feedline.errors import UserError

SIZE = 40, 48
MOVING = {"vflip": 0.5, "quarter_turns": True, "rotate": 30, "pad": 5}


def item(k):
    rng, count = np.random.default_rng(k), k % 4
    corners = rng.uniform(0, 35, (count, 2))
    target = {
        "boxes": np.hstack([corners, corners + rng.uniform(2, 20, (count, 2))]).tolist(),
        "labels": list(range(count)),
        "keypoints": rng.uniform(0, 40, (count, 3, 2)).tolist(),
        "mass": [10 * k + n for n in range(count)],
        "id": k,
    }
    return torch.zeros(3, SIZE[0] + k, SIZE[1], dtype=torch.uint8), target


def steps_of(loader, k, view, options):
    """torchvision's functions, with the numbers that the loader drew for this sample."""
    dataset, job = loader.feed.dataset, plan.Job(loader.split, 0, np.array([k]))
    size = list(dataset.read(job.split, k)["image"].shape[1:])
    left, top, width, height, *new, x, y, flip = dataset.crop_params(job, np.array([size]))[view][0]
    out = list(dataset.views_of(job.split)[view].size)

    def draws(name, count=1):
        return plan.uniform(job.indices, count, "augment", name, 0, 0, *[view] * (view > 0))[0]

    yield lambda each: F.resize(each, size)
    yield lambda each: F.resized_crop(each, top, left, height, width, [int(new[1]), int(new[0])])
    yield lambda each: F.crop(each, y, x, *out)
    yield F.horizontal_flip if flip else lambda each: each
    if "pad" in options:
        yield F.vertical_flip if draws("vflip")[0] < 0.5 else lambda each: each
        yield lambda each: F.rotate(each, 90 * int(4 * draws("quarter_turns")[0]))
        yield lambda each: F.rotate(each, 30 * (2 * draws("rotate")[0] - 1))
        yield lambda each: F.crop(F.pad(each, [5]), *(11 * draws("pad", 2)).astype(int), *out)


def expected(loader, k, view, options):
    image, target = item(k)
    canvas = {"canvas_size": image.shape[1:]}
    boxes = tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", **canvas)
    boxes = F.clamp_bounding_boxes(boxes)
    keypoints = tv_tensors.KeyPoints(target["keypoints"], **canvas)
    kept = torch.ones(len(boxes), dtype=torch.bool)
    for step in steps_of(loader, k, view, options):
        boxes, keypoints = step(boxes), step(keypoints)
        kept &= (boxes[:, 2:] > boxes[:, :2] + 1e-3).all(dim=1)
    found = {
        "boxes": boxes,
        "keypoints": keypoints,
        "labels": target["labels"],
        "mass": target["mass"],
    }
    return {
        name: torch.as_tensor(each).as_subclass(torch.Tensor)[kept] for name, each in found.items()
    }


CASES = [(name, {"max_side": 50, **MOVING}) for name in STRATEGIES] + [
    ("naive", {"fit": True, "image_size": (24, 40)}),
    ("naive", {"split": "val", "image_size": (16, 32)}),
    ("gpu_preprocess", {"views": [{}, {"image_size": 16}], **MOVING}),
]


@pytest.mark.parametrize(("strategy", "options"), CASES)
def test_they_move_as_under_torchvision(strategy, options, device):
    given = {"image_size": 32, "workers": 0, "strategy": strategy, "device": device} | options
    with feedline.Loader(list(map(item, range(24))), 24, **given) as loader:
        (batch,) = loader
    names, removed = ("boxes", "keypoints", "labels", "mass"), 0
    for view in range(2 if "views" in options else 1):
        own = {name: batch[name][view] if "views" in options else batch[name] for name in names}
        for row, k in enumerate(batch["id"].tolist()):
            found = {name: own[name][row] for name in names}
            assert found["boxes"].device.type == device and found["labels"].dtype == torch.int64
            if k % 4:
                wanted = expected(loader, k, view, options)
                torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0, check_device=False)
            else:
                assert [each.shape for each in found.values()] == [(0, 4), (0, 3, 2), (0,), (0,)]
            removed += k % 4 - len(found["boxes"])
    assert removed or "fit" in options


def photo(k, kind):
    """A white box on black, with each EXIF orientation in turn."""
    pixels, exif = np.zeros((60, 90), np.uint8), Image.Exif()
    pixels[10:40, 20:45], exif[0x0112] = 255, 1 + k % 8
    Image.fromarray(pixels).convert("RGB").save(file := io.BytesIO(), kind, exif=exif)
    return {"image": file.getvalue(), "boxes": [[20, 10, 45, 40]], "keypoints": [[[32, 24.5, 2]]]}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_a_box_stays_on_its_pixels_through_exif(kind, device, nvjpeg_calls):
    options = {
        "fit": True,
        "max_side": 70,
        "mean": [0],
        "std": [1],
        **MOVING,
        "rotate": 0,
        "pad": 2,
    }
    data = [photo(k, kind) for k in range(16)]
    with feedline.Loader(
        data, 16, image_size=64, workers=0, strategy="gpu_decode", device=device, **options
    ) as loader:
        (batch,) = loader
    assert bool(nvjpeg_calls) == (kind == "JPEG")
    for image, (box,), ((point,),) in zip(batch["image"], batch["boxes"], batch["keypoints"]):
        y, x = (image[0] > 0.5).nonzero().T
        assert (torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1]) - box).abs().max() <= 1
        assert (point[:2] - (box[:2] + box[2:]) / 2).abs().max() < 1.5 and point[2] == 2


def first_batch(fields, **options):
    data = [{"image": torch.zeros(3, 8, 8, dtype=torch.uint8), **fields}] * 4
    with feedline.Loader(
        data, 4, image_size=16, workers=0, scale=None, flip=1, **options
    ) as loader:
        return next(iter(loader))


def test_without_boxes_labels_and_keypoints_are_stacked():
    batch = first_batch({"target": 0, "labels2": [1, 2], "keypoints": [[1.0, 2.0]]})
    assert batch["keypoints"].tolist() == [[[13, 4]]] * 4 and batch["labels2"].shape == (4, 2)


def test_boxes_may_be_too_rare_for_the_survey():
    blank = {"image": torch.zeros(3, 4, 4), "boxes": [], "labels": []}
    data = [blank] * 1001 + [blank | {"boxes": [[1, 1, 2, 3]], "labels": [7]}] + [blank] * 998
    with feedline.Loader(data, 2000, split="val", image_size=None, workers=0) as loader:
        (batch,) = loader
    assert torch.cat(batch["boxes"]).tolist() == [[1, 1, 2, 3]]
    torch.testing.assert_close(torch.cat(batch["labels"]), torch.tensor([7]))


BOX = {"boxes": [[1, 1, 4, 4]]}
XYWH = tv_tensors.BoundingBoxes([[1, 1, 4, 4]], format="XYWH", canvas_size=(8, 8))


@pytest.mark.parametrize(
    ("fields", "options", "said"),
    [
        (BOX, {"trivial": True}, 'trivial cannot transform "boxes"'),
        (BOX | {"target": [0.5, 1.0]}, {"cutmix": 1}, 'cannot transform "boxes"'),
        (BOX, {"transform": F.invert}, "boxes or keypoints behind"),
        (BOX | {"labels": [1, 2]}, {}, '"labels" has no entry for each'),
        (BOX | {"score": [0.5]}, {}, '"score" has as many entries as there are boxes'),
        (BOX | {"masks": np.ones((1, 8, 8)), "area": [1]}, {}, '"masks" has'),
        ({"boxes": [[5, 5, 2, 2]]}, {}, "left, top, right and bottom"),
        ({"boxes": XYWH}, {}, "format XYXY"),
    ],
)
def test_what_would_be_wrong_is_refused(fields, options, said):
    with pytest.raises(UserError, match=said):
        first_batch(fields, **options)


def labelled():
    return [{"image": item(k)[0], "target": k % 2, **item(k)[1]} for k in range(24)]


def test_a_frozen_network_is_refused(tiny):
    keys = *tiny[2:], "data=torch", "data.train._target_=test_boxes.labelled", "augment=model"
    assert 'augment.model cannot move "boxes"' in refusal(*keys)
