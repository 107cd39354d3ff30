"""image_size_schedule, and the smaller copies that pack.py makes."""

import io
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from running import (
    ONE_LEVEL,
    STRATEGIES,
    assemble,
    assert_same_weights,
    refusal,
    run,
    sources_of,
    summary,
)
from test_editing import training_batches

import feedline
import pack
from feedline.data import samples
from feedline.data.decoding import growth_after

SCHEDULE = "image_size_schedule=[[0,8],[1,[12,10]],[2,16]]"
COLOURS = np.array([[250, 10, 10], [10, 250, 10], [10, 10, 250]], np.uint8)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_epoch_has_the_batches_of_a_loader_of_its_size(strategy, photos, device):
    def loader(**keys):
        return feedline.Loader(photos, 24, device=device, workers=0, pad=1, **keys)

    schedule = [(1, 8), (2, (12, 10))]
    with loader(image_size=16, image_size_schedule=schedule, strategy=strategy) as scheduled:
        for epoch, size in enumerate([16, 8, (12, 10), (12, 10)]):
            fixed = loader(image_size=size, strategy="pinned").batches(2 * epoch)
            for (images, _), expected in zip(scheduled, fixed, strict=True):
                assert images.shape == expected.images.shape
                assert (images - expected.images).abs().mean() < ONE_LEVEL


def test_a_view_with_its_own_size_keeps_it(photos):
    keys = {"image_size_schedule": [(0, 8)], "views": [{}, {"image_size": 4}], "workers": 0}
    views, _ = next(iter(feedline.Loader(photos, 4, **keys)))
    assert [view.shape[2:] for view in views] == [(8, 8), (4, 4)]


def test_a_scheduled_run_resumes_exactly_and_validates_at_its_size(tiny):
    keys = *tiny, "epochs=3", SCHEDULE
    sizes = [tuple(batch.images.shape[2:]) for batch in training_batches(*keys)]
    assert sizes == [(8, 8)] * 4 + [(12, 10)] * 4 + [(16, 16)] * 4
    whole = run(*keys, run_dir="whole")
    assert (whole / "feedline.log").read_text().count("The ceiling, the speed") == 3
    early = summary(run(*keys, "max_steps=3"))["val"]
    scored = run(*tiny, "mode=eval", "weights=run/last.pt", run_dir="scored")
    assert summary(scored)["val"] == pytest.approx(early)
    assert "image_size_schedule was" in refusal(*keys, "image_size_schedule=[[0,8]]")
    assert_same_weights(run(*tiny, "epochs=3"), whole)


@pytest.mark.parametrize("schedule", ["[8,16]", "[[1,8],[0,16]]", "[[0,0]]", "[[0.5,8]]"])
def test_a_faulty_schedule_is_refused(schedule, tiny):
    assert "pairs of a first epoch" in refusal(*tiny, f"image_size_schedule={schedule}")


def test_a_vit_is_refused_at_the_start_with_advice_that_works(tiny):
    vit = "model=timm", "model.name=vit_tiny_patch16_224", "+model.depth=1", "+model.img_size=32"
    keys = *tiny, *vit, "image_size=32", "image_size_schedule=[[1,16]]"
    advice = refusal(*keys).partition("and add ")[2].split()[0]
    assert not Path("run/last.pt").exists() and summary(run(*keys, advice))["steps"] == 8


def packed(capsys, *keys):
    """The sources of the shards, opened with the keys that pack.py prints."""
    run(*keys, "out=packed", script=pack, run_dir=None)
    advice = capsys.readouterr().out.partition("Train on them with:")[2]
    return sources_of(*shlex.split(advice), "data.index_dir=indexes")


def test_large_photos_are_shrunk_as_pillow_would_and_small_ones_copied(capsys):
    y, x = np.mgrid[:60, :120]
    pixels = Image.fromarray(np.dstack([2 * x, 4 * y, x + y]).astype(np.uint8))
    (exif := Image.Exif())[274] = 6
    for split in "train", "val":
        (folder := Path("set", split, "a")).mkdir(parents=True)
        pixels.save(folder / "0.jpg", exif=exif, quality=95)
        pixels.save(folder / "1.bmp")
        pixels.resize((40, 20)).save(folder / "2.jpg")
    source = packed(capsys, "data.root=set", "data.max_side=40")["train"]
    for index, (name, size) in enumerate([("0.jpg", (20, 40)), ("1.bmp", (40, 20))]):
        copy = Image.open(io.BytesIO(source.read(index)[0]))
        expected = ImageOps.exif_transpose(Image.open(folder / name)).resize(size, Image.BILINEAR)
        assert (copy.size, copy.format, copy.getexif()) == (size, ["JPEG", "PNG"][index], {})
        assert np.abs(np.asarray(copy, float) - np.asarray(expected)).mean() < [3, 1][index]
    assert source.read(2) == ((folder / "2.jpg").read_bytes(), 0)

    (folder / "3.jpg").write_text("not a photo")
    assert "val/a/3.jpg" in refusal("data.root=set", "data.max_side=40", "out=b", script=pack)
    assert not Path("b").exists()


class Painted:
    """Photos of any EXIF orientation, whose colours show where their masks and boxes belong."""

    classes = ("ground", "left", "right")

    def __len__(self):
        return 8

    def name(self, index):
        return f"photo {index}"

    def read(self, index):
        mask = np.zeros((60, 90), np.uint8)
        mask[6:30, 9:33], mask[36:54, 45:84] = 1, 2
        (exif := Image.Exif())[274] = 1 + index
        Image.fromarray(COLOURS[mask]).save(file := io.BytesIO(), "JPEG", exif=exif, quality=95)
        boxes = np.array([[9, 6, 33, 30], [45, 36, 84, 54]])[: index % 3]
        return {
            "image": file.getvalue(),
            "mask": mask,
            "boxes": boxes,
            "labels": [1, 2][: index % 3],
        }


def painted(root, classes, training, **_):
    return {"train": Painted(), "val": Painted()}


def test_masks_and_boxes_shrink_with_their_images(capsys):
    sources = packed(
        capsys, "data._target_=test_small_crops.painted", "data.root=.", "data.max_side=30"
    )
    assert sources["val"].classes == list(Painted.classes)
    for index in range(8):
        sample = samples.read(sources["train"], index)
        shown = np.asarray(Image.open(io.BytesIO(sample["image"]))).argmax(axis=2)
        mask = np.asarray(Image.open(io.BytesIO(sample["mask"])))
        assert max(shown.shape) == 30 and (shown == mask).mean() > 0.95
        assert len(sample["boxes"]) == index % 3
        for box, label in zip(sample["boxes"], sample["labels"], strict=True):
            y, x = np.nonzero(mask == label)
            assert box == pytest.approx([x.min(), y.min(), x.max() + 1, y.max() + 1], abs=1e-3)
    batch = next(iter(feedline.Loader(sources["train"], 8, image_size=16, workers=0)))
    assert batch["mask"].shape == (8, 16, 16) and batch["labels"][0].dtype == torch.int64


def test_the_loader_knows_how_much_the_crops_will_grow(tiny):
    parts = assemble(*tiny, "image_size_schedule=[[0,8],[1,16]]")
    early, late = (list(parts.plan.train_jobs(step, step + 1)) for step in (0, 4))
    assert [growth_after(parts.dataset, jobs) for jobs in (early, late)] == [4, 1]
