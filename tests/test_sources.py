"""data=parquet and data=torch, on files that the `datasets` library wrote."""

import hashlib
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from running import (
    ONE_LEVEL,
    STRATEGIES,
    all_batches,
    assert_same_batches,
    assert_same_weights,
    refusal,
    run,
    sources_of,
    summary,
)

import feedline
from feedline.data.fingerprint import digest_of_names
from feedline.data.sources import for_each, parquet
from feedline.data.sources.splits import as_splits
from feedline.errors import UserError

datasets = pytest.importorskip("datasets")
PARQUET = "data=parquet", "data.root=hub", "data.cache_dir=cache"
CLASSES = ["ant", "bee", "cat"]


def hub_rows(folder, names=CLASSES, **more):
    paths = sorted(folder.glob("*/*"), key=lambda path: path.name[::-1])
    columns = {
        "image": [{"bytes": path.read_bytes(), "path": path.name} for path in paths],
        "label": [names.index(path.parent.name) for path in paths],
    }
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=names)}
    rows = datasets.Dataset.from_dict(columns, datasets.Features(features))
    for name, values in more.items():
        rows = rows.add_column(name, values)
    return rows


@pytest.fixture
def hub(photos):
    for number in range(2):
        part = hub_rows(photos / "train").shard(2, number)
        part.to_parquet(f"hub/data/train-0000{number}-of-00002.parquet", batch_size=7)
    (val := hub_rows(photos / "val")).to_parquet("hub/data/validation-00000-of-00001.parquet")
    val.map(lambda _: {"label": -1}).to_parquet("hub/data/test-00000-of-00001.parquet")
    return Path("hub/data")


def from_torch(photos):
    keys = (
        f"++data.{s}={{_target_:torchvision.datasets.ImageFolder,root:'{photos / s}'}}"
        for s in ("train", "val")
    )
    return "data=torch", *keys


@pytest.mark.parametrize("loader", STRATEGIES)
def test_they_give_the_folders_batches(loader, device, hub, photos, tiny):
    expected, chosen = all_batches(*tiny), (f"loader={loader}", f"device={device}")
    for keys in PARQUET, from_torch(photos):
        assert_same_batches(
            all_batches(*tiny, *keys, *chosen),
            expected,
            ONE_LEVEL * (0.1 if device == "cpu" else 1),
        )


def test_parquet_is_converted_once_resumes_and_feeds_a_loader(hub, tiny, monkeypatch):
    run(*tiny, *PARQUET, "max_steps=3")
    monkeypatch.delattr(parquet, "convert")
    assert_same_weights(run(*tiny, *PARQUET), run(*tiny, run_dir="folder"))
    source = parquet.splits(Path("hub"), None, True, cache_dir="cache")["val"]
    with feedline.Loader(source, split="val", image_size=16, device="cpu", workers=1) as loader:
        assert torch.equal(next(iter(loader))[0], all_batches(*tiny)[-1].images)


def test_rows_with_no_label_are_left_out_and_a_changed_file_is_noticed(hub, photos, capsys):
    (hub / "validation-00000-of-00001.parquet").unlink()
    assert list(map(len, sources_of(*PARQUET).values())) == [42, 6]  # a holdout
    other = hub_rows(photos / "val", CLASSES[::-1])
    other = other.map(lambda row: {"label": -1 if row["label"] == 1 else row["label"]})
    other.to_parquet(hub / "test-00000-of-00001.parquet")
    val = sources_of(*PARQUET, "data.val_split=test")["val"]
    assert val.labels.tolist() == [0, 0, 2]  # by name, since that file numbers them backwards
    assert val.read(2)[0] == (photos / "val/cat/002.jpg").read_bytes()


def test_other_columns_and_layouts(photos, tiny):
    more = {"kg": [0.5 * k for k in range(48)], "tags": [["a", "b"][: k % 3] for k in range(48)]}
    hub_rows(photos / "train", **more).to_parquet("hub/full/train/0000.parquet")
    for column, classes, shape in ("kg", [], (43, 1)), ("tags", ["a", "b"], (43, 2)):
        source = sources_of(*PARQUET, f"data.label_column={column}")["train"]
        assert (source.classes, source.labels.shape) == (classes, shape)
    assert "image, label, kg, tags" in refusal(*tiny, *PARQUET, "data.label_column=y")
    Path("hub/full/train/0001.parquet").write_text("damaged")
    assert "0001.parquet is damaged" in refusal(*tiny, *PARQUET)
    hub_rows(photos / "val").to_parquet("hub/small/train/0000.parquet")
    assert "several data sets. Add one to data.root: full, small" in refusal(*tiny, *PARQUET)


def test_a_hugging_face_dataset_is_held_out_resumed_and_scored(photos, tiny):
    hub_rows(photos / "train").save_to_disk("saved")
    arguments = (
        *tiny,
        "data=torch",
        "data.train._target_=probes.hugging_face",
        "+data.train.folder=saved",
    )
    run(*arguments, "max_steps=2")
    assert_same_weights(run(*arguments), run(*arguments, run_dir="unbroken"))
    scored = summary(run(*arguments, "mode=eval", "weights=run/last.pt", run_dir="scored"))
    assert scored["classes"] == CLASSES and scored["val"] == pytest.approx(summary("run")["val"])
    assert "missing a required argument: 'folder'" in refusal(*arguments[:-1], run_dir="other")


