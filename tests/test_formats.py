"""Every kind of image file is read rightly, or refused for its true reason."""

import io
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from photos import make_folder, photo, save
from PIL import Image
from running import REPO, all_batches, assert_same_batches, command, refusal, rows, run, summary
from test_files import encoded, sources, turned, write

from feedline.data import uncropped
from feedline.data.images import crops
from feedline.data.images.decode import decode_image
from feedline.data.images.formats import WHITE, Options

PICTURE = photo(1, 96, 64)
RGB, GRAY = np.asarray(PICTURE), np.asarray(PICTURE.convert("L").convert("RGB"))
DEEP, TWELVE = RGB.astype(np.uint16) * 257, np.rint(RGB / 255 * 4095).astype(np.uint16)
STROKES = np.dstack([0 * RGB, 255 - GRAY[..., 0]])  # black, on a transparent ground
QUARTER_TURN = np.rot90(RGB, -1)


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def planes(values, **options):
    return tiff(np.moveaxis(values, 2, 0), planarconfig="separate", **options)


def exif_with_text_resolution():
    entries = [(0x112, 3, 1, b"\6\0\0\0"), (0x11A, 2, 3, b"72\0\0"), (0x128, 3, 1, b"\2\0\0\0")]
    body = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0\3\0" + body + bytes(4)


def with_bad_chunk(data):
    return data[:33] + struct.pack(">I4s3sI", 3, b"tEXt", b"a\0b", 0) + data[33:]


CMYK = PICTURE.convert("CMYK")
READ = {  # the file, the picture that it shows, and data.max_value
    "phone.HEIC": ((REPO / "tests/fixtures/turned.heic").read_bytes(), QUARTER_TURN, None),
    "a.avif": (encoded(PICTURE, "AVIF", quality=95, subsampling="4:4:4"), RGB, None),
    "turned.avif": (
        encoded(PICTURE, "AVIF", quality=95, subsampling="4:4:4", exif=turned(6)),
        QUARTER_TURN,
        None,
    ),
    "a.jxl": (imagecodecs.jpegxl_encode(RGB, lossless=True), RGB, None),
    "a.ppm": (encoded(PICTURE, "PPM"), RGB, None),
    "16.pgm": (
        b"P5 96 64 4095\n" + TWELVE[..., 0].astype(">u2").tobytes(),
        RGB[..., [0] * 3],
        None,
    ),
    "a.jp2": (encoded(PICTURE, "JPEG2000"), RGB, None),
    "a.tga": (encoded(PICTURE, "TGA"), RGB, None),
    "strokes.png": (encoded(Image.fromarray(STROKES), "PNG"), GRAY, None),
    "strokes.webp": (encoded(Image.fromarray(STROKES), "WEBP", lossless=True), GRAY, None),
    "strokes.tif": (planes(STROKES.astype(np.uint16) * 257, photometric="rgb"), GRAY, None),
    "planar.tif": (planes(DEEP, photometric="rgb", compression="lzw"), RGB, None),
    "planar 8.tif": (planes(RGB, photometric="rgb"), RGB, None),
    "three bands.tif": (tiff(DEEP, photometric="minisblack", planarconfig="contig"), RGB, None),
    "big-endian.tif": (tiff(DEEP, byteorder=">", bigtiff=True), RGB, None),
    "inverted.tif": (tiff(~DEEP[..., 0], photometric="miniswhite"), RGB[..., [0] * 3], None),
    "no header.jpg": (encoded(CMYK, exif=b"Exif\0\0 no header"), RGB, None),
    "text.jpg": (encoded(CMYK, exif=exif_with_text_resolution()), QUARTER_TURN, None),
    "no header.webp": (encoded(PICTURE, "WEBP", lossless=True, exif=b"no header"), RGB, None),
    "bad chunk.png": (with_bad_chunk(encoded(PICTURE, "PNG")), RGB, None),
    "12 gray.png": (encoded(Image.fromarray(TWELVE[..., 0]), "PNG"), RGB[..., [0] * 3], 4095),
    "12.png": (imagecodecs.png_encode(TWELVE), RGB, 4095),
    "12.tif": (tiff(TWELVE), RGB, 4095),
    "float.tif": (tiff(RGB.astype(np.float32) / 255, photometric="rgb"), RGB, 1),
    "8 bits.png": (encoded(PICTURE, "PNG"), RGB, 4095),
}
REFUSED = {
    "13 bands.*data=tensors": tiff(np.zeros((9, 9, 13), np.uint16), planarconfig="contig"),
    "4 bands": tiff(STROKES, photometric="rgb", extrasamples=["unspecified"]),
    "float32 pixels.*data.max_value": tiff(np.zeros((9, 9), np.float32)),
    "planes of 16 bits": planes(np.zeros((9, 9, 4), np.uint16), photometric="separated"),
    "not an image": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n",
}


