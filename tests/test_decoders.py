"""Each file gets Pillow's pixels, whichever decoder takes it; and data.max_side."""

import io
import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import levels_apart, photo, pillow, save, validation_crop
from PIL import Image, PngImagePlugin
from probes import leave_all_to_the_gpu
from running import (
    ONE_LEVEL,
    STRATEGIES,
    all_batches,
    assert_same_batches,
    assert_same_weights,
    refusal,
    run,
    summary,
    weights,
)
from test_files import encoded, odd_files, turned

from feedline.data.bulk import Bulk
from feedline.data.dataset import Dataset
from feedline.data.images import decode, nvjpeg
from feedline.data.images.encoded import BASELINE, PROGRESSIVE
from feedline.data.images.formats import Options

PICTURE = photo(5, 90, 70)
RGBA = Image.merge("RGBA", [*PICTURE.split(), photo(6, 90, 70).convert("L")])


def with_text(keyword, text):
    info = PngImagePlugin.PngInfo()
    info.add_itxt(keyword, text, zip=True)
    return encoded(PICTURE, "PNG", pnginfo=info)


FAST = {
    "progressive": encoded(PICTURE, progressive=True, subsampling=2),
    **{f"png {mode}": encoded(RGBA.convert(mode), "PNG") for mode in ("1", "L", "LA", "P", "RGBA")},
    "png of 4 bits": encoded(PICTURE.quantize(16), "PNG", bits=4),
    "png with a key colour": encoded(PICTURE, "PNG", transparency=PICTURE.getpixel((0, 0))),
    "png with a faulty profile": encoded(PICTURE, "PNG", icc_profile=b"nonsense"),
    "png with a note": with_text("Software", "a scanner"),
    "animated png": encoded(PICTURE, "PNG", save_all=True, append_images=[photo(7, 90, 70)]),
    "webp": encoded(PICTURE, "WEBP"),
    "webp with alpha": encoded(RGBA, "WEBP"),
    "lossless webp": encoded(RGBA, "WEBP", lossless=True),
}
SLOW = {
    "png turned by xmp": with_text("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>'),
    "animated webp": encoded(PICTURE, "WEBP", save_all=True, append_images=[photo(7, 90, 70)]),
}


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("name", FAST | SLOW)
def test_the_pixels_are_pillows_exactly(name, monkeypatch, capfd):
    if name in FAST:
        monkeypatch.delattr(decode, "with_pillow")
    data = (FAST | SLOW)[name]
    found = decode.decode_image(data).permute(1, 2, 0)
    assert np.array_equal(found, np.asarray(pillow(io.BytesIO(data))))
    assert not capfd.readouterr().err


@pytest.mark.parametrize("max_side", [11, 40])  # a JPEG is drafted for the first only
def test_odd_files_are_shrunk_upright(max_side):
    for name, (data, picture) in odd_files().items():
        size = [round(side * max_side / max(picture.size)) for side in picture.size]
        expected = np.asarray(picture.resize(size, Image.Resampling.BILINEAR), float)
        found = decode.decode_image(data, Options(max_side)).permute(1, 2, 0).numpy()
        assert np.abs(found - expected).mean() < 2.5, name


def test_a_large_jpeg_is_never_decoded_at_full_size(monkeypatch):
    sizes, load = [], Image.Image.load
    data = encoded(photo(0, 1603, 1201), exif=b"Exif\0\0 faulty")
    monkeypatch.delattr(decode.fast_decoders(), "decode_jpeg")
    monkeypatch.setattr(Image.Image, "load", lambda self: sizes.append(self.size) or load(self))
    assert decode.decode_image(data, Options(100)).shape == (3, 75, 100)
    assert max(sizes) == (201, 151)


def test_each_kind_of_file_goes_its_own_way(device, tiny, mixed, nvjpeg_calls, monkeypatch):
    arguments = *tiny, f"data.root={mixed}", "loader.workers=2", "epochs=1"
    expected, read = all_batches(*arguments), Dataset.read
    monkeypatch.setattr("feedline.data.bulk.png_decoder", lambda _: None)
    if nvjpeg.ENGINES not in nvjpeg.backends(torch.device(device, 0)):
        pytest.skip("this GPU has no JPEG engines")

    def note_process(self, split, index, *rest):
        Path(f"{os.getpid()}-{split}-{Path(self.sources[split].name(index)).name}").touch()
        return read(self, split, index, *rest)

    monkeypatch.setattr(Dataset, "read", note_process)
    found = all_batches(*arguments, "loader=gpu_decode", f"device={device}")
    assert_same_batches(found, expected, ONE_LEVEL)
    ways = Counter((way, each) for way, files in nvjpeg_calls for each in files["kind"])
    assert ways == {(nvjpeg.ENGINES, BASELINE): 18, (nvjpeg.HYBRID, PROGRESSIVE): 18}
    assert len(list(Path().glob("*.png"))) == 18 and not list(Path().glob("*.jpg"))
    assert not list(Path().glob(f"{os.getpid()}-*"))


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["scoring", "progressive", "no engines"])
def test_nvjpeg_interpolates_chroma_as_pillow_does(way, tiny, monkeypatch):
    """Thin stripes of colour, where repeating the chroma would be tens of levels off."""
    stripes = np.zeros((48, 48, 3), np.uint8)
    stripes[:, :, 0], stripes[:, :, 2] = np.arange(48) % 6 // 3 * 255, np.arange(48) % 8 // 4 * 255
    for name in (f"{split}/{k % 2}/{k}.jpg" for split in ("train", "val") for k in range(120)):
        options = {"subsampling": 2, "progressive": way == "progressive"}
        save(Image.fromarray(stripes), Path("set", name), **options)
    keys = *tiny, "data.root=set", "augment=none", "image_size=48", "epochs=1", "batch_size=60"
    expected, keys = all_batches(*keys)[0].images, (*keys, "loader=gpu_decode", "device=cuda")
    set_up = Dataset.__post_init__

    def as_in_scoring(dataset):
        dataset.scoring = True
        set_up(dataset)

    if way == "no engines":
        monkeypatch.setattr(nvjpeg, "backends", lambda _: [nvjpeg.HYBRID])
        monkeypatch.setattr(Bulk, "offer_to_cores", leave_all_to_the_gpu)
    if way == "scoring":
        monkeypatch.setattr(Dataset, "__post_init__", as_in_scoring)
    found = all_batches(*keys)[0]
    assert (found.images.cpu() - expected).abs().max() < 5 * ONE_LEVEL


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    kinds = [{}, {"progressive": True}, {"exif": turned(6)}]
    for split, count in ("train", 12), ("val", 4):
        for number in range(count):
            picture = photo(number, *[(803, 601), (333, 700), (150, 100), (50, 40)][number % 4])
            name = f"{number:02}.{'png' if number == 5 else 'jpg'}"
            save(picture, root / split / "ab"[number % 2] / name, **kinds[number % 3])
    return root


