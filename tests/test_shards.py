import gzip
import hashlib
import io
import shutil
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from photos import make_folder
from running import (
    ONE_LEVEL,
    STRATEGIES,
    all_batches,
    assert_same_batches,
    assert_same_weights,
    command,
    refusal,
    run,
    summary,
)
from torchvision.datasets import ImageFolder

import pack
from feedline.data.sources import tar_index

SHARDS = "data=shards", "data.root=packed", "data.index_dir=indexes"


@pytest.fixture
def webdataset():
    return pytest.importorskip("webdataset")


@pytest.fixture
def packed(photos):
    run(f"data.root={photos}", "out=packed", "shard_mb=0.05", script=pack, run_dir=None)
    assert len(list(Path("packed/train").iterdir())) > 3
    return Path("packed")


def contents(folder):
    return [(Path(path).read_bytes(), label) for path, label in ImageFolder(folder).samples]


@pytest.mark.parametrize("loader", STRATEGIES)
def test_shards_give_the_folders_batches(loader, device, packed, tiny):
    batches = all_batches(
        *tiny, *SHARDS, f"loader={loader}", f"device={device}", "loader.workers=1"
    )
    assert_same_batches(batches, all_batches(*tiny), ONE_LEVEL if device == "cuda" else 0)


def test_more_ranks_than_shards(packed, tiny):
    assert len(list(packed.glob("val/*.tar"))) == 1
    command(*tiny, *SHARDS, "nproc=2", "run_dir=two")
    assert_same_weights("two", run(*tiny), 1e-5)
    assert summary("two")["classes"] == ["ant", "bee", "cat"]


def test_webdataset_reads_our_shards(packed, photos, webdataset):
    shards = list(map(str, packed.glob("train/*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=False).to_tuple("jpg", "cls")
    assert sorted((data, int(label)) for data, label in samples) == sorted(
        contents(photos / "train")
    )


def test_we_read_webdatasets_shards(photos, tiny, webdataset):
    Path("packed").mkdir()
    for split in "train", "val":
        with webdataset.ShardWriter(
            f"packed/set-{split}-%03d.tar", maxcount=7, verbose=0
        ) as writer:
            for number, (data, label) in enumerate(contents(photos / split)):
                key = f"{'long/' * 30}{number:04}"
                writer.write({"__key__": key, "input.jpg": data, "cls": label, "json": {"a": 1}})
    assert_same_batches(all_batches(*tiny, *SHARDS), all_batches(*tiny))


def test_a_shard_is_indexed_once_until_it_changes(packed, tiny, monkeypatch):
    all_batches(*tiny, *SHARDS)
    scanned, scan = Path("scanned"), tar_index.scan  # a file, since other processes scan

    def noting(shard, *fields):
        with scanned.open("a") as file:
            print(shard.name, file=file)
        return scan(shard, *fields)

    monkeypatch.setattr(tar_index, "scan", noting)
    shutil.copyfile(packed / "train/000000.tar", packed / "train/000001.tar")
    all_batches(*tiny, *SHARDS)
    assert scanned.read_text().split() == ["000001.tar"]


@pytest.mark.parametrize(
    "spoil", [gzip.compress, lambda data: data[:9000], lambda data: b"", "at a header"]
)
def test_a_damaged_or_compressed_shard_is_named(spoil, packed, tiny):
    shard = packed / "train/000001.tar"
    with tarfile.open(shard) as tar:
        header = tar.getmembers()[4].offset
    data = shard.read_bytes()
    shard.write_bytes(spoil(data) if callable(spoil) else data[:header])
    assert "000001.tar is cut short" in refusal(*tiny, *SHARDS)


def test_a_sample_without_a_label_is_a_bad_file(packed, tiny):
    with tarfile.open(packed / "val/000000.tar", "a") as tar:
        tar.addfile(tarfile.TarInfo("odd.jpg"), io.BytesIO())
    assert "000000.tar:odd: it has no .cls" in refusal(*tiny, *SHARDS)
    result = summary(run(*tiny, *SHARDS, "data.on_error=skip"))
    assert result["val"]["count"] == 5 and result["skipped"][0].endswith(":odd")


def test_packing_overwrites_nothing(packed, photos):
    assert "is not empty" in refusal(f"data.root={photos}", "out=packed", script=pack)


def test_imagenette_is_downloaded_once_by_one_rank(photos, tiny, tmp_path):
    with tarfile.open("set.tgz", "w:gz") as tar:
        tar.add(photos, "imagenette2-320")
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.command)

    server = HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"data.url='http://127.0.0.1:{server.server_port}/set.tgz'"
    arguments = *tiny, "data=imagenette", "data.root=nette", url
    md5 = f"data.md5='{hashlib.md5(Path('set.tgz').read_bytes()).hexdigest()}'"
    try:
        assert "Cannot download" in refusal(*arguments)  # the real archive's checksum
        assert not Path("nette").exists()
        one_download = requests.copy()
        requests.clear()
        command(*arguments, md5, "nproc=2", "run_dir=two")
        assert_same_weights("two", run(*arguments, md5), 1e-5)
    finally:
        server.shutdown()
        server.server_close()
    assert requests == one_download


def tar_of(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def test_a_zeroed_end_or_a_second_tar_file_is_refused(packed, tiny):
    with tarfile.open(shard := packed / "train/000001.tar") as tar:
        data, header = shard.read_bytes(), tar.getmembers()[4].offset
    for spoilt in data[:header].ljust(len(data), b"\0"), data + data:
        shard.write_bytes(spoilt)
        assert "zeroed, or two tar files joined" in refusal(*tiny, *SHARDS)


def test_fields_are_grouped_as_webdataset_groups_them(webdataset):
    fields = {"seg.png": b"mask", "jpg": b"photo", "output.cls": b"7", "cls": b"2"}
    shard = tar_of(Path("a.tar"), {f"{k}.{f}": data for k in "ab" for f, data in fields.items()})
    theirs = webdataset.WebDataset(str(shard), shardshuffle=False).to_tuple("__key__", "cls", "jpg")
    ours = [
        (k.decode(), b"%d" % n, shard.read_bytes()[at:][:size])
        for k, n, at, size in tar_index.scan(shard)
    ]
    assert ours == list(theirs)


def test_numbered_class_folders_agree_with_other_shards_or_say_so(tiny, capsys):
    root = make_folder(Path("digits"), 24, 12, list(map(str, range(12))))
    run("data.root=digits", "out=ours", script=pack, run_dir=None)
    assert "differ from the folders' names" in capsys.readouterr().out
    trained = summary(run(*tiny, "data.root=digits"))["val"]
    members = {}
    for path in root.glob("val/*/*"):
        members |= {path.name: path.read_bytes(), f"{path.stem}.cls": path.parent.name.encode()}
    tar_of(Path("packed/val/0.tar"), members)
    scoring = *tiny, *SHARDS, "mode=eval", "weights=run/last.pt"
    assert "could be a name, or a place" in refusal(*scoring, run_dir="out")
    Path("packed/classes.txt").write_text("\n".join(map(str, range(12))))
    assert summary(run(*scoring, run_dir="out"))["val"] == pytest.approx(trained)
