"""PNG files, and JPEG files without engines, shared between the cores and the GPU."""

import ctypes
import io
import re
import shlex
import shutil
import sys
import tempfile
import time
import zlib
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from photos import photo, pillow, save
from probes import leave_all_to_the_gpu
from running import (
    ONE_LEVEL,
    REPO,
    all_batches,
    assert_same_batches,
    loading,
    refusal,
    run,
    sources_of,
)
from test_files import encoded
from test_streams import checksums

from feedline.data import bulk
from feedline.data.decoding import Decoding
from feedline.data.images import gpu_png, nvjpeg
from feedline.data.images.encoded import BASELINE, Encoded, for_gpu, row_dtype
from feedline.distributed import devices
from feedline.errors import UserError

HAS_NVCOMP = bool(find_spec("nvidia") and find_spec("nvidia.libnvcomp"))


def with_zlib(files, places, sizes):
    """nvCOMP's part, on a CPU."""
    whole = []
    for start, length, place, size in zip(files.addresses(), files.rows["length"], places, sizes):
        data = zlib.decompressobj(-15).decompress(ctypes.string_at(int(start), int(length)))
        ctypes.memmove(int(place), data, min(len(data), int(size)))
        whole.append(len(data) == size)
    return torch.tensor(whole)


@pytest.fixture
def inflating(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(gpu_png, "inflate", with_zlib)
    elif not HAS_NVCOMP:
        pytest.skip("no nvCOMP")


def chunk(name, body):
    return len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4)


def png(width, height, channels, seed=0, change=bytes, level=6, methods=5):
    """Random differences under random filters, in several chunks. Pillow says what they mean."""
    rows = np.random.default_rng(seed).integers(0, 256, (height, 1 + width * channels), np.uint8)
    rows[:, 0] %= methods
    stream = change(zlib.compress(rows.tobytes(), level))
    header = width.to_bytes(4) + height.to_bytes(4) + bytes([8, channels - 1, 0, 0, 0])
    pieces = [chunk(b"IDAT", stream[at : at + 99]) for at in range(0, len(stream), 99)]
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + b"".join(pieces) + chunk(b"IEND", b"")


def decoded_on(device, files):
    found = [for_gpu(data, pngs=True) for data in files]
    rows = [(k, k, 0, len(data), *header, 0) for k, (data, header) in enumerate(found)]
    blocks = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data, _ in found]
    decoded = gpu_png.decode(Encoded(np.array(rows, row_dtype(0)), blocks), torch.device(device))
    images = [image.permute(1, 2, 0).cpu().numpy() for image in decoded.images()]
    return dict(zip(decoded.rows["index"].tolist(), images))


def test_png_pixels_are_pillows_exactly(device, inflating):
    files = [png(1, 1, 3), png(7, 35, 3, level=0), png(9, 33, 1), encoded(photo(0, 9, 5), "PNG")]
    if device == "cuda":  # too slow for Triton's interpreter
        files += [png(517, 333, 3), png(3, 2000, 1), png(3000, 2, 3)]
        files += [encoded(photo(k, 640, 480), "PNG") for k in range(3)]
    found = decoded_on(device, files)
    assert list(found) == list(range(len(files)))
    for data, image in zip(files, found.values()):
        assert np.array_equal(image, np.asarray(pillow(io.BytesIO(data))))


def test_an_nvcomp_that_cannot_run_is_noticed_at_the_start(device, inflating, monkeypatch):
    assert gpu_png.works(torch.device(device))
    monkeypatch.setattr(gpu_png, "inflate", lambda *_: 1 / 0)
    assert not gpu_png.works(torch.device(device))


def test_a_png_whose_stream_is_wrong_is_left_out(device, inflating):
    def other_pixel(stream):
        return stream[:20] + bytes([stream[20] ^ 1]) + stream[21:]

    def too_short(stream):
        return zlib.compress(zlib.decompress(stream)[:-5])

    faulty = png(5, 4, 3, change=other_pixel, level=0), png(5, 4, 3, change=too_short)
    assert list(decoded_on(device, [*faulty, png(5, 4, 3), png(2, 9, 3, methods=9)])) == [2]


