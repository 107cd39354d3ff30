"""Text and fields of varying shape, which arrive as lists, from every source."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from running import STRATEGIES, all_batches, curve, loading, refusal, run

import feedline
import pack
from feedline.data import cache, uncropped
from feedline.data.batch import Batch, PerSample
from feedline.data.sources import shards, tar_index
from feedline.errors import UserError
from feedline.tasks.classification import Classification


def jpeg(number):
    Image.new("RGB", (24, 20), (number % 256, 0, 0)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def item(k):
    return {
        "image": jpeg(k),
        "target": k % 2,
        "id": k,
        "text": f"a café, number {k}" + "!" * k,
        "tags": ["red"] * ((k + 1) % 3),
        "tokens": torch.arange(k % 5) + k,
        "grid": np.full((2, 1 + k % 3), k / 2, np.float32),
    }


class Items:
    classes = "even", "odd"

    def __init__(self, count=24, make=item):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, k):
        return self.make(k)


def check(batch, names=("text", "tags", "tokens", "grid")):
    for name in names:
        assert isinstance(batch[name], list)
        for k, entry in zip(batch["id"].tolist(), batch[name], strict=True):
            if name in ("tokens", "grid"):
                assert entry.device == batch["id"].device
                torch.testing.assert_close(entry.cpu(), torch.as_tensor(item(k)[name]))
            else:
                assert entry == item(k)[name]


def epochs(data, count=2, **options):
    with feedline.Loader(data, 8, **{"image_size": 8, "workers": 0} | options) as loader:
        return [batch for _ in range(count) for batch in loader]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_lists_arrive_with_an_entry_for_each_sample(strategy, device, monkeypatch):
    monkeypatch.setattr(uncropped, "PART_BYTES", 5000)  # so that a batch is made in parts
    for batch in epochs(Items(), 3, strategy=strategy, device=device, workers=1):
        check(batch)
        assert len({each.untyped_storage().data_ptr() for each in batch["grid"]}) == 1


def test_a_cache_keeps_the_lists_that_it_has_room_for(monkeypatch):
    missed, find = [], cache.Cache.find

    def noting(self, job):
        found, missing = find(self, job)
        missed.append(len(missing.indices))
        return found, missing

    monkeypatch.setattr(cache.Cache, "find", noting)
    for spare, is_full in (0, False), (-20_000, True):
        monkeypatch.setattr(cache, "SPARE_BYTES", spare)
        list(map(check, epochs(Items(), 4, strategy="cached")))
        assert bool(sum(missed[-3:])) == is_full and sum(missed[-3:]) < 24


def test_a_rare_shape_is_refused_until_it_is_declared():
    data = Items(2000, lambda k: {"x": np.zeros(1 + (k == 1001))})
    with pytest.raises(UserError, match=r"(?s)Items\[1001\] has .*x as float64 \[2\].*list_fields"):
        epochs(data, 1, split="val")
    data.list_fields = ["x"]
    assert all(isinstance(batch["x"], list) for batch in epochs(data, 1, split="val"))


def test_a_batchs_methods_go_by_row_in_lists_and_by_view_in_views():
    rows = [torch.full((k,), k) for k in range(5)]
    fields = {"text": PerSample("abcde"), "boxes": [PerSample(rows), PerSample(rows[::-1])]}
    batch = Batch([torch.arange(5), -torch.arange(5)], None, {}, fields)
    first, second = batch.map(lambda tensor: 2 * tensor).clone().chunks(2)
    assert (first.size, first["text"], second["text"]) == (3, list("abc"), list("de"))
    assert [view.tolist() for view in second.images] == [[6, 8], [-6, -8]]
    assert [each.tolist() for each in second["boxes"][1]] == [[2], []]
    assert batch.take([4, 0])["text"] == ["e", "a"] and len(batch.tensors()) == 12
    assert Batch(None, None, {}, {"text": fields["text"]}).size == 5


def test_validation_leaves_a_bad_files_row_out_of_the_lists():
    data = Items(make=lambda k: item(k) | ({"image": b"damaged"} if k == 2 else {}))
    check(batch := epochs(data, 1, split="val", on_error="skip")[0])
    assert batch["id"].tolist() == [0, 1, 3, 4, 5, 6, 7]


class Reading(Classification):
    def __init__(self, dataset, **_):
        super().__init__(2)

    def step(self, model, batch):
        check(batch)
        return super().step(model, batch) | {"rows": len(batch["text"])}


def with_a_note(count=24):
    return Items(count, lambda k: {"image": jpeg(k), "target": k % 2, "note": "a" * k or "b"})


def torch_keys(tiny, name):
    return *tiny[2:], "data=torch", f"data.train._target_=test_lists.{name}", "epochs=1"


def test_a_task_reads_them_in_each_pass_but_not_in_a_cuda_graph(tiny):
    keys = *torch_keys(tiny, "Items"), "task._target_=test_lists.Reading"
    assert curve(run(*keys, "accumulate=3"), "train/rows") == [(1, 4)]
    said = refusal(*keys, "cuda_graph=true", "++optim.fused=true", run_dir="graph")
    assert 'it reads "text", which is a list' in said


def test_text_that_nobody_asked_for_hinders_nothing(tiny):
    keys = torch_keys(tiny, "with_a_note")
    assert curve(run(*keys, "cuda_graph=true", "++optim.fused=true"), "train/loss")
    assert list(epochs(with_a_note(), 1, mixup=0.2)[0]) == ["image", "target"]
    keys += ("augment.mixup=0.2",)
    assert 'cannot transform "note"' in refusal(*keys, "data.fields=[note]", run_dir="asked")
    patchy = Items(make=lambda k: {"x": k, "note": None if k % 2 else "a"})
    assert epochs(patchy, 1, split="val")[0]["note"] == ["a", None] * 4


def test_tensor_files_hugging_face_parquet_and_tables_give_lists(tiny):
    datasets = pytest.importorskip("datasets")
    items = [item(k) | {"tokens": item(k)["tokens"].tolist()} for k in range(24)]
    for folder in "pt", "parquet", "table":
        Path(folder).mkdir()
    for k in range(24):
        saved = item(k) | {"image": torch.zeros(3, 4, 4), "grid": torch.tensor(item(k)["grid"])}
        torch.save(saved, f"pt/{k}.pt")
        Path(f"table/{k}.jpg").write_bytes(jpeg(k))
        del items[k]["grid"]
    (arrow := datasets.Dataset.from_list(items)).to_parquet("parquet/all.parquet")
    rows = [f'{k}.jpg,{k},"{item(k)["text"]}",00{k}' for k in range(24)]
    Path("table/t.csv").write_text("\n".join(["file,id,text,code", *rows]))

    check(epochs(arrow, 1)[0], ["text", "tags", "tokens"])
    check(all_batches(*tiny, "data=tensors", "data.root=pt")[0])
    tiny += ["task=simclr", "epochs=1"]  # which needs no targets
    keys = "data=parquet", "data.root=parquet", "data.cache_dir=cache"
    for batch in all_batches(*tiny, *keys, "data.fields=[id,text,tags,tokens]"):
        check(batch, ["text", "tags", "tokens"])
    keys = "data=table", "data.root=table", "data.fields=[id,text,code]", "data.list_fields=[code]"
    for batch in all_batches(*tiny, *keys):
        assert batch["text"] == [item(int(k))["text"] for k in batch["id"]]
        assert batch["code"] == [f"00{k:.0f}" for k in batch["id"]] and batch.targets is None


def write_as_img2dataset(folder, count=24, change=dict):
    """Shards of jpg, json and txt in one folder, each with a Parquet file and statistics."""
    webdataset = pytest.importorskip("webdataset")
    Path(folder).mkdir(exist_ok=True)
    for shard in range(2):
        with webdataset.TarWriter(f"{folder}/{shard:05}.tar") as writer:
            for k in range(shard, count, 2):
                about = json.dumps({"id": k, "exif": None, "url": "x" * 900}, indent=4)
                members = {"jpg": jpeg(k), "txt": item(k)["text"], "json": about}
                writer.write(change({"__key__": f"{k:09}", "npy": item(k)["grid"], **members}))
        Path(f"{folder}/{shard:05}.parquet").touch()
        Path(f"{folder}/{shard:05}_stats.json").write_text("{}")
    return Path(folder)


def check_captions(batch):
    ids = torch.tensor([about["id"] for about in batch["json"]])
    check({"id": ids, "text": batch["txt"]}, ["text"])
    red = batch["image"][:, 0].mean(dim=(1, 2)).cpu()
    assert (255 * (0.229 * red + 0.485) - ids).abs().max() < 3
    return ids


def test_captions_stay_on_the_fast_path_with_one_read(device, nvjpeg_calls, monkeypatch):
    root = write_as_img2dataset("set")
    source = shards.splits(root, None, False, fields=["txt", "json", "npy"])["val"]
    for batch in epochs(source, 1, strategy="gpu_decode", device=device):
        check({"id": check_captions(batch).to(device), "grid": batch["npy"]}, ["grid"])
    assert sum(len(rows) for _, rows in nvjpeg_calls) >= 24
    reads, read_file = [], tar_index.read_file
    monkeypatch.setattr(tar_index, "read_file", lambda *a: reads.append(a) or read_file(*a))
    assert list(source.read(3)) == ["image", "txt", "json", "npy"] and len(reads) == 1


def test_members_may_lie_far_apart(monkeypatch):
    monkeypatch.setattr(tar_index, "NEAR", 2000)
    with tarfile.open("0.tar", "w") as tar:
        for name in [f"{k}.{extension}" for extension in ("txt", "jpg") for k in range(9)]:
            Path(name).write_text(name)
            tar.add(name)
    source = shards.splits(Path(), None, False, fields=["txt"])["val"]
    assert source.read(4) == {"image": b"4.jpg", "txt": "4.txt"}


SHARDS = "data=shards", "data.root=set", "data.index_dir=null", "task=simclr", "augment.views=2"


def test_a_missing_or_changed_caption_is_noticed(tiny):
    keys = *tiny, *SHARDS, "data.fields=[txt,json]"
    write_as_img2dataset("set")
    run(*keys, "max_steps=1")
    assert "has no KEY.caption" in refusal(*keys, "data.fields=[caption]", run_dir="other")
    write_as_img2dataset("set", change=lambda sample: sample | {"txt": "another"})
    assert "have changed, in their txt" in refusal(*keys)

    def without_one(sample):
        return {k: v for k, v in sample.items() if (k, sample["__key__"]) != ("txt", "000000003")}

    write_as_img2dataset("set", change=without_one)
    assert "000000003: it has no .txt member" in refusal(*keys, run_dir="other")


def test_img2datasets_shards_are_read_from_a_url(tiny):
    url = f"data.root=file://{write_as_img2dataset('set').absolute()}"
    keys = *tiny, *SHARDS[:-1], url, "data.cache_dir=cache", "data.fields=[txt,json]"
    with loading(*keys, "epochs=1") as (*_, batches):
        assert sum(len(check_captions(batch)) for batch in batches) == 12 + 2


def test_an_index_lets_captions_be_read_by_range(tiny):
    url = f"data.root=file://{write_as_img2dataset('set').absolute()}"
    keys = *tiny, *SHARDS[:-1], url, "data.cache_dir=cache", "data.fields=[txt,json]", "epochs=1"
    run(*SHARDS[:2], script=pack, run_dir=None)
    assert "'data.fields=[txt,json]'" in refusal(*keys)
    run(*SHARDS[:2], "data.fields=[json,npy,txt]", script=pack, run_dir=None)
    with loading(*keys) as (dataset, _, batches):
        assert type(dataset.sources["train"]).__name__ == "RemoteShards"
        assert sum(len(check_captions(batch)) for batch in batches) == 12 + 2
