"""data=masks opens data sets as they are downloaded, and checks their masks as a set."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter
from running import REPO, refusal, run, sources_of, summary

from feedline.data import masks
from feedline.data.images.decode import decode_image
from feedline.errors import UserError

DATA = "data=masks", "data.root=set"
TRAIN = "experiment=segmentation", "data.root=set", "image_size=16", "batch_size=2", "device=cpu"
TRAIN += "loader=pinned", "loader.workers=0", "model._target_=test_masks.per_pixel", "max_steps=1"
COLOURS = np.array([[0, 0, 0], [0, 128, 0], [128, 0, 0]], np.uint8)
STORED = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # Pillow's turn from upright, by orientation


def scene(number, classes=3):
    """A mask that has all of its classes, in blocks."""
    side = max(4, int(classes**0.5) + 1)
    cells = np.random.default_rng(number).permutation(np.arange(side * side) % classes)
    return cells.reshape(side, side).repeat(8, 0).repeat(10, 1).astype(np.uint8)


def save(name, picture, **options):
    (path := Path("set", name)).parent.mkdir(parents=True, exist_ok=True)
    picture = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    picture.save(path, **options)


def indexed(values, colours):
    (picture := Image.fromarray(values)).putpalette(np.ravel(colours).tolist())
    return picture


def fill(form=lambda mask: mask, classes=3, kind="png", **options):
    """Six pairs in the default layout. Returns their true masks."""
    for number, split in enumerate(["train"] * 4 + ["val"] * 2):
        save(f"{split}/images/{number}.png", scene(number, classes))
        save(f"{split}/masks/{number}.{kind}", form(scene(number, classes)), **options)
    return np.array([scene(number, classes) for number in range(6)])


def read(source, index):
    """A sample's mask, as it lies on the decoded image."""
    sample = source.read(index)
    size = decode_image(sample["image"]).shape[1:]
    return masks.aligned(sample["mask"], sample["image"], size).numpy()


def all_masks(*keys):
    return [read(s, k) for s in sources_of(*DATA, *keys).values() for k in range(len(s))]


def refused(*keys):
    with pytest.raises(UserError) as error:
        sources_of(*DATA, *keys)
    return str(error.value)


def advice(message, key):
    """The first argument for this key in a message, as a shell would pass it."""
    return shlex.split(re.search(rf"'?data\.{key}=(\[\S+|\w+)", message)[0])[0]


def documented(name):
    row = re.search(rf"\| {name}.*`(.+)` \|", (REPO / "docs/segmentation.md").read_text())
    return row[1].split()


def lay_out(image, mask, splits, form, classes=3):
    """Write three pairs for each split, by templates with {split} and {k}."""
    for place, split in enumerate(splits):
        for k in range(3 * place, 3 * place + 3):
            save(image.format(split=split, k=k), scene(k, classes))
            save(mask.format(split=split, k=k), form(scene(k, classes)))
    return np.array([scene(k, classes) for k in range(6)])


def test_camvids_void_is_neither_trained_on_nor_scored(capsys):
    splits = "train", "val", "test"
    truth = lay_out("{split}/0_{k}.png", "{split}annot/0_{k}.png", splits, np.asarray, 12)
    Path("set/train.txt").write_text(
        "/SegNet/CamVid/train/0_0.png /SegNet/CamVid/trainannot/0_0.png"
    )
    keys = documented("CamVid")
    assert np.array_equal(all_masks(*keys), np.where(truth == 11, 255, truth))

    counts = np.bincount(truth[:3].ravel())[:11]
    assert sources_of(*DATA, *keys)["train"].class_pixels == counts.tolist()
    result = summary(run(*TRAIN, *keys, "max_steps=null", "epochs=1"))
    assert len(result["classes"]) == 11 and result["test"]["count"] == 3
    assert f"10 ({100 * counts[10] / counts.sum():.2f}%)." in capsys.readouterr().out

    Path("names").write_text("\n".join("abcdefghijk"))
    assert advice(refused(*keys[:2], "data.classes=names"), "ignore_index") == keys[2]
    Path("names").write_text("\n".join([*"abcdefghijk", "void"]))
    assert "Take void" in refused(*keys, "data.classes=names")


