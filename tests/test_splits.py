"""What the data says about its splits is followed or refused. Test data is only ever scored."""

import shutil
import signal
from functools import partial
from pathlib import Path
from unittest.mock import DEFAULT, patch

import numpy as np
import pytest
from layouts import CLASSES, SMALL, dealt, folder, parquet, put, shards, table, tensors
from photos import MEAN, STD, pillow, validation_crop
from running import command, refusal, rows, run, sources_of, summary, weights
from torchvision.datasets import ImageFolder

import pack
from feedline import Loader
from feedline.errors import UserError
from feedline.run import test_split
from models.small import SmallNet

KINDS = {
    "folder": folder,
    "inside_classes": lambda samples: folder(samples, "{label}/{part}/{number}"),
    "file_names": lambda samples: folder(samples, "{label}/{part}_{number}"),
    "table_paths": table,
    "table_column": lambda samples: table(samples, "Split"),
    "parquet": parquet,
    "parquet_column": lambda samples: parquet(samples, "subset"),
    "shards": shards,
    "tensors": tensors,
}


def sizes(*keys):
    return [len(source) for source in sources_of(*keys).values()]


def names(source):
    return {source.name(index) for index in range(len(source))}


@pytest.mark.parametrize("kind", KINDS)
def test_with_train_and_test_a_holdout_validates_and_the_test_is_scored(kind):
    keys = KINDS[kind](dealt(train=21, test=9))
    result = summary(run(*keys, *SMALL))
    held = result["val"]["count"]
    assert held <= 3 and weights("run", key="train_size") == 21 - held
    scoring = *keys, *SMALL, "mode=eval", "weights=run/best.pt"
    assert summary(run(*scoring, run_dir="test"))["val"] == pytest.approx(result["test"])
    assert result["test"]["count"] == 9 and "test" in summary("test")["split"]
    again = summary(run(*scoring, "data.val_split=train", run_dir="held"))
    assert again["val"] == pytest.approx(result["val"])
    assert sizes(*keys, "data.val_split=test") == [21, 9]


@pytest.mark.parametrize("kind", ["folder", "parquet", "parquet_column", "shards"])
def test_parts_are_kept_apart_and_keys_choose_among_them(kind):
    keys = KINDS[kind](dealt(train=12, mini_train=6, id_val=3, val=4, test=5))
    whole = "set-" * (kind == "shards")
    if kind == "shards":  # set-val is no more usual than set-id_val
        assert "Choose data.val_split from: set-id_val, set-val" in refusal(*keys)
    else:
        assert sizes(*keys) == [12, 4]
    chosen = f"data.train_split=[{whole}train,{whole}mini_train]", f"data.val_split={whole}id_val"
    assert sizes(*keys, *chosen) == [18, 3]
    assert sizes(*keys, "data.train_split=every", "data.val_split=every") == [18, 7]
    assert "ood_val must name one part" in refusal(*keys, "data.val_split=ood_val")
    assert "in two splits" in refusal(*keys, *chosen, f"data.test_split={whole}train")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("parquet", "dev"),
        ("table_column", "validate"),
        ("folder", "seg_val"),
        ("shards", "val2017"),
    ],
)
def test_other_names_for_validation(kind, name):
    assert sizes(*KINDS[kind](dealt(train=21, **{name: 9}))) == [21, 9]