class Homemade:
    """Its attributes have the usual names, and other meanings."""

    def __init__(self):
        self.features, self.classes, self.targets = torch.zeros(40, 2), 2, [1, 2] * 20

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.rand(1, 16, 16), index % 2


def test_a_homemade_random_dataset_has_its_own_classes_and_holdout(tiny):
    arguments = *tiny, "data=torch", "data.train._target_=test_sources.Homemade"
    assert summary(run(*arguments, "max_steps=1"))["classes"] == ["0", "1"]
    scored = run(*arguments, "mode=eval", "weights=run/last.pt", run_dir="scored")
    assert summary(scored)["val"]["count"] == 4


def test_lists_of_flags_and_bare_numbers(photos, tiny):
    more = {"flags": [[k % 2, 0, 1] for k in range(48)], "number": [k % 3 for k in range(48)]}
    hub_rows(photos / "train", **more).to_parquet("hub/train.parquet")
    source = sources_of(*PARQUET, "data.label_column=flags")["train"]
    assert {tuple(row) for row in source.labels} == {(0, 0, 1), (1, 0, 1)}
    Path("classes.txt").write_text("1\n2\n3")
    keys = "data.label_column=number", "data.classes=classes.txt"
    assert "could be a name" in refusal(*tiny, *PARQUET, *keys)


def test_a_column_named_label_comes_before_one_with_class_names(photos):
    rows = hub_rows(photos / "train").rename_column("label", "animal")
    rows.add_column("label", ["no", "yes"] * 24).to_parquet("hub/train.parquet")
    assert sources_of(*PARQUET)["train"].classes == ["no", "yes"]


@pytest.mark.parametrize(
    ("feature", "values"),
    [
        (datasets.Value("int64"), [k - 5 for k in range(6)]),
        (datasets.List(datasets.Value("float64")), [[k, 0.5] for k in range(5)] + [None]),
        (datasets.List(datasets.Value("int32"), length=2), [[k, 1] for k in range(6)]),
    ],
)
def test_regression_takes_a_column_as_amounts(feature, values, photos):
    rows = hub_rows(photos / "train").select(range(6)).add_column("y", values, feature=feature)
    rows.to_parquet("hub/train.parquet")
    sources = sources_of(*PARQUET, "data.label_column=y", "task=regression")
    found = sorted(row for source in sources.values() for row in source.labels.tolist())
    assert found == [np.ravel(value).tolist() for value in values if value is not None]


class Targeted:
    def __init__(self, kind):
        self.target = {
            "column": lambda k: np.array([k % 2]),  # as MedMNIST has them
            "flags": lambda k: np.array([k % 2, 1, 0]),
            "age": lambda k: 20 + k,
            "name": lambda k: "cat",
        }[kind]

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.full((1, 16, 16), index / 40), self.target(index)


TARGETED = "data=torch", "data.train._target_=test_sources.Targeted"


@pytest.mark.parametrize(
    ("kind", "task", "score"),
    [("column", "auto", "auroc"), ("flags", "multilabel", "map"), ("age", "regression", "mae")],
)
def test_a_datasets_whole_numbers_follow_the_task(kind, task, score, tiny):
    arguments = *tiny, *TARGETED, f"+data.train.kind={kind}"
    val = summary(run(*arguments, f"task={task}", "max_steps=1"))["val"]
    scored = summary(run(*arguments, "mode=eval", "weights=run/last.pt", run_dir="scored"))
    assert score in val and scored["val"] == pytest.approx(val)


def test_targets_that_cannot_be_told_are_refused(tiny):
    for kind in "flags", "name":
        assert "Cannot use Targeted[0]" in refusal(*tiny, *TARGETED, f"+data.train.kind={kind}")
    Path("classes.txt").write_text("1\n0")
    keys = "+data.train.kind=column", "data.classes=classes.txt"
    assert "could be a name" in refusal(*tiny, *TARGETED, *keys)


class Duck:
    """A source that inherits nothing, with attributes that only happen to have Feedline's names."""

    classes, subset, mine = ("a", "b"), "train", 7

    def __init__(self):
        self.labels, self.names = ["a", "b"] * 4, list("abcdefgh")
        self.targets = threading.Lock()  # as an open HDF5 file, it cannot be pickled

    def __getstate__(self):
        return vars(self) | {"targets": None}

    def __len__(self):
        return 8

    def name(self, index):
        return f"sample {index}"

    def read(self, index):
        return torch.full((3, 4, 4), index, dtype=torch.uint8), index % 2


def test_a_source_that_inherits_nothing_gets_the_defaults_and_keeps_its_own_attributes():
    splits = pickle.loads(pickle.dumps(as_splits({"val": Duck()}, training=False)))
    assert (splits.parts, splits.scored) == ({}, None) and as_splits(splits, False) is splits
    source = splits["val"]
    assert (source.mine, source.names, source.labels) == (7, list("abcdefgh"), None)
    assert source.thread_safe and source.class_to_idx == {"a": 0, "b": 1}
    assert [target for _, target in for_each(source, source.read, range(3))] == [0, 1, 0]
    text = "".join(f"sample {index}" for index in range(8))
    assert digest_of_names(source, "") == hashlib.sha256(text.encode()).hexdigest()[:32]
    with pytest.raises(UserError, match="no `subset`"):
        source.subset(np.arange(8) < 4)
