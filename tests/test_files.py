"""Image folders as people really have them."""

import io
import shutil
import struct
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from photos import levels_apart, make_folder, photo, pillow, save, validation_crop
from PIL import Image
from running import (
    ONE_LEVEL,
    STRATEGIES,
    all_batches,
    assert_same_batches,
    assert_same_weights,
    command,
    loading,
    refusal,
    run,
    sources_of,
    summary,
)

from feedline.data.images.jpeg import Frame, ordinary_frame


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(
        file, kind, **({"quality": 95, "subsampling": 0} | options if kind == "JPEG" else options)
    )
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def odd_files():
    """By name: the file, and the picture that it shows."""
    picture = photo(1, 96, 64)
    gray = picture.convert("L")
    files = {
        "gray.jpg": encoded(gray),
        "cmyk.jpg": encoded(picture.convert("CMYK")),
        "progressive.JPG": encoded(picture, progressive=True),
        "not ycbcr.jpeg": encoded(picture, keep_rgb=True),
        "trailer.jpg": encoded(picture) + b"a phone's video" * 9,
        "really a png.JPEG": encoded(picture, "PNG"),
        "alpha.PnG": encoded(picture.convert("RGBA"), "PNG"),
        "palette.png": encoded(picture.convert("P"), "PNG"),
        "写真 één.webp": encoded(picture, "WEBP"),
        "deep/er/a.bmp": encoded(picture, "BMP"),
        "scan.TIFF": encoded(picture, "TIFF"),
        "turned.png": encoded(picture, "PNG", exif=turned(6)),
        "turned progressive.jpg": encoded(picture, exif=turned(8), progressive=True),
        "turned.webp": encoded(picture, "WEBP", exif=turned(3)),
        "turned.tif": encoded(picture, "TIFF", exif=turned(6)),
        "turned by xmp.jpg": encoded(picture, xmp=b'<x tiff:Orientation="6"/>'),
        **{f"turned {k}.jpg": encoded(picture, exif=turned(k)) for k in range(2, 9)},
    }
    found = {name: (data, pillow(io.BytesIO(data))) for name, data in files.items()}
    deep = Image.fromarray(np.asarray(gray).astype(np.uint16) * 257)
    return found | {"16 bit.png": (encoded(deep, "PNG"), gray.convert("RGB"))}


