"""Without an optional library, a run names it. It never blames a file, or reads other pixels."""

import io
import sys
import tomllib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from photos import make_folder, photo
from PIL import Image
from running import REPO, refusal

from feedline.data.images import formats
from feedline.data.images.decode import decode_image
from feedline.data.images.formats import WHITE, Options
from feedline.errors import MissingLibrary
from feedline.exports import onnx

PICTURE = photo(1, 24, 16)
RGB = np.asarray(PICTURE)
TWELVE = RGB.astype(np.uint16) * 16
USERS = {  # our modules that import an optional library as they are imported
    "sources": "table targets spreadsheet cells flat parquet",
}


@pytest.fixture
def without(monkeypatch):
    def uninstall(*libraries):
        for name in [*libraries, *(m for m in sys.modules if m.split(".")[0] in libraries)]:
            monkeypatch.setitem(sys.modules, name, None)
        for package, names in USERS.items():
            for name in names.split():
                monkeypatch.delitem(sys.modules, f"feedline.data.{package}.{name}", raising=False)
                monkeypatch.delattr(f"feedline.data.{package}.{name}", raising=False)

    return uninstall


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def folder_of(data):
    for number in range(24):
        path = Path("data", "ab"[number % 2], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return "data.root=data"


def assert_installs(libraries, message):
    assert message.endswith(f"\nRun: {sys.executable} -m pip install {libraries}"), message


ORDINARY = {
    **{mode: saved(PICTURE.convert(mode), "TIFF") for mode in ("1", "L", "P", "RGBA", "CMYK")},
    **{how: saved(PICTURE, "TIFF", compression=how) for how in ("raw", "tiff_lzw", "jpeg")},
    "big-endian": tiff(RGB, byteorder=">"),
    "inverted": tiff(RGB[..., 0], photometric="miniswhite"),
}
UNUSUAL = {
    "16 bits": tiff(TWELVE, compression="lzw"),
    "signed": tiff(RGB[..., 0].view(np.int8)),
    "planes": tiff(np.moveaxis(RGB, 2, 0), planarconfig="separate", photometric="rgb"),
    "three gray bands": tiff(RGB, photometric="minisblack", planarconfig="contig"),
    "infrared": tiff(RGB[..., [0, 1, 2, 0]], photometric="rgb", extrasamples=["unspecified"]),
    "big": tiff(RGB, bigtiff=True),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_tiff_needs_no_extra(name, without):
    data, options = ORDINARY[name], Options(None, WHITE, 4095)
    assert formats.open_unusual_tiff(data, options) is None  # tifffile would leave it too
    without("tifffile", "imagecodecs")
    assert decode_image(data, options).shape == (3, 16, 24)


@pytest.mark.parametrize("library", ["tifffile", "imagecodecs"])
@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_tiff_is_not_left_to_pillow(name, library, without):
    without(library.split()[-1])
    with pytest.raises(MissingLibrary, match="pip install tifffile imagecodecs"):
        decode_image(UNUSUAL[name], Options(None, WHITE))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_tiff_that_is_cut_short_is_still_a_bad_file(without):
    without("tifffile", "imagecodecs")
    with pytest.raises(ValueError, match="damaged"):
        decode_image(ORDINARY["tiff_lzw"][:100])


def test_a_16_bit_png_needs_the_extra_only_where_pillow_would_lose_bits(without):
    gray, colour = saved(Image.fromarray(TWELVE[..., 0]), "PNG"), imagecodecs.png_encode(TWELVE)
    options = Options(None, WHITE, 4095)
    expected = np.array(formats.from_array(imagecodecs.png_decode(gray), options))
    without("imagecodecs")
    assert (decode_image(gray, options) == torch.from_numpy(expected)).all()
    with pytest.raises(MissingLibrary, match="pip install imagecodecs"):
        decode_image(bytes(colour), options)


def test_dark_files_are_pointed_out_without_the_extra(tiny, without):
    root = folder_of(imagecodecs.png_encode(TWELVE))
    without("imagecodecs")
    assert "Set data.max_value" in refusal(*tiny, root)


@pytest.mark.parametrize("mode", ["train", "check"])
def test_the_survey_does_not_take_it_for_bad_files(mode, tiny, without):
    without("tifffile")
    message = refusal(*tiny, folder_of(UNUSUAL["16 bits"]), f"mode={mode}", "data.on_error=skip")
    assert_installs("tifffile imagecodecs", message)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_rare_file_is_not_skipped(workers, tiny, without):
    root = make_folder(Path("data"), 12, 3)
    (root / "val/ant/rare.jxl").write_bytes(imagecodecs.jpegxl_encode(RGB))
    without("imagecodecs")
    keys = "data.root=data", "data.on_error=skip", f"loader.workers={workers}"
    message = refusal(*tiny, *keys, "loader=pinned")
    assert_installs("imagecodecs", message)


@pytest.mark.parametrize(
    ("library", "keys"),
    [
        ("pyarrow clevercsv", "data=table"),
        ("pyarrow", "data=parquet"),
        ("pyarrow clevercsv", "data.val_labels=labels.csv"),
        ("s3fs", "data=shards data.root=s3://photos"),
        ("gcsfs", "data=shards data.root=gs://photos"),
    ],
)
def test_a_source_names_its_library(library, keys, tiny, without):
    without(library.split()[-1])
    assert_installs(library, refusal(*tiny, *keys.split()))


def test_onnx_names_its_libraries(without):
    without("onnxruntime")
    with pytest.raises(MissingLibrary, match="pip install onnx onnxruntime onnxscript"):
        onnx.convert(None)


def test_the_tests_install_every_extra():
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    dev = (extras := project["optional-dependencies"]).pop("dev")
    assert f"feedline[{','.join(extras)}]" in dev