def test_cityscapes_has_its_train_ids_and_a_test_split_that_cannot_be_scored(capsys):
    name = "{split}/city{k}/city{k}_000000_000019"
    image, mask = f"leftImg8bit/{name}_leftImg8bit.png", f"gtFine/{name}_gtFine_labelIds.png"
    for other in "color", "instanceIds":
        lay_out(image, mask.replace("labelIds", other), ["train", "val"], COLOURS.__getitem__)
    ids = lay_out(image, mask, ["train", "val"], np.asarray, 34)
    lay_out(image, mask, ["test"], lambda values: np.uint8([0, 1, 3])[values])
    train_ids = np.full(34, 255)
    train_ids[[7, 8, 11, 12, 13, 17, *range(19, 29), 31, 32, 33]] = range(19)
    assert np.array_equal(all_masks(*documented("Cityscapes")), train_ids[ids])
    result = summary(run(*TRAIN, *documented("Cityscapes"), "max_steps=null", "epochs=1"))
    assert len(result["classes"]) == 19 and not result.get("test")
    assert "The test split was not scored, but the run is whole" in capsys.readouterr().out


def test_ade20k_counts_its_classes_from_1():
    names = "images/{split}/ADE_{k}.jpg", "annotations/{split}/ADE_{k}.png"
    truth = lay_out(*names, ["training", "validation"], np.asarray, 151)
    assert np.array_equal(all_masks(*documented("ADE20K")), truth - 1)  # 0 wraps round to 255
    assert sources_of(*DATA, *documented("ADE20K"))["val"].classes == [*map(str, range(1, 151))]


def test_pascal_voc_follows_its_lists():
    def outlined(values):
        return indexed(np.where(values == 2, 255, values), np.arange(768) % 251)

    truth = lay_out("JPEGImages/2007_{k}.jpg", "SegmentationClass/2007_{k}.png", "ab", outlined)
    save("JPEGImages/2012_9.jpg", scene(9))
    (lists := Path("set/ImageSets/Segmentation")).mkdir(parents=True)
    for split, numbers in {"train": "012", "val": "345", "trainval": "012345"}.items():
        (lists / f"{split}.txt").write_text("".join(f"2007_{k}\r\n" for k in numbers))
    (lists / "test.txt").write_text("2012_9\n")
    keys = documented("Pascal VOC")
    assert np.array_equal(all_masks(*keys), np.where(truth == 2, 255, truth))
    assert "data.lists" in refused(*keys[:2])
    assert "both training and validation" in refused(*keys, "data.train_split=trainval")
    (lists / "val.txt").write_text("2007_3\n2007_77\n")
    assert "2007_77" in refused(*keys)


def test_a_roboflow_export_has_its_masks_beside_its_images():
    name = "{split}/a{k}_jpg.rf.0f3c"
    truth = lay_out(f"{name}.jpg", f"{name}_mask.png", ["train", "valid", "test"], np.asarray)
    Path("set/train/_classes.csv").write_text("Pixel Value, Class\n0, background\n1, cat\n2, dog")
    keys = documented("Roboflow")
    assert np.array_equal(all_masks(*keys), truth)
    assert np.array_equal(all_masks(*keys, "data.images=SPLIT/NAME.*"), truth)
    named = sources_of(*DATA, *keys, "data.classes=set/train/_classes.csv")
    assert named["val"].classes == ["background", "cat", "dog"]


def test_drive_has_gifs_and_names_with_different_ends():
    names = "{split}/images/{k}_{split}.tif", "{split}/1st_manual/{k}_manual1.gif"
    truth = lay_out(*names, ["training", "test"], lambda values: 255 * values, 2)
    found = sources_of(*DATA, *documented("DRIVE"))
    assert found.parts == {"train": ["training"], "test": ["test"]}
    assert sorted(map(bytes, all_masks(*documented("DRIVE")))) == sorted(map(bytes, truth[:3]))