def test_damaged_and_unusual_pngs_never_reach_the_gpu():
    good = png(5, 4, 3)
    assert for_gpu(good, pngs=True) and not for_gpu(good, pngs=False)
    for at in range(len(good)):
        assert not for_gpu(good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :], pngs=True)
        assert not for_gpu(good[:at], pngs=True)
    picture = photo(0, 9, 5)
    unusual = [encoded(picture.convert(mode), "PNG") for mode in ("1", "P", "LA", "RGBA", "I;16")]
    unusual += [encoded(picture, "PNG", transparency=(0, 0, 0)), png(0, 4, 3)]
    unusual += [good[:33] + chunk(b"eXIf", b"II*\0") + good[33:]]
    unusual += [good[:8] + chunk(b"IHDR", good[16:28] + b"\x01") + good[33:]]  # interlaced
    assert not any(for_gpu(data, pngs=True) for data in unusual)


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    """By ending: 192 small photos, of which every sixteenth is of a kind that the GPU leaves."""
    found = {ending: tmp_path_factory.mktemp(ending) for ending in ("jpg", "png")}
    for ending, root in found.items():
        for split, count in ("train", 192), ("val", 9):
            for k in range(count):
                picture = photo(k, 40 + k % 9, 48).convert("RGB" if k % 16 else "CMYK")
                name = f"{k}.{ending if k % 16 else 'tif'}"
                save(picture, root / split / "ab"[k % 2] / name)
    return found


def by_zlib_and_pillow(files, device):
    """All of gpu_png's part, since Triton's interpreter would take minutes."""
    if not files:
        return nvjpeg.Decoded.of({})
    decoded = files.room_on(device)
    for row, pixels in zip(files.rows, decoded.arrays()):
        stream = files.blocks[row["block"]][row["start"] :][: row["length"]].numpy().tobytes()
        data = png(int(row["width"]), int(row["height"]), 3, change=lambda _: b"x\x9c" + stream)  # noqa: B023
        pixels[:] = np.asarray(pillow(io.BytesIO(data))).transpose(2, 0, 1)
    return decoded


@pytest.fixture(params=["jpg", "png"])
def shared(request, device, tiny, roots, nvjpeg_calls, monkeypatch):
    """A run's keys, on a GPU without engines and with slow cores; and the GPU's share of files."""
    if device == "cuda" and request.param == "png" and not HAS_NVCOMP:
        pytest.skip("no nvCOMP")
    taken, on_gpu, on_cpu = [], bulk.Bulk.on_gpu, Decoding.on_cpu
    monkeypatch.setattr(nvjpeg, "backends", lambda _: [nvjpeg.HYBRID])
    monkeypatch.setattr(bulk, "MOST_FILES", 96)
    monkeypatch.setattr(bulk, "FEWEST_FILES", 1)
    monkeypatch.setattr("feedline.data.decoding.PIECE_BYTES", 20_000)
    monkeypatch.setattr(bulk.Bulk, "on_gpu", lambda *a: taken.append(a[1].rows) or on_gpu(*a))
    monkeypatch.setattr(Decoding, "on_cpu", lambda *a: time.sleep(0.005) or on_cpu(*a))
    if device == "cpu":
        monkeypatch.setattr(bulk, "png_decoder", lambda _: by_zlib_and_pillow)
    root = roots[request.param]
    return [*tiny, f"data.root={root}", f"device={device}", "loader.workers=1"], taken


@pytest.mark.parametrize("loader", ["gpu_decode", "cached", "resident"])
def test_shared_files_give_the_same_batches(loader, shared):
    keys, taken = shared
    expected = all_batches(*keys, "loader=naive")
    assert_same_batches(all_batches(*keys, f"loader={loader}"), expected, ONE_LEVEL)
    assert 50 < sum(map(len, taken)) < 2 * 190


def test_under_a_slow_model_the_cores_take_all(shared):
    keys, taken = shared
    with loading(*keys, "loader=gpu_decode", "epochs=4", "validate_every=99") as (*_, batches):
        for _ in range(36):
            next(batches)
            time.sleep(0.12)
        assert len(taken) > 4 and len(taken[-1]) == 0 and max(map(len, taken)) > 0


def test_timing_changes_no_pixel_in_a_deterministic_run(shared, monkeypatch):
    keys, taken = shared
    keys += ["loader=gpu_decode", "deterministic=true"]
    expected = all_batches(*keys)
    assert not any((rows["kind"] == BASELINE).any() for rows in taken)
    monkeypatch.setattr(bulk, "MOST_FILES", 24)
    monkeypatch.setattr(bulk, "SLOWER", 10**9)  # so that the cores take all that they may
    taken.clear()
    assert_same_batches(all_batches(*keys), expected)
    assert taken and not any(map(len, taken))