@pytest.mark.parametrize("lay_out", [table, parquet])
def test_columns_of_numbers_and_flags(lay_out):
    keys = lay_out([(n // 10, *each[1:]) for n, each in enumerate(dealt(a=27))], "split")
    assert "data.train_split" in refusal(*keys)
    assert sizes(*keys, "data.train_split=0", "data.val_split=2", "data.test_split=1") == [10, 7]
    shutil.rmtree("data")
    keys = lay_out([(n < 21, *each[1:]) for n, each in enumerate(dealt(a=30))], "is_train")
    assert sizes(*keys) == [18, 3]
    assert sum(sizes(*keys, "data.split_column=false")) == 30


def test_a_tables_other_folder_is_not_pooled_with_train():
    keys = table(dealt(train=21, external=9))
    assert "in the part external" in refusal(*keys)
    assert sizes(*keys, "data.val_split=external") == [21, 9]


def test_a_part_with_an_unknown_name_is_asked_about():
    keys = folder(dealt(train=21, site_b=9))
    assert "Choose data.val_split from: site_b" in refusal(*keys)
    assert sizes(*keys, "data.val_split=false") == [18, 3]
    Path("data/train").rename("data/site_a")
    assert "site_a, site_b each hold ant, bee, cat" in refusal(*keys)
    assert sizes(*keys, "data.train_split=site_a", "data.val_split=site_b") == [21, 9]
    assert sources_of(*keys, "data.train_split=.")["train"].classes == ["site_a", "site_b"]
    Path("data/site_b").rename("data/test")
    assert "not plain which trains" in refusal(*keys)
    Path("data/site_a").rename("data/train")
    assert "is a test split" in refusal(*keys, "data.root=data/test")


@pytest.mark.parametrize("form", ["{part}/{number}", "{part}/patient{number}/0"])
@pytest.mark.parametrize("classes", [("invalid", "valid"), ("control", "test"), ("a", "test_tube")])
def test_classes_may_be_named_as_splits_are(classes, form):
    keys = folder(dealt(**dict.fromkeys(classes, 15)), form)
    assert sources_of(*keys)["train"].classes == list(classes) and sizes(*keys) == [26, 4]


def test_one_file_or_class_with_a_splits_name_states_nothing():
    keys = folder(dealt(bus=15, train=15), "{part}/{part}_{number}")
    put("bus/test.jpg", Path("data/bus/bus_0.jpg").read_bytes())
    assert sum(sizes(*keys)) == 31


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("a/{}.dcm", "folder", "has no image files, but it has: 2 .dcm. Unpack or convert"),
        ("train/a/{}.npy", "folder", "it has: 2 .npy. Unpack or convert"),
        ("{}.dcm", "folder", "it has: 2 .dcm"),
        ("train/{}.npy", "tensors", "no .pt or .pth files, but it has: 2 .npy"),
        ("a/{}.jpg", "shards", "choose their source: data=folder"),
    ],
)
def test_files_of_another_kind_are_named(name, kind, expected):
    for number in range(2):
        put(name.format(number), b"content")
        put(name.format(number).replace("a/", "b/"), b"content")
    message = refusal(f"data={kind}", "data.root=data")
    assert expected in message.replace(" 4 .", " 2 .") and "Add some" not in message


def test_the_test_score_is_of_best_pt_at_any_number_of_ranks():
    keys = *folder(dealt(train=16, val=5, test=9)), *SMALL, "epochs=3", "ema_decay=0.5"
    keys += (
        "monitor=loss",
        "optim.lr=20",
        "schedule.warmup_epochs=3",
        "loader=cached",
        "report=true",
    )
    command(*keys, "nproc=2", "run_dir=run")
    result, model = summary("run"), SmallNet(3, 3, width=2).eval()
    assert result["best"]["step"] < result["steps"]
    model.load_state_dict(weights("run", "best.pt", "ema"))
    paths = sorted(Path("data/test").glob("*/*.jpg")) + sorted(Path("data/test").glob("*/*.png"))
    scoring = "mode=eval", "weights=run/best.pt", "data.val_split=test", "report=false"
    assert summary(run(*keys, *scoring, run_dir="out"))["val"] == pytest.approx(
        result["test"], rel=1e-4
    )
    losses = {Path("data", row["file"]): float(row["loss"]) for row in rows("out")}
    assert losses.keys() == set(paths)
    image = (validation_crop(pillow(paths[0]), 8) - MEAN) / STD
    expected = -model(image[None]).log_softmax(1)[0, CLASSES.index(paths[0].parent.name)]
    assert losses[paths[0]] == pytest.approx(expected.item(), rel=0.05, abs=0.02)
    assert "best.pt, scored once on 9 images" in Path("run/report.html").read_text()
    last = summary(run(*keys, *scoring, "weights=run/last.pt", "data.val_split=val", run_dir="l"))
    assert last["val"] == pytest.approx(result["val"], rel=1e-4)  # last.pt kept its own weights


def test_it_is_scored_only_when_the_run_finishes_and_a_stop_only_puts_it_off():
    keys = *folder(dealt(train=16, val=5, test=9)), *SMALL, "epochs=2"
    with patch.object(test_split, "open_test", wraps=test_split.open_test) as opened:
        assert "test" not in summary(run(*keys, "max_steps=4")) and not opened.called
        opened.side_effect = lambda *_: signal.raise_signal(signal.SIGTERM) or DEFAULT
        with pytest.raises(SystemExit):
            run(*keys, "max_steps=8")
        opened.side_effect = None
        assert summary(run(*keys))["test"]["count"] == 9
        assert "test" in summary(run(*keys)) and opened.call_count == 2
    patient = run(*keys, "epochs=9", "patience=1", "optim.lr=0", run_dir="patient")
    assert summary(patient)["steps"] < 36 and summary(patient)["test"]["count"] == 9


@pytest.mark.gpu
@pytest.mark.parametrize("loader", ["resident", "gpu_decode"])
def test_best_pt_is_scored_after_a_run_with_cuda_graphs(loader):
    keys = *folder(dealt(train=16, val=5, test=9)), *SMALL, "device=cuda", "precision=fp32"
    keys += f"loader={loader}", "epochs=4", "monitor=loss"
    result = summary(run(*keys))
    scored = run(*keys, "mode=eval", "weights=run/best.pt", "data.val_split=test", run_dir="out")
    assert result["test"]["loss"] == pytest.approx(summary(scored)["val"]["loss"], rel=0.02)


def flatten_test():
    for path in list(Path("data/test").glob("*/*")):
        path.rename(f"data/test/{path.name}")
    for name in CLASSES:
        Path("data/test", name).rmdir()


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (flatten_test, "has no class folders"),
        (lambda: Path("data/test/ant").rename("data/test/dog"), "not among the 3 classes"),
        (lambda: put("test/ant/bad.jpg", b"damaged"), "bad.jpg"),
    ],
)
def test_an_unusable_test_folder_does_not_stop_a_run(spoil, expected, capsys):
    keys = *folder(dealt(train=21, test=9)), *SMALL
    spoil()
    assert "test" not in summary(run(*keys))
    assert expected in capsys.readouterr().out.partition("test split was not scored")[2]
    if spoil is flatten_test:
        scored = run(*keys, "mode=eval", "weights=run/last.pt", run_dir="out")
        assert summary(scored)["val"] == pytest.approx(summary("run")["val"])


