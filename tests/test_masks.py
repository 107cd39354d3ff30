"""A mask shares all of its image's geometry, and experiment=segmentation learns from it."""

import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import sklearn.metrics
import torch
from PIL import Image, ImageOps
from running import (
    STRATEGIES,
    all_batches,
    assemble,
    assert_same_weights,
    command,
    refusal,
    rows,
    run,
    summary,
    weights,
)
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as reference

import feedline
from feedline.data.plan import BatchId
from feedline.errors import UserError

COLOURS = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255]], np.uint8)
EXACT = InterpolationMode.NEAREST_EXACT


def blocks(number):
    """A mask of three classes, in large blocks."""
    rng = np.random.default_rng(number)
    small = Image.fromarray(rng.integers(0, 3, (3, 4), dtype=np.uint8))
    return np.asarray(small.resize(rng.integers(41, 90, 2).tolist(), Image.Resampling.NEAREST))


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    """Each photo shows its own mask, in red, green and blue. Every EXIF orientation comes up."""
    root = tmp_path_factory.mktemp("painted")
    for split, numbers in ("train", range(16)), ("val", range(16, 23)):
        for part in "images", "masks":
            (root / split / part).mkdir(parents=True)
        for number in numbers:
            (exif := Image.Exif())[274] = number % 8 + 1
            photo = Image.fromarray(COLOURS[blocks(number)])
            photo.save(root / f"{split}/images/{number}.jpg", exif=exif, quality=95, subsampling=0)
            mask = Image.fromarray(blocks(number))
            mask.putpalette([9, 9, 9, 200, 0, 0, 5, 50, 99])
            mask.save(root / f"{split}/masks/{number}.png")
    return root


@pytest.fixture
def keys(tiny, painted):
    own = f"data.root={painted}", "image_size=[24,32]", "batch_size=8", "loader=pinned"
    return "experiment=segmentation", *tiny[2:], *own, "model._target_=test_masks.per_pixel"


def per_pixel(channels, outputs, **_):
    return torch.nn.Conv2d(channels, outputs, 1)


def upright_mask(image_path):
    mask = Image.open(str(image_path).replace("images", "masks").replace(".jpg", ".png"))
    mask.getexif()[274] = Image.open(image_path).getexif()[274]
    return np.array(ImageOps.exif_transpose(mask))


def near_a_tie(old, new):
    """Where a new pixel's centre is on an edge, and torchvision's float32 rounds either way."""
    return torch.from_numpy((2 * np.arange(new) + 1) * old % (2 * new) == 0)


@pytest.mark.parametrize("loader", STRATEGIES)
def test_masks_are_torchvisions_to_the_pixel_under_every_loader(loader, device, keys):
    parts = assemble(*keys)
    batches = all_batches(*keys, f"loader={loader}", f"device={device}", "loader.workers=2")
    jobs = [job for _, job in parts.plan.jobs_from(BatchId(1))]
    for job, batch, plain in zip(jobs, batches, all_batches(*keys), strict=True):
        assert batch["mask"].dtype == torch.int64 and torch.equal(
            batch["mask"].cpu(), plain["mask"]
        )
        assert (batch.images.cpu() - plain.images).abs().mean() < 0.02
        masks = [upright_mask(parts.dataset.sources[job.split].name(i)) for i in job.indices]
        views = parts.dataset.crop_params(job, np.array([mask.shape for mask in masks]))[0]
        for found, mask, view in zip(plain["mask"], masks, views.tolist()):
            left, top, width, height, new_width, new_height, x, y, flip = view
            crop = torch.from_numpy(mask)[None, top : top + height, left : left + width]
            crop = reference.resize(crop, [new_height, new_width], EXACT).long()
            crop[:, near_a_tie(height, new_height)] = crop[..., near_a_tie(width, new_width)] = -1
            borders = [-x, -y, 32 + x - new_width, 24 + y - new_height]
            expected = reference.pad(tv_tensors.Mask(crop), borders, 255)[0]
            expected = expected.flip(1) if flip else expected
            assert torch.equal(found[expected >= 0], expected[expected >= 0])