def test_patterns_with_no_split_give_a_holdout_and_a_test_split_needs_no_masks(capsys):
    lay_out("train/image/{k}.png", "train/label/{k}.png", "ab", lambda values: 255 * values, 2)
    save("test/0.png", scene(0))
    message = refused()
    assert all(each in message for each in ("train/image/0.png", "train/label/0.png", "data.masks"))
    assert list(map(len, sources_of(*DATA, *documented("The membranes")).values())) == [5, 1]
    keys = "data.images=SPLIT/image/NAME.png", "data.masks=SPLIT/label/NAME.png"
    assert summary(run(*TRAIN, *keys, "max_steps=null", "epochs=1"))["val"]["count"] == 1
    assert "The test split was not scored" in capsys.readouterr().out


def test_the_default_layout_keeps_the_names_and_the_order_that_checkpoints_hold():
    names = ["10.jpg", "2.JPG", "z.png", "a/1.jpg"]
    for name in names:
        save(f"train/images/{name}", scene(0))
        save(f"train/masks/{name[:-4]}.png", scene(0))
        save(f"train/masks/{name[:-4]}.jpg", scene(0))
    train, val = sources_of(*DATA).values()
    assert (train.folder, val.folder) == (
        str(Path("set/train").absolute()),
        str(Path("set").absolute()),
    )
    held = val.names[0].removeprefix("train/images/")
    assert list(train.names) == [f"images/{name}" for name in names if name != held]
    Path("set/val/pictures").mkdir(parents=True)
    assert "No image of val has a mask" in refused()
    save("train/images/2.png", scene(0))
    assert "have the same NAME" in refused()


@pytest.mark.parametrize("kind", ["gif", "tif", "bmp"])
def test_a_mask_may_be_of_another_format(kind):
    def lacking_1(values):  # Pillow numbers a GIF's levels afresh, without the gap
        return np.where(values == 1, 0, values)

    truth = lacking_1(fill(lacking_1, kind=kind))
    assert np.array_equal(all_masks(), truth)


@pytest.mark.parametrize("under", [[0], [255], [0, 0, 0], [255, 0, 0], "faint"])
def test_a_shape_in_the_alpha_channel_is_read_once_a_key_says_so(under):
    def form(values):
        if under == "faint":
            return np.dstack([0 * values] * 3 + [values])
        return np.dstack([np.full((*values.shape, len(under)), under, np.uint8), 255 * values])

    truth = fill(form, 2)
    assert np.array_equal(all_masks(advice(refused(), "alpha")), truth)


def test_alpha_that_adds_nothing_needs_no_key():
    truth = fill(lambda values: np.dstack([values, np.uint8(255) * (values > 0)]))
    assert np.array_equal(all_masks(), truth)


@pytest.mark.parametrize("keys", [[], ["data.classes=names"], ["data.threshold=128"]])
@pytest.mark.parametrize("values", [[0, 0], [255, 255], [1, 1]])
def test_one_class_is_always_refused(values, keys):
    Path("names").write_text("a\nb")
    fill(np.uint8(values).__getitem__, 2)
    assert "no more than one class" in refused(*keys)


@pytest.mark.parametrize("odd", ["train/masks/2", "val/masks/*"])
def test_palettes_that_differ_are_read_by_colour(odd):
    truth = fill(lambda values: indexed(values, COLOURS))
    for path in Path("set").glob(f"{odd}.png"):
        indexed(2 - np.asarray(Image.open(path)), COLOURS[::-1]).save(path)
    assert np.array_equal(all_masks(advice(refused(), "palette")), truth)
    by_index = all_masks(advice(refused().splitlines()[-1], "palette"))
    assert np.array_equal(by_index[0], truth[0]) and not np.array_equal(by_index, truth)