@pytest.mark.parametrize("name", READ)
def test_a_file_shows_its_picture(name):
    data, expected, max_value = READ[name]
    found = decode_image(bytes(data), Options(None, WHITE, max_value)).permute(1, 2, 0).numpy()
    assert np.abs(found.astype(float) - expected).mean() < (
        2 if name[-3:] in "jpg EIC vif" else 0.6
    )


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_gives_the_true_reason(reason):
    with pytest.raises(ValueError, match=reason):
        decode_image(REFUSED[reason], Options(None, WHITE))


@pytest.mark.parametrize("loader", ["pinned", "gpu_decode"])
def test_every_file_in_a_folder_is_used_or_counted(loader, device, tiny, capsys):
    for split in "train", "val":
        for name, (data, *_) in READ.items():
            write(Path("data", split, "a", name), data)
    for name in "a.mov", "b.MOV", "raw/c.dng":
        write(Path("data/train/a", name), b"other")
    keys = "data.root=data", "data.max_value=4095", f"loader={loader}", f"device={device}"
    assert summary(run(*tiny, *keys, "max_steps=1"))["val"]["count"] == len(READ)
    output = capsys.readouterr().out
    assert (
        "2 .mov, 1 .dng" in output
        and f"{len(READ)} train and" in output
        and "classes: a." in output
    )


def test_a_run_on_12_bit_files_asks_for_their_white(tiny):
    for number in range(14):
        write(Path("data", "ab"[number % 2], f"{number}.png"), READ["12.png"][0])
    assert "Set data.max_value" in refusal(*tiny, "data.root=data")
    dark, whole = (
        all_batches(*tiny, "data.root=data", f"data.max_value={n}") for n in (65535, 4095)
    )
    assert dark[0].images.max() < -1 < whole[0].images.max()


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(3, 200), (200, 1)])
def test_only_the_kept_part_of_a_strip_is_enlarged(size, mode, monkeypatch):
    image, affine = torch.rand(3, *size), torch.tensor([[1.0] * 3, [0.0] * 3])
    (view,) = crops.CentreCrop()(np.array([size]), np.ones((1, 1)), (32, 32))
    expected = crops.crop_one(image, view, (32, 32), affine, mode)
    monkeypatch.setattr(crops, "LARGEST_ENLARGEMENT", 0)
    monkeypatch.delattr(crops, "resize")
    torch.testing.assert_close(
        crops.crop_one(image, view, (32, 32), affine, mode), expected, atol=1e-4, rtol=0
    )


def test_a_strip_of_5000_pixels_is_such_a_strip(monkeypatch):
    (view,) = crops.CentreCrop()(np.array([[1, 5000]]), np.ones((1, 1)), (224, 224))
    monkeypatch.delattr(crops, "resize")
    image = torch.full((3, 1, 5000), 9, dtype=torch.uint8)
    assert crops.crop_one(
        image, view, (224, 224), torch.ones(2, 3), "bilinear"
    ).mean() == pytest.approx(10)