@pytest.mark.parametrize(
    "more",
    [
        "data.max_side=30",
        "augment.vflip=0.5 augment.quarter_turns=true image_size=32",
        "augment.rotate=40 augment.pad=5",
        "augment.views=2 augment.vflip=0.5 augment.blur=0.3",
    ],
)
def test_a_mask_stays_on_its_image(more, device, keys):
    plain = "augment.mean=0", "augment.std=1", f"device={device}", "loader=cached"
    for batch in all_batches(*keys, *plain, *more.split()):
        images, masks = (
            torch.cat(x) if isinstance(x, list) else x for x in (batch.images, batch["mask"])
        )
        shown = images.argmax(dim=1).where(images.amax(dim=1) > 0.25, 255)  # black is padding
        assert (shown == masks).float().mean() > 0.94
        assert set(masks.unique().tolist()) <= {0, 1, 2, 255}


@pytest.mark.parametrize("more", ["loader=gpu_decode", "loader=cached data.max_side=30"])
def test_images_with_masks_go_to_the_gpus_decoder(more, device, keys, nvjpeg_calls):
    found = all_batches(*keys, f"device={device}", *more.split())
    assert sum(len(files) for _, files in nvjpeg_calls) >= 23
    for batch, plain in zip(found, all_batches(*keys, *more.split()[1:]), strict=True):
        assert torch.equal(batch["mask"].cpu(), plain["mask"])
        assert (batch.images.cpu() - plain.images).abs().mean() < 0.1


def test_colour_changes_leave_a_mask_as_it_is(keys):
    colours = "augment.jitter=0.8", "augment.blur=1", "augment.solarize=1", "augment.erase=1"
    for one, other in zip(all_batches(*keys), all_batches(*keys, *colours), strict=True):
        assert torch.equal(one["mask"], other["mask"])


def as_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Pairs:
    classes = ()

    def __init__(self, form):
        self.form, self.name = form, str

    def __len__(self):
        return 8

    def read(self, index):
        return as_png(COLOURS[blocks(index)]), self.form(blocks(index))


@pytest.mark.parametrize(
    "form", [as_png, Image.fromarray, np.int64, lambda mask: torch.tensor(mask)[None]]
)
def test_a_pair_whose_target_is_a_mask_is_cropped_with_it(form):
    with feedline.Loader(Pairs(form), 8, image_size=32, mean=[0], std=[1], workers=0) as loader:
        ((images, masks),) = loader
    assert masks.shape == (8, 32, 32) and masks.dtype == torch.int64
    assert (images.argmax(dim=1) == masks).float().mean() > 0.98


def repaint(painted, change):
    for path in shutil.copytree(painted, Path("other")).glob("*/masks/*"):
        Image.fromarray(change(np.asarray(Image.open(path)))).save(path)
    return "data.root=other"


def test_masks_of_0_and_255_have_two_classes(keys, painted):
    root = repaint(painted, lambda mask: np.uint8(255) * (mask == 1))
    assert assemble(*keys, root).dataset.classes == ["0", "1"]
    for two, three in zip(all_batches(*keys, root), all_batches(*keys)):
        assert torch.equal(two["mask"], (three["mask"] == 1).long().where(three["mask"] < 255, 255))


@pytest.mark.parametrize(
    ("odd", "classes"),
    [("train/masks/3", ["data.classes=names"]), ("train/masks/*", []), ("val/masks/*", [])],
)
def test_white_is_not_taken_for_no_label_where_other_masks_hold_a_1(odd, classes, keys, painted):
    Path("names").write_text("ground\nthing")
    keys = *keys, *classes, repaint(painted, lambda mask: np.uint8(255) * (mask == 1))
    for path in Path("other").glob(f"{odd}.png"):
        Image.open(path).convert("1").save(path)
    assert "data.threshold=1" in refusal(*keys, run_dir="no")
    for two, three in zip(
        all_batches(*keys, "data.threshold=1"), all_batches(*keys[: -len(classes) - 1])
    ):
        assert torch.equal(two["mask"], (three["mask"] == 1).long().where(three["mask"] < 255, 255))