def test_a_bad_test_file_on_one_rank_leaves_no_other_waiting():
    keys = *folder(dealt(train=16, val=5, test=9)), *SMALL
    put("test/ant/bad.jpg", b"damaged")
    assert "bad.jpg" in command(*keys, "nproc=2", "run_dir=run")
    assert summary("run").keys() & {"val", "test"} == {"val"}


def test_scoring_says_when_the_samples_chose_the_model(capsys):
    keys = *folder(dealt(train=21, test=9)), *SMALL
    assert "test" not in summary(run(*keys, "data.val_split=test"))
    run(*keys, "mode=eval", "weights=run/best.pt", "data.root=data/test", run_dir="out")
    assert "no fair test" in capsys.readouterr().out and summary("out")["val"]["count"] == 9


def test_the_labels_of_a_flat_val_are_never_given_to_a_flat_test():
    samples = dealt(train=21, val=3)
    keys = *folder(samples[:21]), *SMALL, "data.val_labels=labels.csv"
    for split in "val", "test":
        folder([(split, *each[1:]) for each in samples[21:]], "{part}/{number}")
    lines = (f"{n}{path.suffix},{label}" for n, (_, label, path) in enumerate(samples[21:]))
    Path("labels.csv").write_text("\n".join(lines))
    assert summary(run(*keys)).keys() & {"val", "test"} == {"val"}
    scoring = "mode=eval", "weights=run/best.pt", "data.val_split=test"
    assert "has no class folders" in refusal(*scoring, run_dir="out")


def test_pack_and_check_keep_the_test_split_apart(capsys):
    keys = folder(dealt(train=21, test=9))
    run("data.root=data", "out=packed", script=pack)
    packed = "data=shards", "data.root=packed", "data.index_dir=null"
    assert sizes(*packed) == [18, 3] and sizes(*packed, "data.val_split=test") == [18, 9]
    shutil.copy("data/train/ant/0.jpg", "data/test/ant/leak.jpg")
    run(*keys, *SMALL, "mode=check")
    assert "1 image(s) are identical in the test split and another" in capsys.readouterr().out


def test_shards_with_no_split_get_a_holdout():
    found = sources_of(*shards(dealt(a=15, b=15), "{part}.tar"))
    assert np.bincount(found["val"].labels).tolist() == [1, 1, 1]
    assert len(names(found["train"]) | names(found["val"])) == 30 and len(found["train"]) == 27