@pytest.mark.parametrize("loader", STRATEGIES)
def test_every_loader_shrinks_alike(loader, device, tiny, large, nvjpeg_calls):
    arguments = *tiny, f"data.root={large}", "data.max_side=60", "image_size=48", "epochs=3"
    batches = all_batches(*arguments, f"loader={loader}", f"device={device}", "loader.workers=2")
    assert_same_batches(batches, all_batches(*arguments, "loader=naive"), ONE_LEVEL)
    for image, path in zip(batches[-1].images, sorted(large.glob("val/*/*")), strict=True):
        picture = pillow(path)
        size = [round(side * min(60 / max(picture.size), 1)) for side in picture.size]
        small = picture.resize(size, Image.Resampling.BILINEAR)
        assert levels_apart(image, validation_crop(small, 48)) < 1


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("mode", ["train", "eval", "predict"])
def test_only_scoring_pays_the_engines_for_libjpegs_chroma(mode, tiny, nvjpeg_calls, monkeypatch):
    keys, asked, create = [*tiny, "max_steps=1"], set(), nvjpeg.Decoder
    keys += (
        [] if mode == "train" else [f"mode={mode}", f"weights={run(*keys, run_dir='a')}/last.pt"]
    )
    nvjpeg.idle_decoders.cache_clear()
    monkeypatch.setattr(nvjpeg, "Decoder", lambda *given: asked.add(given) or create(*given))
    run(*keys, "loader=gpu_decode")
    assert asked == {(nvjpeg.ENGINES, 0 if mode == "train" else nvjpeg.AS_LIBJPEG)}


def test_a_checkpoint_keeps_max_side(tiny, large):
    arguments = *tiny, f"data.root={large}"
    trained = summary(run(*arguments, "data.max_side=8", "max_steps=1"))["val"]
    scored = run(*arguments, "mode=eval", "weights=run/last.pt", run_dir="scored")
    assert summary(scored)["val"] == pytest.approx(trained)
    exported = run("mode=export", "weights=run/last.pt", run_dir="exported")
    assert json.loads((exported / "model.json").read_text())["max_side"] == 8
    assert "data.max_side was 8, and is now None" in refusal(*arguments, "data.max_side=null")
    assert "data.max_side=0: it must be" in refusal(*arguments, "data.max_side=0")


def test_finetune_shrinks_but_not_in_a_run_that_began_without(tiny, large):
    model = "experiment=finetune", "model=small", "model.pretrained=false"
    arguments = *tiny, *model, f"data.root={large}"
    assert weights(run(*arguments, run_dir="new"), key="config")["data"]["max_side"] == 40
    whole = *arguments, "data.max_side=null", "loader=pinned"
    run(*whole, "max_steps=1")
    assert_same_weights(run(*arguments), run(*whole, run_dir="unbroken"))