def test_a_model_of_1_bit_masks_scores_the_same_on_their_8_bit_copies(keys, painted):
    run(*keys, repaint(painted, lambda mask: mask == 1), "max_steps=1")
    for path in shutil.copytree("other", Path("white")).glob("*/masks/*"):
        Image.open(path).convert("L").save(path)
    use = *keys, "mode=eval", "weights=run/last.pt"
    one, eight = (run(*use, f"data.root={n}", run_dir=f"of_{n}") for n in ("other", "white"))
    assert summary(one)["val"] == summary(eight)["val"]


def test_a_dataset_says_in_an_attribute_what_255_means():
    class Items(list):
        pass

    masks = torch.tensor([[[0, 1], [1, 255]], [[0, 0], [0, 255]]])
    items = Items((torch.zeros(3, 2, 2, dtype=torch.uint8), mask) for mask in masks)
    with pytest.raises(UserError, match="black_and_white"):
        list(feedline.Loader(items, 2, split="val", image_size=2, workers=0))
    items.black_and_white = False
    with feedline.Loader(items, 2, split="val", image_size=2, workers=0) as loader:
        assert torch.equal(next(iter(loader))[1].cpu(), masks)


def test_gray_levels_are_not_taken_for_class_numbers(keys, painted):
    root = repaint(painted, np.array([0, 128, 255], np.uint8).__getitem__)
    assert re.search("data.palette|black_and_white", refusal(*keys, root))
    assert "gray levels" in refusal(*keys, root, "data.black_and_white=false")
    found = all_batches(*keys, root, "data.palette=[[0,0,0],[128,128,128],[255,255,255]]")
    for one, other in zip(found, all_batches(*keys), strict=True):
        assert torch.equal(one["mask"], other["mask"])


def test_a_masks_extension_may_be_in_capitals(keys, painted):
    for path in list(shutil.copytree(painted, Path("other")).glob("*/masks/1*")):
        path.rename(path.with_suffix(".PNG"))
    for one, other in zip(all_batches(*keys, "data.root=other"), all_batches(*keys), strict=True):
        assert torch.equal(one["mask"], other["mask"])


def test_masks_in_colours_need_a_palette(keys, painted):
    root = repaint(painted, COLOURS.__getitem__)
    assert "data.palette" in refusal(*keys, root)
    palette = "data.palette=[[255,0,0],[0,255,0]]"
    assert "the colour [0, 0, 255]" in refusal(*keys, root, palette)
    found = all_batches(*keys, root, palette, "data.ignore_colour=[0,0,255]")
    for two, three in zip(found, all_batches(*keys)):
        assert torch.equal(two["mask"], three["mask"].where(three["mask"] < 2, 255))


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (Path.unlink, "needs train/masks/3.*"),
        (lambda path: Image.new("L", (9, 7)).save(path), "its mask has 9 x 7 pixels"),
        (lambda path: Image.fromarray(blocks(3) + 5).save(path), "the classes are 0 to 2"),
        (lambda path: path.write_bytes(b"junk"), "masks/3.png: it is not an image"),
    ],
)
def test_a_wrong_mask_is_refused_by_name(spoil, said, keys, painted):
    spoil(shutil.copytree(painted, Path("other")) / "train/masks/3.png")
    Path("names").write_text("a\nb\nc")
    message = refusal(*keys, "data.root=other", "data.classes=names")
    assert said in message and "train/images/3.jpg" in message