def bad_files():
    whole = encoded(photo(2, 200, 200))
    size = whole.index(b"\xff\xc0") + 5
    thumbnail = b"Exif\0\0" + encoded(photo(3, 8, 8))  # it has an end marker of its own
    return {
        "cut.jpg": whole[: len(whole) // 2],
        "cut with thumbnail.jpg": encoded(photo(2, 200, 200), exif=thumbnail)[:-3000],
        "cut progressive.jpg": encoded(photo(2, 200, 200), progressive=True)[:-2000],
        "cut.webp": encoded(photo(2, 200, 200), "WEBP")[:-300],
        "cut.png": encoded(photo(2), "PNG")[:-900],
        "empty.jpg": b"",
        "page.jpg": b"<html>404</html>",
        "vast.jpg": whole[:size] + struct.pack(">HH", 10_000, 9_000) + whole[size + 4 :],
        "no tables.jpg": whole.replace(b"\xff\xdb", b"\xff\xe5"),
    }


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def sources(*arguments):
    return sources_of("data=folder", "data.root=data", *arguments)


@pytest.fixture
def root():
    return make_folder(Path("data").absolute(), train=12, val=3)


@pytest.mark.parametrize("loader", STRATEGIES)
def test_odd_files_are_read_correctly(loader, device, tiny, nvjpeg_calls):
    files = odd_files()
    for split in "train", "val":
        for name, (data, _) in files.items():
            write(Path("data", split, "a class", name), data)
    arguments = *tiny, "data.root=data", f"device={device}", "loader.workers=2", "epochs=3"
    with loading(*arguments, f"loader={loader}") as (dataset, jobs, batches):
        batches, val = list(batches), dataset.sources["val"]
    assert len(val) == len(files)
    for job, batch in zip(jobs, batches):
        for index, image in zip(job.indices, batch.images) if job.split == "val" else ():
            name = val.name(index).partition("a class/")[2]
            assert levels_apart(image, validation_crop(files[name][1], 16)) < 1, name
    assert_same_batches(batches, all_batches(*arguments, "loader=naive"), ONE_LEVEL)


def test_only_whole_ordinary_jpegs_go_to_nvjpeg():
    files = {name: data for name, (data, _) in odd_files().items()} | bad_files()
    expected = {"gray.jpg", "trailer.jpg", *(f"turned {k}.jpg" for k in range(2, 9))}
    progressive = {"progressive.JPG", "turned progressive.jpg"}
    frames = {name: frame for name, data in files.items() if (frame := ordinary_frame(data))}
    assert frames.keys() == expected | progressive
    assert {name for name, frame in frames.items() if frame.progressive} == progressive
    assert frames["turned 7.jpg"] == (64, 96, 7, False)
    for whole in files["turned 6.jpg"], files["progressive.JPG"]:
        assert not any(ordinary_frame(whole[:length]) for length in range(len(whole)))


@pytest.mark.parametrize("loader", STRATEGIES)
def test_a_bad_file_is_named(loader, device, tiny, root):
    write(root / "train/bee/cut.jpg", bad_files()["cut.jpg"])
    arguments = f"loader={loader}", f"device={device}", "loader.workers=1", "batch_size=13"
    message = refusal(*tiny, "data.root=data", *arguments)
    assert f"{root}/train/bee/cut.jpg" in message and len(message.splitlines()) == 2


@pytest.fixture
def spoilt(root, tiny):
    for split in "train", "val":
        for name, data in bad_files().items():
            write(root / split / "bee" / name, data)
    (root / "train/cat/gone.jpg").symlink_to("nowhere")
    bad = [root / split / "bee" / name for split in ("train", "val") for name in bad_files()]
    arguments = [*tiny, "data.root=data", "data.on_error=skip", "batch_size=22"]
    arguments.append("data.max_skipped=0.8")
    return arguments, sorted(map(str, [*bad, root / "train/cat/gone.jpg"]))


@pytest.mark.parametrize("loader", STRATEGIES)
def test_bad_files_are_skipped_alike(loader, device, spoilt):
    arguments, bad = spoilt
    chosen = f"loader={loader}", f"device={device}", "loader.workers=2"
    assert_same_batches(all_batches(*arguments, *chosen), all_batches(*arguments), ONE_LEVEL)
    result = summary(run(*arguments, *chosen))
    assert (result["skipped"], result["val"]["count"]) == (bad, 3)


def test_a_file_that_fails_a_whole_decode_call_is_singled_out(
    device, spoilt, nvjpeg_calls, monkeypatch
):
    arguments, _ = spoilt
    page, frame = bad_files()["page.jpg"], Frame(1, 1, 1, False)
    headers = SimpleNamespace(
        ordinary_frame=lambda data: frame if data == page else ordinary_frame(data)
    )
    monkeypatch.setattr("feedline.data.images.encoded.jpeg", headers)
    batches = all_batches(*arguments, "loader=gpu_decode", f"device={device}")
    assert_same_batches(batches, all_batches(*arguments), ONE_LEVEL)


def test_skipping_keeps_ranks_in_step_and_validation_exact(spoilt, root):
    arguments, bad = spoilt
    command(*arguments, "nproc=2", "run_dir=two")
    assert_same_weights("two", run(*arguments), 1e-5)
    assert summary("two")["skipped"] == bad
    for name in bad:
        Path(name).unlink()
    clean = run(*arguments, "mode=eval", "weights=two/last.pt", run_dir="clean")
    assert summary("two")["val"] == pytest.approx(summary(clean)["val"], abs=1e-5)


def test_check_lists_bad_files_and_counts_and_changes_nothing(spoilt, tmp_path, capsys):
    arguments, bad = spoilt
    before = sorted(tmp_path.rglob("*"))
    assert f"{len(bad)} bad file" in refusal(*arguments, "mode=check")
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(": ")[1] for line in lines if line.startswith("Bad: ")] == bad
    assert any("vast.jpg: it has 9000 x 10000 pixels, over the limit" in line for line in lines)
    assert ["bee", "4", "1"] in [line.split() for line in lines]
    assert sorted(tmp_path.rglob("*")) == before
    for name in bad:
        Path(name).unlink()
    run(*arguments, "mode=check")
    assert "Every sample can be read" in capsys.readouterr().out


def test_clutter_is_ignored(root):
    clean = {split: list(map(s.name, range(len(s)))) for split, s in sources().items()}
    for name in ".ipynb_checkpoints/a.jpg", "__MACOSX/ant/._a.jpg", ".DS_Store", "notes.txt":
        for folder in root, root / "train", root / "train/ant", root / "val":
            write(folder / name, b"clutter")
    write(root / "train/ant/._000.jpg", b"clutter")
    (root / "train/ant/loop").symlink_to(root / "train/ant")
    assert sources()["train"].classes == ["ant", "bee", "cat"]
    assert {split: list(map(s.name, range(len(s)))) for split, s in sources().items()} == clean


@pytest.mark.parametrize("name", ["val", "valid", "validation", "Val"])
def test_labels_follow_train_when_val_lacks_a_class(name, root):
    shutil.rmtree(root / "val/ant")
    (root / "val").rename(root / name)
    assert sources()["val"].labels.tolist() == [1, 2]