def test_datasets_for_train_and_test():
    folder(dealt(train=21, test=9))
    node = "++data.{0}={{_target_:torchvision.datasets.ImageFolder,root:data/{0}}}".format
    keys = "data=torch", node("train"), node("test")
    result = summary(run(*keys, *SMALL))
    assert (result["val"]["count"], result["test"]["count"]) == (3, 9)
    assert sizes(*keys, "data.val_split=test") == [21, 9]


def test_a_hugging_face_datasets_split_column_is_followed():
    datasets = pytest.importorskip("datasets")
    parquet(dealt(train=18, val=5, test=7), "split")
    rows = datasets.Dataset(pytest.importorskip("pyarrow.parquet").read_table("data/data"))
    rows = rows.class_encode_column("label").cast_column("image", datasets.Image())
    rows.save_to_disk("saved")
    keys = "data=torch", "data.train._target_=probes.hugging_face", "+data.train.folder=saved"
    result = summary(run(*keys, *SMALL))
    assert (result["val"]["count"], result["test"]["count"]) == (5, 7)
    assert weights("run", key="config")["data"]["image_field"] == "image"
    assert [len(Loader(rows, split=split).dataset) for split in ("train", "val")] == [18, 5]


@pytest.mark.parametrize(
    ("lay_out", "key", "value"),
    [(parquet, "label_column", "label"), (tensors, "image_key", "images")],
)
def test_a_checkpoint_keeps_what_the_source_settled_on(lay_out, key, value):
    run(*lay_out(dealt(train=21, val=9)), *SMALL, "max_steps=1")
    assert weights("run", key="config")["data"][key] == value


def test_a_loader_gives_all_of_a_folder_or_asks():
    folder(dealt(train=21, external=9))
    with pytest.raises(UserError, match="holdout=0 to score all"):
        Loader("data/external", split="val")
    shutil.rmtree("data/external/ant")
    labels = Loader("data/external", split="val", holdout=0).dataset.labels
    assert labels.tolist() == [1, 1, 1, 2, 2, 2]
    Path("data/external").rename("data/test")
    with pytest.raises(UserError, match='no "val" split'):
        Loader("data", split="val")
    assert len(Loader("data/test", split="val").dataset) == 6 and len(Loader("data").dataset) == 21
    with pytest.raises(UserError, match='not the "train" split'):
        Loader("data/test")


@pytest.mark.parametrize("form", ["root", "folder", "dataset", "source"])
def test_a_loaders_holdout_is_disjoint_from_its_training_samples(form):
    keys = folder(dealt(train=21, test=9))
    source = sources_of(*keys, "data.val_split=test")["train"]
    given = {"root": "data", "folder": "data/train", "dataset": ImageFolder("data/train")}
    train, val = (
        names(Loader(given.get(form, source), split=split, holdout=0.3).dataset)
        for split in ("train", "val")
    )
    assert (len(train), len(val), len(train | val)) == (15, 6, 21)
    assert not any("/test/" in name.removeprefix(str(Path.cwd())) for name in train | val)


@pytest.mark.parametrize("root", ["data", "data/train"])
def test_a_loader_takes_all_of_class_folders_unless_it_has_a_holdout(root):
    folder(dealt(train=30), "{label}/{number}" if root == "data" else "{part}/{label}/{number}")
    expected = ImageFolder(Path(root).absolute())
    for options in {}, {"split": "val", "holdout": 0}:
        source = Loader(root, **options).dataset
        assert [source.name(k) for k in range(30)] == [path for path, _ in expected.samples]
        assert (source.targets, source.class_to_idx) == (expected.targets, expected.class_to_idx)
    with pytest.raises(UserError, match="holdout=0 to score all"):
        Loader(root, split="val")


def test_a_loader_on_a_dataset_has_the_targets_of_its_own_samples():
    folder(dealt(train=30))
    whole = ImageFolder("data/train")
    assert Loader(whole).dataset.targets == whole.targets
    val = Loader(whole, split="val", holdout=0.2).dataset
    assert val.targets == [val.read(k)[1] for k in range(6)]
    assert val.class_to_idx == whole.class_to_idx


