"""Segmentation is scored and predicted at each image's own size, and has a pretrained U-Net."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import sklearn.metrics
import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from running import all_batches, assemble, command, configure, refusal, rows, run, summary, weights
from test_masks import COLOURS, blocks, painted, upright_mask  # noqa: F401

import feedline
from feedline.data import tiles
from feedline.data.images.normalise import IMAGENET_MEAN, IMAGENET_STD
from feedline.data.sources import Source
from feedline.tasks.segmentation import Segmentation

MODEL = "model._target_=test_segmentation.by_colour"
HERE = "device=cpu", "loader.workers=0"


def by_colour(channels, outputs, **_):
    """A model that already tells red, green and blue apart. It sees one pixel at a time."""
    model = torch.nn.Conv2d(channels, outputs, 1, bias=False)
    model.weight.data = torch.eye(3)[:, :, None, None] + 0.1 * model.weight.data
    return model


@pytest.fixture
def keys(painted):  # noqa: F811
    """Photos of several sizes, in every EXIF orientation. The test split is a copy of val/."""
    shutil.copytree(shutil.copytree(painted, Path("set")) / "val", "set/test")
    small = "image_size=[24,32]", "batch_size=4", "epochs=1", "loader=pinned"
    return "experiment=segmentation", "data.root=set", *small, *HERE, MODEL


def predicted_files(folder):
    return {row["file"]: np.array(Image.open(folder / row["mask"])) for row in rows(folder)}


def by_sklearn(masks):
    truth = [upright_mask(Path("set/test/images", name)) for name in masks]
    assert [mask.shape for mask in truth] == [mask.shape for mask in masks.values()]
    pair = [np.concatenate([mask.ravel() for mask in each]) for each in (truth, masks.values())]
    iou, dice = (
        100 * score(*pair, average=None)
        for score in (sklearn.metrics.jaccard_score, sklearn.metrics.f1_score)
    )
    each = {f"iou/{k}": iou[k] for k in range(3)} | {f"dice/{k}": dice[k] for k in range(3)}
    return {"miou": iou.mean(), "dice": dice.mean()} | each


@pytest.mark.parametrize(
    "more",
    ["seed=0", "augment=crop data.max_side=40", "augment=tiles", "augment=tiles image_size=64"],
)
def test_every_way_gives_the_masks_from_which_sklearn_gets_the_reported_scores(more, keys):
    tested = summary(run(*keys, *more.split()))["test"]
    use = "weights=run/best.pt", *HERE, MODEL
    masks = predicted_files(run(*use, "mode=predict", "data.root=set/test/images", run_dir="out"))
    scored = run(*use, "mode=eval", "data.val_split=test", run_dir="scored")
    expected = by_sklearn(masks)
    assert expected["miou"] > 85 and summary(scored)["val"] == pytest.approx(tested)
    assert {name: tested[name] for name in expected} == pytest.approx(expected)
    for row in rows(scored, "per_class.csv"):
        for score in "iou", "dice":
            assert float(row[score]) == pytest.approx(expected[f"{score}/{row['class']}"], abs=0.01)

    paths = [Path("set/test/images", name) for name in masks]
    model = feedline.load("run/best.pt", "cpu", trust="test_segmentation.by_colour")
    assert all(map(np.array_equal, model(paths).labels, masks.values()))

    if "image_size" not in more:
        run(*use, "mode=export", run_dir="export")
        export, program = (
            runpy.run_path("export/preprocess.py"),
            torch.export.load("export/model.pt2"),
        )
        module = program.module()
        for path, mask in zip(paths, masks.values()):
            outputs = module(torch.from_numpy(export["preprocess"](path))).detach()
            assert (export["postprocess"](outputs, path) == mask).mean() > 0.998


@pytest.mark.parametrize(
    ("more", "scaled"),
    [("augment=tiles", None), ("augment=tiles data.max_side=37", 37), ("image_size=128", 128)],
)
def test_tiles_and_bands_join_to_the_bilinear_resize_of_the_whole_logits(
    more, scaled, keys, device, monkeypatch
):
    monkeypatch.setattr(tiles, "BAND", 1000)
    dataset, model = assemble(*keys, *more.split()).dataset, by_colour(3, 3).requires_grad_(False)
    for index in range(3):
        mosaic, bands = tiles.Mosaic(dataset, index), []
        for batch, _ in mosaic.batches(3):
            bands += mosaic.add(model(batch.images).to(device))
            assert mosaic.strip.shape[1] <= batch.images.shape[2] + 1  # one row of tiles
        own = upright_mask(dataset.sources["val"].name(index)).shape
        image = mosaic.sample["image"].permute(1, 2, 0) / 255
        assert max(image.shape) == (scaled or max(own))
        image = ((image - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)).permute(
            2, 0, 1
        )
        expected = F.interpolate(model(image[None]), own, mode="bilinear")
        torch.testing.assert_close(torch.cat(bands, dim=2).cpu(), expected, atol=1e-4, rtol=0)
        assert max(band.numel() for band in bands) <= 1000


def test_tiles_train_on_the_images_own_pixels(keys):
    keys = *keys, "augment=tiles", "augment.mean=0", "augment.std=1", "augment.train.flip=0"
    photos = [ImageOps.exif_transpose(Image.open(p)) for p in Path("set/train/images").iterdir()]
    corners = set()
    for image in (255 * all_batches(*keys)[0].images).round().byte().permute(0, 2, 3, 1).numpy():
        for photo in map(np.asarray, photos):
            windows = np.lib.stride_tricks.sliding_window_view(photo, image.shape)
            corners |= set(map(tuple, np.argwhere((windows == image).all(axis=(3, 4, 5)))))
    assert len(corners) >= 4
    for batch in all_batches(*keys, "augment.train.zoom=[0.25,2]", "loader=cached"):
        shown = batch.images.argmax(dim=1).where(batch.images.amax(dim=1) > 0.25, 255)
        assert (shown == batch["mask"]).float().mean() > 0.9


class WithArea(Segmentation):
    def scores(self, outputs, masks):
        return super().scores(outputs, masks) | {"area": (masks >= 0).sum(dim=(1, 2))}


def test_two_ranks_skip_a_bad_file_and_give_a_subclass_whole_images(keys):
    Path("set/test/images/17.jpg").write_bytes(b"junk")
    own = "task._target_=test_segmentation.WithArea"
    keys = *keys, own, "augment=tiles", "data.on_error=skip"
    tested = summary(run(*keys))["test"]
    command(
        *keys, "mode=eval", "weights=run/best.pt", "data.val_split=test", "nproc=2", "run_dir=two"
    )
    masks = {Path(name).name: mask for name, mask in predicted_files(Path("two")).items()}
    assert summary("two")["val"] == pytest.approx(tested) and tested["count"] == len(masks) == 6
    assert tested["miou"] == pytest.approx(by_sklearn(masks)["miou"])
    assert tested["area"] == pytest.approx(np.mean([mask.size for mask in masks.values()]))


class Described(Source):
    """Images with masks, a caption and a number."""

    def __len__(self):
        return 4

    def name(self, index):
        return f"{index}.png"

    def read(self, index):
        image = Image.fromarray(COLOURS[blocks(index)])
        return {"image": image, "mask": blocks(index), "caption": "x" * index, "length": index}


def described(**_):
    (source := Described()).classes = ["red", "green", "blue"]
    return dict.fromkeys(["train", "val", "test"], source)


class WithFields(Segmentation):
    def forward(self, model, batch):
        assert [len(text) for text in batch["caption"]] == batch["length"].tolist()
        assert batch.images.shape[:1] + batch.images.shape[2:] == batch["mask"].shape
        return super().forward(model, batch)


def test_tiles_bring_their_images_other_fields(keys):
    own = "data._target_=test_segmentation.described", "task._target_=test_segmentation.WithFields"
    assert summary(run(*keys, *own, "augment=tiles"))["test"]["miou"] == 100


def blind(channels, outputs, **_):
    model = by_colour(channels, outputs)
    model.register_forward_hook(lambda _, __, out: out - 99 * torch.eye(3)[2, :, None, None])
    return model


def test_a_class_that_is_never_found_is_shown(keys, capsys):
    Path("names").write_text("ground\nsky\nvessel")
    more = "model._target_=test_segmentation.blind", "data.classes=names", "monitor=dice"
    folder = run(*keys, *more, "report=true")
    assert ["vessel", *["0.00"] * 4] in [*map(str.split, capsys.readouterr().out.splitlines())]
    row = rows(folder, "per_class.csv")[2]
    assert row == {"class": "vessel"} | dict.fromkeys(
        ["iou", "dice", "test_iou", "test_dice"], "0.00"
    )
    assert summary(folder)["best"]["score"] == summary(folder)["val"]["dice"]
    use = "mode=eval", "weights=run/best.pt", *HERE, more[0], "report=true"
    for page in folder / "report.html", run(*use, run_dir="scored") / "report.html":
        assert 'vessel</td><td class="bar" style="--share: 0%">0.0' in page.read_text()
        assert page.read_text().count("of the pixels differ") == 7


def test_the_loss_has_dice_and_weights_by_the_pixels(keys):
    from segmentation_models_pytorch.losses import DiceLoss

    pixels = sum(
        np.bincount(np.ravel(Image.open(p)), minlength=3) for p in Path("set/train/masks").iterdir()
    )
    task = assemble(*keys, "balance=loss", "task.dice=0.5").task
    outputs, masks = torch.randn(1, 3, 8, 8), torch.randint(3, (1, 8, 8))
    masks[:, :2] = 255
    weights = torch.tensor(pixels.sum() / 3 / pixels).float()
    entropy = F.cross_entropy(outputs, masks, weights, ignore_index=255, reduction="sum") / 48
    dice = DiceLoss("multiclass", ignore_index=255)(outputs, masks)
    assert task.loss(outputs, masks).item() == pytest.approx(float(entropy + dice / 2), rel=1e-5)


def test_a_unet_takes_its_encoders_weights_and_normalisation_and_a_rate_that_suits_them(keys):
    encoder = timm.create_model("test_resnet")  # whose mean and deviation are 0.5
    for weight in encoder.parameters():
        torch.nn.init.normal_(weight, std=0.01)
    torch.save(encoder.state_dict(), "encoder.pt")
    keys = *keys[:-1], "model.encoder=test_resnet", "+model.pretrained_cfg_overlay.file=encoder.pt"
    folder = run(*keys, "model.pretrained=true", "freeze_backbone=true", "image_size=[36,40]")
    assert torch.equal(weights(folder)["net.encoder.model.conv1.0.weight"], encoder.conv1[0].weight)
    config = torch.load(folder / "last.pt")["config"]
    assert config["augment"]["std"] == [0.5] * 3 and config["choices"]["model"] == "unet"
    assert config["optim"]["lr"] == pytest.approx(0.005 * 0.01, rel=0.2)
    assert configure(*keys, "model.pretrained=false").optim.lr == 3e-3

    Path("encoder.pt").unlink()
    photo = "set/val/images/16.jpg"
    assert feedline.load(folder / "best.pt")(photo).labels[0].shape == upright_mask(photo).shape
    keys = *keys[:-1], "model.pretrained=false"
    assert "fpn" in refusal(*keys, "model.decoder=fnp", run_dir="wrong")
    network = assemble(*keys, "model.decoder=fpn").network
    assert type(network.net).__name__ == "FPN"
    assert network(torch.zeros(2, 3, 45, 60)).shape == (2, 3, 45, 60)


def test_only_the_unet_needs_the_extra(keys, monkeypatch):
    monkeypatch.setitem(sys.modules, "segmentation_models_pytorch", None)
    monkeypatch.delitem(sys.modules, "feedline.models.from_smp", raising=False)
    monkeypatch.delattr("feedline.models.from_smp", raising=False)
    assert refusal(*keys[:-1]).endswith("-m pip install segmentation-models-pytorch")
    for more in [], ["data.root=set", "model.name=fcn_resnet50"], ["data.root=set", "model=lraspp"]:
        cfg = configure("experiment=segmentation", *more)
        assert "torchvision" in cfg.model._target_ and not cfg.model.pretrained