def flatten_val(root, into="val"):
    (root / into).mkdir(exist_ok=True)
    for path in sorted(root.glob("val/*/*.jpg")):
        path.rename(root / into / path.name)
        path.parent.rmdir()


def wrap_val(root):
    (root / "val").rename(root / "inner")
    (root / "val").mkdir()
    (root / "inner").rename(root / "val/images")


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda root: save(photo(0), root / "val/dog/a.jpg"), "not among the 3 classes: dog"),
        (lambda root: (root / "train/dog").mkdir(), "train/dog has no image"),
        (flatten_val, "val has no class folders.*data.val_labels"),
        (lambda root: flatten_val(root, "val/images"), "val holds only images/"),
        (wrap_val, "val holds only images/"),
        (lambda root: (root / "valid").mkdir(), "Choose data.val_split from: val, valid"),
    ],
)
def test_a_wrong_layout_is_explained(spoil, expected, root, tiny):
    spoil(root)
    with pytest.raises(SystemExit, match=f"^Error: .*{expected}"):
        run(*tiny, "data.root=data")


def test_with_no_split_a_share_of_each_class_is_held_out(tiny, capsys):
    make_folder(Path("data"), train=60, val=0)
    assert summary(run(*tiny, "data.root=data/train", "max_steps=1"))["val"]["count"] == 6
    assert "10% of it is held out" in capsys.readouterr().out
    first, second = sources("data.root=data/train"), sources("data.root=data/train", "seed=1")
    train, val, again = (
        {s.name(i) for i in range(len(s))} for s in (*first.values(), second["val"])
    )
    assert val == again and not train & val and len(train) == 54
    assert np.bincount(first["val"].labels).tolist() == [2, 2, 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", ["cat\nabeille né\nant", "cat \r\n\r\n\tabeille né\r\nant\r\n\r\n"]
)
def test_a_classes_file_is_read_however_it_was_saved(text, encoding, root):
    for split in "train", "val":  # as macOS stores it
        (root / split / "bee").rename(root / split / unicodedata.normalize("NFD", "abeille né"))
    Path("classes.txt").write_bytes(text.encode(encoding))
    named = ["data.encoding=cp1252"] * (encoding == "cp1252")
    val = sources("data.classes=classes.txt", *named)["val"]
    assert val.classes == ["cat", "abeille né", "ant"]
    assert val.labels.tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("text", "expected"), [("ant\nbee\ncat\nant", "more than once: ant"), ("ant\nbee", ": cat")]
)
def test_a_wrong_classes_file_is_explained(text, expected, root, tiny):
    Path("classes.txt").write_text(text)
    assert expected in refusal(*tiny, "data.root=data", "data.classes=classes.txt")


@pytest.mark.parametrize(
    "text",
    [
        "ImageId,PredictionString\n002,n00000003 1 2 3 4 \n"
        "000,n00000001 1 2 3 4 n00000001 5 6 7 8\n"
        "001,n00000002 0 0 9 9",
        "000.jpg n00000001\n001.jpg  n00000002\n002.jpg n00000003\n",
        'Labels\n"file";"class"\n"000.jpg";"n00000001"\n001.jpg; n00000002\n002.jpg;n00000003;',
        "000.jpg\tn00000001\t0\t0\n001.jpg\tn00000002\t0\t0\n002.jpg\tn00000003\t0\t0",
        "class,file\nn00000001,000.jpg\nn00000002,001.jpg\nn00000003,002.jpg",
        "class,file,note\nn00000001,000.jpg,dark\nn00000002,001.jpg,\nn00000003,002.jpg,blurred",
        ',file,,class,note\n0,000.jpg,,n00000001,"a; b"\n1,001,,n00000002\n2,002.jpg,,n00000003',
    ],
)
def test_a_flat_val_is_labelled_by_a_list(text, tiny):
    flatten_val(make_folder(Path("data"), 12, 3, ["n00000001", "n00000002", "n00000003"]))
    Path("labels.csv").write_text(text)
    assert sources("data.val_labels=labels.csv")["val"].labels.tolist() == [0, 1, 2]
    save(photo(0), Path("data/val/extra.jpg"))
    assert "extra.jpg" in refusal(*tiny, "data.root=data", "data.val_labels=labels.csv")


@pytest.mark.parametrize("blank", ["b,001.jpg,", "b,001.jpg", "b,001.jpg,,x"])
def test_a_blank_class_is_not_taken_from_another_column(blank, tiny):
    flatten_val(make_folder(Path("data"), 12, 3, ["0", "1", "2"]))
    Path("labels.csv").write_text(f"a,000.jpg,2\n{blank}\nc,002.jpg,0")
    message = refusal(*tiny, "data.root=data", "data.val_labels=labels.csv")
    assert "have a blank 3: line 2" in message
