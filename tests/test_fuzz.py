"""The parsers that we wrote, on spoilt input. FUZZ=100000 runs them at length."""

import os
import random
import tarfile
import time
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest
from photos import photo, save
from test_files import encoded, turned
from test_shards import tar_of

from feedline.data.images import jpeg, png
from feedline.data.sources import flat, tar_index
from feedline.data.sources.index import Listing
from feedline.errors import UserError

ROUNDS = int(os.environ.get("FUZZ", 300))
ODD = (
    b"\0",
    b"\xff" * 4,
    b"\xff\xda\0\0",
    b"\xff\xd9",
    b"7" * 11,
    b"-1000",
    b'"',
    b"\r",
    b",",
    b"\x80",
)


def spoil(data, rng, span):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at, new = rng.randrange(span), rng.choice([*ODD, rng.randbytes(1)])
        data[at : at + rng.choice([len(new)] * 6 + [0, 40, len(data)])] = new
    return bytes(data)


def image_headers(rng):
    picture, options = photo(0, 9, 9), {"exif": turned(6)}
    files = encoded(picture, **options), encoded(picture, progressive=True), encoded(picture, "PNG")
    for _ in range(ROUNDS * 5):
        data = spoil(whole := rng.choice(files), rng, len(whole))
        frame = jpeg.ordinary_frame(data)
        assert frame is None or frame.orientation in range(1, 9)
        assert len(jpeg.without_metadata(data) or png.without_metadata(data) or b"") <= len(data)
        yield png.is_plain(data), jpeg.orientation_of_file(data)


def tar_files(rng):
    whole = tar_of(
        path := Path("a.tar"), {"a.jpg": b"x", "a.cls": b"1", "é" * 99 + ".jpg": b"x"}
    ).read_bytes()
    for _ in range(ROUNDS):
        data = bytearray(whole)
        at = rng.choice([0, 1024, 2048, 2560, 3072])
        data[at : at + 512] = block = bytearray(
            spoil(whole[at : at + 512], rng, 160).ljust(512, b"\0")[:512]
        )
        if at != 2560 and rng.random() < 0.9:  # a header that passes its checksum gets further
            data[at + 156] = block[156] = rng.choice([block[156], *b"0125LKSxg"])
            data[at + 148 : at + 156] = b"%06o\0 " % tarfile.calc_chksums(block)[0]
        path.write_bytes(data)
        with suppress(UserError):
            assert all(start + size <= len(data) for _, _, start, size in tar_index.scan(path))
        yield


def label_files(rng):
    for name in "ab":
        save(photo(0, 9, 9), Path(f"val/{name}.jpg"))
    for _ in range(ROUNDS):
        Path("labels.csv").write_bytes(spoil(b'file,class\na.jpg,ant\n"b.jpg",bee\n', rng, 33))
        with suppress(UserError):
            found = flat.by_list(
                Path("val"), Path("labels.csv"), ["ant", "bee"], Listing((".jpg",))
            )
            assert found.labels.tolist() == [0, 1]
        yield


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cases", [image_headers, tar_files, label_files])
def test_spoilt_input_gets_an_answer_or_a_message_in_little_time_and_memory(cases):
    tracemalloc.start()
    try:
        last = time.process_time()
        for _ in cases(random.Random(0)):
            assert time.process_time() - last < 5
            last = time.process_time()
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