@pytest.mark.parametrize(
    ("parts", "form"),
    [
        ({"all": 30}, "{label}/{number}"),
        ({"train": 30}, "{part}/{label}/{number}"),
        ({"Training": 21, "test": 9}, "{part}/{label}/{number}"),
        ({"train": 15, "id_val": 6, "val": 9}, "{part}/{label}/{number}"),
        ({"train": 21, "test": 9}, "{label}/{part}_{number}"),
        ({"train": 21, "val": 9}, "{label}/{part}/{number}"),
    ],
)
def test_with_the_same_holdout_a_loader_has_the_samples_of_train_py(parts, form):
    folder(dealt(**parts), form)
    root = Path("data").absolute()
    expected = sources_of("data=folder", f"data.root={root}", "data.holdout=0.3")
    for split, loader in {s: Loader(root, split=s, holdout=0.3) for s in expected}.items():
        found, wanted = loader.dataset, expected[split]
        assert [*map(found.name, range(len(found)))] == [*map(wanted.name, range(len(wanted)))]
        assert found.targets == wanted.labels.tolist()


@pytest.mark.parametrize(
    ("form", "holdout"),
    [("root", None), ("link", 0), ("folder", 0.1), ("dataset", None), ("source", 0.1)],
)
def test_a_holdout_that_another_loader_trains_on_is_refused(form, holdout):
    keys = folder(dealt(train=21, test=9))
    Path("link").symlink_to("data")
    source = sources_of(*keys, "data.val_split=test")["train"]
    objects = {"dataset": ImageFolder("data/train"), "source": source}
    paths = {"root": "data", "link": Path("data/../link"), "folder": "data/train"}
    train = partial(Loader, objects.get(form, "data"), holdout=holdout)
    val = partial(Loader, (objects | paths)[form], split="val", holdout=0.3)
    for first, second in (train, val), (val, train):
        live = first()
        live.cycle = live  # so that only the garbage collector can free it
        with pytest.raises(UserError, match="the same holdout"):
            second()
        del live
        second()


def test_the_training_data_may_be_scored_on_request():
    folder(dealt(all=30), "{label}/{number}")
    dataset = ImageFolder("data")
    loaders = [Loader("data"), Loader("data", split="val", holdout=0)]
    loaders += [Loader(dataset), Loader(dataset, split="val")]
    assert [len(loader.dataset) for loader in loaders] == [30] * 4


def test_a_split_inside_train_is_no_class():
    keys = folder(dealt(**{"train": 18, "train/test": 6, "val": 6}))
    assert "train/test holds the classes" in refusal(*keys)


def test_a_parquet_column_neither_empties_nor_pools_the_validation_file():
    keys = parquet(dealt(val=6, id_val=4), "split")
    Path("data/data/train-00000-of-00001.parquet").rename("data/data/val.parquet")
    parquet(dealt(train=20), "split")
    assert sizes(*keys) == [20, 6]
    shutil.copy("data/data/train-00000-of-00001.parquet", "data/data/val.parquet")
    assert "has train for samples whose path says val" in refusal(*keys)


def test_a_parquet_column_is_found_where_each_file_holds_one_part():
    for number, samples in enumerate([dealt(train=20), dealt(val=7)]):
        keys = parquet(samples, "origin")
        Path("data/data/train-00000-of-00001.parquet").rename(f"data/data/{number}.parquet")
    assert sizes(*keys) == [20, 7]


def test_an_empty_parquet_label_is_no_class():
    samples = [(part, label.replace("bee", ""), path) for part, label, path in dealt(train=30)]
    assert sources_of(*parquet(samples))["train"].classes == ["ant", "cat"]


def test_data_that_the_model_has_seen_is_scored_only_on_request():
    run(*folder(dealt(train=21, val=9)), *SMALL, "max_steps=1")
    for split in "train", "val":
        shutil.copytree(f"data/{split}", "pooled", dirs_exist_ok=True)
    scoring = *SMALL, "mode=eval", "weights=run/last.pt", "data.root=pooled"
    assert "21 of the 21 training files" in refusal(*scoring, run_dir="out")
    assert summary(run(*scoring, "data.val_split=.", run_dir="out"))["val"]["count"] == 30


def test_a_tensors_number_may_be_a_name_or_a_place():
    samples = dealt(train=21, val=9)
    Path("classes.txt").write_text("2\n0\n1")
    keys = *tensors(samples), "data.classes=classes.txt"
    assert "data.class_numbers" in refusal(*keys)
    saved = [CLASSES.index(label) for _, label, _ in samples[21:]]
    for meaning, expected in ("places", saved), ("names", [(k + 1) % 3 for k in saved]):
        val = sources_of(*keys, f"data.class_numbers={meaning}")["val"]
        assert [val.read(k)[1] for k in range(9)] == expected