def test_a_batch_that_is_larger_than_any_group_goes_the_ordinary_way(shared, monkeypatch):
    keys, taken = shared
    monkeypatch.setattr(bulk, "MOST_BYTES", 8 * 3 * 48 * 48)
    assert len(all_batches(*keys, "loader=gpu_decode", "epochs=1")) == 17 and not taken


def test_a_damaged_file_is_named(shared, tmp_path):
    keys, _ = shared
    root = shutil.copytree(keys[-3].partition("=")[2], tmp_path / "copy")
    (bad := next(root.glob("train/b/77.*"))).write_bytes(bad.read_bytes()[:-150])
    assert f"Cannot read {bad}" in refusal(*keys, f"data.root={root}", "loader=gpu_decode")


@pytest.mark.parametrize("shared", ["png"], indirect=True)
def test_a_fault_of_the_gpu_names_the_files_and_two_ways_round(
    shared, tmp_path, monkeypatch, capsys
):
    def faulting(files, device):
        if 77 in files.rows["index"]:
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nSearch for")
        return nvjpeg.Decoded.of({})

    root = shutil.copytree(shared[0][-3].partition("=")[2], tmp_path / "copy")
    keys = *shared[0], f"data.root={root}", "loader=gpu_decode", "epochs=1"
    bad = Path(sources_of(*keys)["train"].name(77)).with_suffix(".png")
    bad.write_bytes(png(40, 48, 3, change=lambda stream: stream[:2] + b"\xff" * 99))
    monkeypatch.setattr(bulk, "png_decoder", lambda _: faulting)
    monkeypatch.setattr(bulk.Bulk, "offer_to_cores", leave_all_to_the_gpu)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert "illegal memory access" in refusal(*keys)
    (listing,), shown = tmp_path.glob("*-pngs.txt"), capsys.readouterr().out
    assert str(listing) in shown and str(bad) in listing.read_text().splitlines()
    check, on_cores = re.findall("`(.+?)`", shown.partition("The GPU failed")[2])
    refusal(*keys, check, run_dir=None)
    assert f"Bad: {bad}" in capsys.readouterr().out
    bad.unlink()
    run(*keys, on_cores, "max_steps=2", run_dir="again")


@pytest.mark.parametrize(("cuda", "nvcomp"), [(None, None), ("13.0", None), ("13.0", "7.0.0")])
def test_nvcomp_is_neither_advised_on_rocm_nor_called_in_an_unknown_version(
    cuda, nvcomp, monkeypatch
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setitem(sys.modules, "nvidia.libnvcomp", nvcomp and Mock(__version__=nvcomp))
    monkeypatch.setattr(bulk.uncropped, "kernel_works", lambda _: True)
    monkeypatch.setattr(gpu_png, "works", pytest.fail)
    monkeypatch.setattr(bulk, "log", log := Mock())
    assert bulk.png_decoder.__wrapped__(torch.device("cuda")) is None
    advice = [shlex.split(call.args[0].partition(": ")[2])[-1] for call in log.warning.mock_calls]
    assert advice == (["nvidia-libnvcomp-cu13<7"] if cuda else [])
    assert "nvidia-libnvcomp-cu13>=5.3,<7" in (REPO / "pyproject.toml").read_text()


def test_a_rocm_build_that_cannot_start_is_not_told_of_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(UserError, match=r"for ROCm 7\.0, or use device=cpu"), devices.explained():
        raise RuntimeError("HIP error: no kernel image is available")


@pytest.mark.gpu
def test_a_run_that_nvcomp_would_help_says_so(tiny, roots, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "nvidia.libnvcomp", None)
    monkeypatch.setattr(bulk, "png_decoder", bulk.cache(bulk.png_decoder.__wrapped__))
    keys = *tiny, f"data.root={roots['png']}", "device=cuda"
    assert_same_batches(all_batches(*keys, "loader=gpu_decode"), all_batches(*keys), ONE_LEVEL)
    assert "".join(capsys.readouterr()).count("pip install 'nvidia-libnvcomp-cu") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("stall", ["loader", "compute"])
def test_groups_survive_a_stalled_stream(stall, shared, monkeypatch):
    keys, taken = shared
    keys += ["loader=gpu_decode"]
    monkeypatch.setattr(bulk.Bulk, "offer_to_cores", leave_all_to_the_gpu)
    assert checksums(keys, monkeypatch, stall) == checksums(keys, monkeypatch)
    assert any(map(len, taken))