@pytest.mark.parametrize(
    "key", ["trivial=true", "cutmix=1", "transform={_target_:torch.nn.Identity}"]
)
def test_a_stage_that_cannot_move_a_mask_refuses(key, keys):
    assert f"augment.{key.partition('=')[0]}" in refusal(*keys, f"++augment.{key}")


def test_segmentation_resumes_and_scores_alike_on_two_ranks_and_predicts_whole_masks(keys, painted):
    keys = *keys, "optim.lr=0.1", "epochs=4"
    run(*keys, "max_steps=3")
    assert_same_weights(run(*keys, "report=true"), run(*keys, run_dir="unbroken"))
    assert Path("run/report.html").read_text().count("of the pixels differ") == 7
    command(*keys, "nproc=2", "run_dir=two")
    assert_same_weights("run", "two", 1e-5)
    assert summary("two")["val"] == pytest.approx(summary("run")["val"], abs=1e-4)

    (model := per_pixel(3, 3)).load_state_dict(torch.load("run/last.pt")["model"])
    batch = all_batches(*keys)[-1]
    labelled = batch["mask"] != 255
    pair = batch["mask"][labelled], model(batch.images).argmax(dim=1)[labelled]
    expected = 100 * sklearn.metrics.jaccard_score(*pair, average="macro")
    assert summary("run")["val"]["miou"] == pytest.approx(expected) and expected > 85

    use = "mode=predict", "weights=run/last.pt", "loader.workers=0", "device=cpu"
    use += ("model._target_=test_masks.per_pixel",)
    found = rows(run(*use, f"data.root={painted}/val/images", "predict.flip=true", run_dir="out"))
    assert len(found) == 7
    for row in found:
        truth = upright_mask(painted / "val/images" / row["file"])
        predicted = np.asarray(Image.open(Path("out", row["mask"])))
        assert predicted.shape == truth.shape and (predicted == truth).mean() > 0.85


def test_segmentation_runs_on_its_demo_data_with_a_librarys_model(device, capsys):
    keys = "experiment=segmentation", "image_size=64", "epochs=4", "loader.workers=0"
    result = summary(run(*keys, f"device={device}"))
    assert result["classes"] == ["0", "1", "2"] and result["val"]["miou"] > 40  # 25 is no skill
    run("experiment=segmentation", "mode=check", "loader.workers=0", run_dir=None)
    assert "Warning" not in capsys.readouterr().out


def test_what_does_not_suit_masks_is_refused(keys, painted, tiny):
    assert "balance needs a class" in refusal(*keys, "balance=sampling")
    assert "one view" in refusal(*keys, "augment.views=2", run_dir="views")
    assert "experiment=segmentation" in refusal(*tiny, f"data.root={painted}")


def test_a_librarys_model_gets_a_new_head_and_keeps_a_frozen_backbone(keys, painted):
    keys = *keys[:-1], "model=lraspp", "image_size=32", "max_steps=1"
    first = weights(run(*keys, run_dir="first"))
    two = repaint(painted, lambda mask: mask == 1)
    second = weights(run(*keys, two, "weights=first/last.pt", "freeze_backbone=true"))
    assert len(second["classifier.low_classifier.bias"]) == 2
    same = {name for name in first if torch.equal(first[name], second[name])}
    assert same == {name for name in first if name.startswith("backbone.")}

    use = "mode=predict", "weights=run/last.pt", f"data.root={painted}/val/images"
    assert "one vector" in refusal(*use, "predict.embeddings=true", run_dir="out")


def test_masks_without_a_split_get_a_holdout_and_are_scored_on_it_again(keys, painted):
    shutil.copytree(painted / "train", "unsplit")
    trained = summary(run(*keys, "data.root=unsplit", "data.holdout=0.25", "max_steps=1"))["val"]
    scored = run(*keys, "data.root=unsplit", "mode=eval", "weights=run/last.pt", run_dir="scored")
    held_out = torch.load("run/last.pt")["data"]["held_out"].split("\0")
    assert trained["count"] == 4 and {row["file"] for row in rows(scored)} == set(held_out)