@pytest.mark.parametrize("shown", [COLOURS, np.uint8([0, 100, 200])])
def test_the_message_has_the_palette_of_colours_or_gray_levels(shown):
    truth = fill(shown.__getitem__)
    assert "threshold" not in refused()
    assert np.array_equal(all_masks(advice(refused(), "palette")), truth)


def blurred(pixels, radius=0.7):
    return Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius))


@pytest.mark.parametrize(
    ("form", "kind"),
    [
        (lambda values: blurred(255 * values), "png"),
        (lambda values: blurred(255 * values, 1.5), "png"),
        (lambda values: blurred(100 * values), "png"),
        (lambda values: blurred(np.uint8([[0, 0, 0], [255, 0, 0]])[values]), "png"),
        (lambda values: blurred(255 * values).convert("RGB").quantize(), "png"),
        (lambda values: np.dstack([255 * values] * 3), "jpg"),
    ],
)
def test_soft_edges_and_jpegs_need_a_threshold(form, kind):
    Path("names").write_text("a\nb")
    truth = fill(form, 2, kind)
    for keys in [], ["data.classes=names"]:
        assert "data.palette" not in (message := refused(*keys))
        assert (all_masks(*keys, advice(message, "threshold")) == truth).mean() > 0.97


def turn(orientations, upright, kind="jpg", tagged=False):
    """Photos with these EXIF orientations. Returns their masks, as a viewer would show them."""
    truth = fill()
    for path, orientation in zip(sorted(Path("set").glob("*/images/*")), orientations * 6):
        path.unlink()
        (exif := Image.Exif())[274] = orientation
        stored = Image.fromarray(truth[int(path.stem)]).transpose(STORED[orientation])
        stored.save(path.with_suffix(f".{kind}"), exif=exif)
        if not upright:
            stored.save(str(path).replace("images", "masks"), **{"exif": exif} if tagged else {})
    return truth


@pytest.mark.parametrize("kind", ["jpg", "png", "tif"])
@pytest.mark.parametrize("upright", [True, False])
def test_the_masks_whose_size_tells_decide_for_all_orientations(upright, kind):
    truth = turn([2, 3, 4, 6, 7, 8], upright, kind)
    assert np.array_equal(all_masks(), truth)
    assert sources_of(*DATA)["train"].inferred["upright"] is upright


@pytest.mark.parametrize("upright", [True, False])
def test_a_key_decides_where_no_size_tells(upright):
    truth = turn([3, 2], upright)
    assert (key := f"data.upright={upright}".lower()) in refused()
    assert np.array_equal(all_masks(key), truth)


def test_a_mask_with_its_own_orientation_needs_no_key():
    truth = turn([3, 4], upright=False, tagged=True)
    assert np.array_equal(all_masks(), truth)


class Own:
    def __init__(self, split):
        self.paths = sorted(Path("set", split, "images").iterdir())
        self.classes = list("abc")

    def __len__(self):
        return len(self.paths)

    def name(self, index):
        return str(self.paths[index])

    def read(self, index):
        path = self.paths[index]
        return path.read_bytes(), (path.parent.parent / "masks" / f"{path.stem}.png").read_bytes()


def own_splits(**_):
    return {split: Own(split) for split in ("train", "val")}


@pytest.mark.parametrize(
    ("write", "said"),
    [
        (lambda: fill(np.zeros_like), "no more than one class"),
        (lambda: fill(lambda values: np.dstack([0 * values, 100 * values])), "alpha channel"),
        (lambda: fill(lambda mask: indexed(mask, COLOURS + mask[0, :30:10, None])), "different"),
        (lambda: fill(COLOURS.__getitem__), "in colours"),
        (lambda: fill(lambda values: blurred(255 * values), 2), "soft edges"),
        (lambda: turn([6, 3], upright=True), "exif_transpose"),
    ],
)
def test_the_checks_hold_for_a_source_of_ones_own(write, said):
    write()
    assert said in refusal(*TRAIN, "data._target_=test_mask_sets.own_splits")