def test_check_reports_what_would_spoil_a_result(tiny, capsys):
    root = make_folder(Path("data").absolute(), 12, 3)
    shutil.copy(root / "train/ant/000.jpg", root / "val/ant/leak.jpg")
    shutil.copy(root / "train/bee/001.jpg", root / "train/cat/twice.jpg")
    save(Image.new("RGB", (9, 9), "red"), root / "train/ant/blank.png")
    save(Image.fromarray(RGB // 16), root / "train/ant/dim.png")
    whole = encoded(photo(2, 300, 300))
    write(root / "train/ant/damaged.jpg", whole[:5000] + whole[7000:])
    os.mkfifo(root / "train/ant/pipe.jpg")
    assert "2 bad file" in refusal(*tiny, "data.root=data", "mode=check", "loader.workers=1")
    output = capsys.readouterr().out.replace(f"{root}/", "")
    assert "and validation:\n  train/ant/000.jpg = val/ant/leak.jpg\nWarning" in output
    assert "labels:\n  train/bee/001.jpg = train/cat/twice.jpg\nWarning" in output
    assert (
        "blank:\n  train/ant/blank.png\nWarning" in output
        and "):\n  train/ant/dim.png\nBad" in output
    )
    assert (
        "damaged.jpg: it decodes, but is damaged" in output and "pipe.jpg: it is a pipe" in output
    )


@pytest.mark.parametrize(
    "names",
    ["Training Testing", "training_set test_set", "seg_train seg_test", "train2017 val2017"],
)
def test_splits_by_other_names_are_not_taken_for_classes(names):
    root = make_folder(Path("data"), 12, 3)
    for old, new in zip(("train", "val"), names.split()):
        (root / old).rename(root / new)
    sizes = (9, 3) if "test" in names.lower() else (12, 3)  # a test split never validates
    assert [(len(s), s.classes) for s in sources().values()] == [
        (n, ["ant", "bee", "cat"]) for n in sizes
    ]


@pytest.mark.parametrize("classes", [("bus", "car", "train"), ("bullet_train", "test_tube")])
def test_classes_with_the_names_of_splits_stay_classes(classes):
    make_folder(Path("data"), 12, 0, classes)
    assert sources("data.root=data/train")["train"].classes == list(classes)


def test_wrong_roots_are_explained(tiny):
    (make_folder(Path("food"), 12, 0) / "train").rename("food/images")
    write(Path("food/meta/classes.txt"), b"ant")
    assert f"Try data.root={Path('food/images').absolute()}" in refusal(*tiny, "data.root=food")
    assert "typo is not a folder" in refusal("data.root=typo") and not Path("typo").exists()
    Path("food/images/ant/up").symlink_to("..")
    assert "ant/up is a link to" in refusal(*tiny, "data.root=food/images")


def test_two_columns_that_could_be_the_class_are_both_named(tiny):
    root = make_folder(Path("data"), 12, 0)
    save(photo(0), root / "val/a.jpg")
    Path("labels.csv").write_text("file,guess,truth\na.jpg,ant,bee")
    message = refusal(*tiny, "data.root=data", "data.val_labels=labels.csv")
    assert "Found: guess, truth" in message


def test_skipping_stops_past_its_share(tiny, photos):
    for split in "val", "train":
        root = shutil.copytree(photos, Path(split))
        for path in [*root.glob(f"{split}/ant/*"), *root.glob(f"{split}/bee/*")]:
            path.write_text("damaged")
        keys = f"data.root={root}", "data.on_error=skip"
        assert "data.max_skipped=0.5" in refusal(*tiny, *keys, run_dir=f"run-{split}")


def test_one_file_is_predicted(tiny, photos):
    run(*tiny, "max_steps=1")
    keys = "mode=predict", "weights=run/last.pt", f"data.root={photos}/val/bee/001.jpg"
    assert [row["file"] for row in rows(run(*keys, "loader.workers=0", run_dir="out"))] == [
        "001.jpg"
    ]


def test_it_trains_where_torchcodec_does_not_load(tiny):
    Path("torchcodec.py").write_text("raise OSError('libcudart.so.13: cannot open it')")
    arguments = sys.executable, REPO / "train.py", *tiny, "loader=cached", "run_dir=without"
    output = subprocess.check_output(arguments, env=os.environ | {"PYTHONPATH": "."}, text=True)
    assert output.count("Pillow decodes") == 1 and "libcudart" in output
    assert summary("without")["val"] == pytest.approx(summary(run(*tiny))["val"])


@pytest.mark.gpu
def test_a_machine_without_a_c_compiler_trains(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    bare = {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    output = command(*tiny, "device=cuda", "loader=gpu_decode", "run_dir=run", env=bare)
    assert "Failed to find C compiler" in output and summary("run")["val"]["count"] == 5


def test_a_kernel_that_cannot_be_built_is_noticed(device, monkeypatch, tiny, capsys):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    assert uncropped.kernel_works.__wrapped__(torch.device(device))
    expected = all_batches(*tiny)
    monkeypatch.setattr("feedline.data.images.kernel.fused_crop", no_compiler)
    monkeypatch.setattr(uncropped, "kernel_works", uncropped.kernel_works.__wrapped__)
    assert (
        not uncropped.kernel_works(torch.device(device)) and "C compiler" in capsys.readouterr().out
    )
    assert_same_batches(
        all_batches(*tiny, f"device={device}", "loader=gpu_preprocess"), expected, 0.02
    )
