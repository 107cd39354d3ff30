"""data=table."""

import csv
import hashlib
import json
import shlex
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import photo, save
from running import (
    ONE_LEVEL,
    STRATEGIES,
    all_batches,
    assert_same_batches,
    assert_same_weights,
    refusal,
    rows,
    run,
    sources_of,
    summary,
)

import feedline
from feedline.data.fingerprint import digest_of_names
from feedline.data.sources import classes, folder, table
from feedline.errors import UserError

NAMES = "001", "007", "7", "é b"
CLEAN = "file,label\n001.jpg,cat\n007.jpg,dog\n7.jpg,cat\né b.jpg,dog\n"


@pytest.fixture
def four():
    for number, name in enumerate(NAMES):
        save(photo(number, 9, 9), Path("data/images", f"{name}.jpg"))


def source_of(text, saved_as="utf-8", name="labels.csv", **keys):
    Path("data", name).write_bytes(text.encode(saved_as))
    return table.splits(Path("data").absolute(), None, False, **keys)["val"]


def read(text, saved_as="utf-8", **keys):
    """Each file's target, and the classes."""
    source = source_of(text, saved_as, **keys)
    found = {
        Path(source.name(k)).stem: np.asarray(source.read(k)[1]).tolist()
        for k in range(len(source))
    }
    return [found.get(name) for name in NAMES], source.classes


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((CLEAN, encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        ("\ufeff" + CLEAN, "utf-16-be"),
        (CLEAN.replace(",", " ").replace("é b.jpg", '"é b.jpg"'), "utf-8"),
        *((CLEAN.replace(",", delimiter), "utf-8") for delimiter in (";", "\t", ", ")),
        *((CLEAN.replace("\n", end), "utf-8") for end in ("\r\n", "\r", "\n\n", ",,\n,,,\n")),
        *((CLEAN.replace(".jpg", end), "utf-8") for end in ("", ".JPG")),
        (CLEAN.partition("\n")[2].strip(), "utf-8"),
        ("My labels, 2024\n\n" + CLEAN.replace("file,label", "File,LABEL"), "utf-8"),
        ("Export;\n;\n" + CLEAN.replace(",", ";"), "utf-8"),
        ("Made by: A, B, C\nOn: Monday\n\n" + CLEAN.replace(",", ";"), "utf-8"),
        ('file,label,note\n001,cat,5" wide\n007,dog,"big" one\n7,cat\né b,dog,6"', "utf-8"),
        ("sep=;\n" + CLEAN.replace(",", ";"), "utf-8"),
        (CLEAN + "001.jpg,Cat.\n", "utf-8"),
        (',note,label,id\n0,"a, b\nc",cat,001\n1,,dog,007\n2,,cat,7\n3,,dog,"é b"', "utf-8"),
        (
            "f,y\nimages/001,cat\n.\\images\\007.jpg,dog\n"
            "data\\images\\7.jpg,cat\n{}/images/é b.jpg,dog",
            "utf-8",
        ),
    ],
)
def test_a_table_as_it_was_saved_gives_the_clean_result(text, encoding, four):
    assert read(text.format(Path("data").absolute()), encoding) == ([0, 1, 0, 1], ["cat", "dog"])


def test_a_file_outside_the_root_is_found_by_its_path(four):
    Path("data/images/7.jpg").rename("7.jpg")
    assert read(CLEAN.replace("\n7.jpg", f"\n{Path('7.jpg').absolute()}"))[0] == [0, 1, 0, 1]


def test_a_quoted_cell_far_down_is_read_as_one(four):
    text = "file,label\n" + "001.jpg,cat\n" * 3000 + '007.jpg,"dog, old"\n'
    assert read(text, targets="classes")[1] == ["cat", "dog, old"]


def test_the_delimiter_can_be_named(four):
    text = "001;a,b,c\n007;a,b,d\n"
    assert read(text, delimiter="semicolon", targets="multilabel")[1] == ["a", "b", "c", "d"]
    with pytest.raises(UserError, match=r"such as images/001.jpg.\n.*'001;a', 'b'.*data.delimiter"):
        read(text, delimiter="comma")


@pytest.mark.parametrize(
    ("names", "encoding"),
    [("bébé 1°", "cp1252"), ("кошка пёс", "cp1251"), ("猫 表", "cp932"), ("狗 猫", "gbk")],
)
def test_an_encoding_is_not_guessed_and_can_be_named(names, encoding, four):
    text = "file,label\n001,{}\n007,{}".format(*names.split())
    with pytest.raises(UserError, match=r"not utf-8 text: line 2 holds b'001,.*\n.*data.encoding"):
        read(text, encoding)
    assert read(text, encoding, encoding=encoding)[1] == sorted(names.split())
    assert read(text, "utf-8-sig", encoding=encoding)[1] == sorted(names.split())
    Path("classes.txt").write_text(names.replace(" ", "\n"), encoding)
    assert classes.read_classes(Path("classes.txt"), encoding) == names.split()


@pytest.mark.parametrize("folders", ["test", "/old/test", "C:\\old\\site_b\\images"])
def test_a_namesake_in_another_folder_is_taken_only_on_request(folders, four):
    text = "".join(f"{folders}/{line}\n" for line in CLEAN.splitlines()[1:])
    root = Path("data/images").absolute()
    Path("labels.csv").write_text(text)
    with pytest.raises(UserError, match=r"4 row.* no image file.*\n.*such as 001.jpg") as refused:
        table.splits(root, None, False, "labels.csv")
    prefix = str(refused.value).rpartition("data.path_prefix=")[2]
    source = table.splits(root, None, False, "labels.csv", path_prefix=prefix)["val"]
    assert list(source.names) == ["001.jpg", "7.jpg", "007.jpg", "é b.jpg"]


def test_files_of_another_kind_are_named():
    Path("data").mkdir()
    Path("data/001.dcm").touch()
    with pytest.raises(UserError, match=r"no image of a kind that is read.* 1 \.dcm"):
        read("file,label\n001,cat")


@pytest.mark.parametrize("end", ['"big" one', '5"', "ok"])
@pytest.mark.parametrize("row", ["{0},{1},{2}", "{2},{0},{1}"])
def test_a_stray_quote_hides_no_row(row, end, four):
    cells = zip(("file", *NAMES), ("label", *"abab"), ("note", "ok", '"blurry', end, "ok"))
    with pytest.raises(UserError, match=r"quotation mark .*: line 3 \('blurry"):
        read("\n".join(row.format(*each) for each in cells))


def test_json_lines_are_read(four):
    tags = ["red fox"], ["red fox", "it's, big"], [], ["it's, big"]
    records = [{"file_name": f"{n}.jpg", "tags": t, "id": 1} for n, t in zip(NAMES, tags)]
    text, keys = "\n\n".join(map(json.dumps, records)), {"name": "metadata.jsonl"}
    expected = [[0, 1], [1, 1], [0, 0], [1, 0]], ["it's, big", "red fox"]
    assert read(text, targets="multilabel", **keys) == expected
    with pytest.raises(UserError, match="line 8 is no JSON object"):
        read(text + '\n{"file_name": ', **keys)


FLAGS = [[1, 0], [1, 1], [0, 0], [0, 1]], ["a", "b"]
AMOUNTS = [[1.5], [-20], [3000], [0.25]], []
UNSURE_IS_YES = {"blank_as": 0, "minus_one_as": 1}


@pytest.mark.parametrize(
    ("cells", "keys", "expected"),
    [
        ("a;b 1;0 TRUE;1 0;false 0;1,0", {"targets": "multilabel"}, FLAGS),
        ("a;b 1;-1 1;1.0 -1.0;-1 -1;1", {"targets": "multilabel"}, FLAGS),
        ("a;b 1.0; -1.0;1 ;0.0 0;-1", {"targets": "multilabel", **UNSURE_IS_YES}, FLAGS),
        ("y red_fox red\xa0fox red_fox\u200b fox", {}, ([1, 1, 1, 0], ["fox", "red fox"])),
        ("label test valid test valid", {}, ([0, 1, 0, 1], ["test", "valid"])),
        ("y a b a_b b", {"targets": "classes"}, ([0, 2, 1, 2], ["a", "a b", "b"])),
        ("tags a b|a _ b", {"targets": "multilabel"}, FLAGS),
        ("tags a a_b _ b", {"targets": "multilabel"}, FLAGS),
        ("tags ['a'] ['a',_'b'] [] ['b']", {"targets": "multilabel"}, FLAGS),
        ("tags a a|b NA b", {"targets": "multilabel"}, FLAGS),
        ("y [1,0] [1,1] [0,0] [0,1]", {"targets": "multilabel"}, (FLAGS[0], ["0", "1"])),
        ("kg 1,5 -20 3E3 ,25", {}, AMOUNTS),
        ("Kg;x 1.5;1 -20;1 3000;1 0.25;1", {"label_column": "kg"}, AMOUNTS),
        ("grade 1 2 3 2", {"targets": "regression"}, ([[1], [2], [3], [2]], [])),
        ("letter a A a b", {}, ([1, 0, 1, 2], ["A", "a", "b"])),
        ("y 1 1.0 2 1", {"targets": "classes"}, ([0, 0, 1, 0], ["1", "2"])),
        ("b;a 1;0 0;1 0.0;1.0 1;0", {"targets": "classes"}, ([1, 0, 0, 1], ["a", "b"])),
    ],
)
def test_the_kinds_of_target(cells, keys, expected, four):
    rows = zip(("id", *NAMES), cells.split(" "))
    text = "\n".join(f"{name};{cell.replace('_', ' ')}" for name, cell in rows)
    assert read(text, **keys) == expected
    inferred = source_of(text, **keys).inferred
    assert read(text, **keys | inferred) == expected
    assert source_of(text, **keys | inferred).inferred == {}


def test_what_was_settled_reads_another_table_in_the_same_way(four):
    inferred = source_of("file,tags\n001,red fox|cat\n007,cat", targets="multilabel").inferred
    assert inferred == {"label_column": "tags", "separator": "|"}
    other = "file;label;tags\n001;x;red fox\n007;y;cat"
    assert read(other, targets="multilabel", **inferred)[1] == ["cat", "red fox"]
    assert source_of(CLEAN).inferred == {"label_column": "label", "targets": "classes"}


def test_a_row_for_each_label_is_joined(four):
    text = "file,label\n001,red fox\n007,sky\n7,\né b,sky\n007,red fox\n007,sky"
    assert read(text, targets="multilabel") == (FLAGS[0], ["red fox", "sky"])
    with pytest.raises(UserError, match=r"conflict about one file.*\n.*task=multilabel"):
        read(text.replace("7,\n", "7,sky\n"))


@pytest.mark.parametrize(
    ("text", "targets", "expected"),
    [
        ("f,a,b\n001,1,0\n007,,1", "multilabel", r"blank or -1 as a: line 3.*\n.*data.blank_as"),
        ("f,a,b\n001,1,0\n007,-1,1", "multilabel", r"line 3 \('-1'\).*\n.*data.minus_one_as"),
        ("f,a,b\n001,1,\n007,-1,1", "multilabel", r"line 3 \('-1'\).*\n.*data.minus_one_as"),
        ("f;y\n001;cat,dog\n007;dog, cat", "classes", "'cat,dog' and 'dog, cat', which list the"),
        ("f,y\n001,a b\n001,a\n007,b", "multilabel", "'a b' could be one label.*data.separator"),
    ],
)
def test_an_open_meaning_is_refused_with_its_key(text, targets, expected, four):
    with pytest.raises(UserError, match=expected):
        read(text, targets=targets)


def test_many_tags_take_little_memory_and_have_the_digest_of_a_dense_array():
    Path("data").mkdir()
    tags = np.random.default_rng(0).integers(4000, size=(2500, 3))
    for number in range(len(tags)):
        Path(f"data/{number:04}.jpg").touch()
    text = "".join(f"{k:04}.jpg,{a:04}|{b:04}|{c:04}\n" for k, (a, b, c) in enumerate(tags))
    source = source_of(text, targets="multilabel")
    dense = (tags[:, :, None] == np.unique(tags)).any(axis=1).astype(np.float64)
    assert source.labels.starts.nbytes + source.labels.numbers.nbytes < 100_000
    assert source.labels.sum(axis=0).tolist() == dense.sum(axis=0).tolist()
    tracemalloc.start()
    digest, peak = digest_of_names(source, "data"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < dense.nbytes / 2
    assert digest == hashlib.sha256(source.names.text + dense.tobytes()).hexdigest()[:32]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CLEAN.replace("001", "002"), r"name no image file: line 2 \('002.jpg'\)"),
        ("001.png,cat\n007.jpg,dog", r"line 1 \('001.png'\)"),
        ('file,label,note\n\n001,cat,"a\nb"\n007,,\n7\n', r"blank label: line 5 \(''\); line 6"),
        (CLEAN + "\n007,cat", r"conflict about one file: line 3 .*; line 7"),
        ("file,age,diagnosis\n001,3,flu\n007,4,cold", "data.label_column.*: file, age, diagnosis"),
        ("image,mask,label\n001,7,a\n007,001,b", "columns image and mask each name files"),
        ("file,a,b\n001,1,0\n007,0,1", "Add task=multilabel"),
        ("file\ty\n001\t1,250\n007\t2,000", "decimals or thousands: line 2"),
        ("file,y\n001,1.5\n007,2.5\n7,n/a", "plain number: line 4"),
        ("file,y\n001,scab\n007,rust\n7,rust scab", "'rust scab', which.*task=multilabel"),
        ("file,y\n001,16 0\n007,0\n7,16\né b,3", "'16 0', which.*task=multilabel"),
        ('file,y\n001,"cat,dog"\n007,bird', "'cat,dog', which.*task=multilabel"),
        ("file,y\n001,1.5 kg\n007,2.5 kg", "'1.5 kg', which.*write plain numbers"),
        ("file,y\n001,\n007,", "no column with labels"),
        ("file,a,b\n001,1,-1\n007,-1,1", "Add task=multilabel"),
        ("file,a,b\n001,1.0,\n007,-1.0,0.0", "Add task=multilabel"),
        ("id,mask,y\n001,7.jpg,a\n007,001.jpg,b\n9,007.jpg,a", "columns id and mask each name"),
        ("file,tags\n001,cat\n007,cat,sky", "more cells than the header.*line 3"),
        ("file label\n001 red fox\n007 red panda", "more cells than the header"),
        ("file;price\n001;950\n007;1.200", "decimals or thousands: line 3"),
        ('file,y\n001,"1,2"\n007,3', "task=regression or task=multilabel"),
        ("file,y\n001,0.0\n007,1.0\n7,2.0", "task=regression or task=classification"),
        ("a,b\nc,d", "no column that names image files"),
    ],
)
def test_a_fault_is_named_with_its_line(text, expected, four):
    with pytest.raises(UserError, match=expected):
        read(text)


@pytest.mark.parametrize("error", ["#N/A", "#REF!", "#DIV/0!", "#NAME?", "#NV", "#¡VALOR!"])
@pytest.mark.parametrize("targets", ["auto", "multilabel"])
def test_a_formulas_error_is_no_label(error, targets, four):
    with pytest.raises(UserError, match=r"1 row.* formula's error as y: line 3"):
        read(f"file,y\n001,#cat\n007,{error}\n7,#DOG", targets=targets)


def test_a_class_cannot_have_two_yeses(four):
    with pytest.raises(UserError, match=r"exactly one of a, b.*line 3"):
        read("file,a,b\n001,1,0\n007,1,1", targets="classes")


def test_row_numbers_are_not_taken_for_names():
    for number in range(4):
        save(photo(number, 9, 9), Path(f"data/{number}.png"))
    with pytest.raises(UserError, match=r"no image file: line 5 \('9'\)"):
        read(",id,label\n0,2,a\n1,0,b\n2,1,a\n3,9,b")


def test_val_labels_may_begin_with_many_rows_for_other_files(four):
    Path("data/images").rename("data/val")
    Path("labels.csv").write_text("".join(f"t{k}.jpg,cat\n" for k in range(999)) + CLEAN[11:])
    val = folder.splits(Path("data"), None, False, val_labels="labels.csv")["val"]
    assert val.labels.tolist() == [0, 1, 0, 1]


def test_val_labels_for_another_folder_are_refused_beside_a_real_name(four):
    Path("data/images").rename("data/val")
    Path("labels.csv").write_text("test/001.jpg,cat\ntest/007.jpg,dog")
    with pytest.raises(UserError, match=r"line 1 \('test/001.jpg'\).*\n.*such as 001.jpg"):
        folder.splits(Path("data"), None, False, val_labels="labels.csv")


def test_a_name_that_two_files_have_is_refused(four):
    save(photo(0), Path("data/test/007.jpg"))
    with pytest.raises(UserError, match=r"several files: line 3.*\n.*images/007.jpg, test/007.jpg"):
        read(CLEAN)


def opened(training=True, **keys):
    """The files in each split."""
    found = table.splits(Path("data").absolute(), None, training, **keys)
    return {split: set(source.names) for split, source in found.items()}


@pytest.fixture
def parts():
    """Four files in each of three folders, with the same names."""
    names = {part: {f"{part}/{k}.jpg" for k in range(4)} for part in ("train", "valid", "test")}
    for name in set.union(*names.values()):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).touch()
    return names


def labelled(names, path, header=("file", "label"), more=()):
    lines = [[name, "ab"[int(name[-5]) % 2], *more] for name in sorted(names)]
    with open(Path("data", path), "a", newline="") as file:
        csv.writer(file).writerows([header] * (file.tell() == 0) + lines)


@pytest.mark.parametrize("name", ["labels.csv", "train.csv"])
def test_paths_that_begin_with_test_neither_train_nor_validate(name, parts):
    labelled(parts["train"] | parts["test"], name)
    train, val = opened().values()
    assert train | val == parts["train"] and val and not train & val
    assert opened(False) == {"val": parts["test"]}


@pytest.mark.parametrize(
    ("header", "values", "keys"),
    [
        ("Split", ("train", "validate", "test"), {}),
        ("official", ("Training", "Validation", "PublicTest"), {}),
        ("partition", (0, 1, 2), {"train_split": 0, "val_split": 1, "test_split": 2}),
    ],
)
def test_a_split_column_is_followed(header, values, keys):
    names = [{f"{part}{k}.jpg" for k in range(4)} for part in "xyz"]
    for own, value in zip(names, values):
        for name in own:
            save(photo(0, 9, 9), Path("data", name))
        labelled(own, "labels.csv", ("file", "y", header), [value])
    if keys:
        with pytest.raises(UserError, match=r"data\.train_split"):
            opened()
    assert opened(**keys) == {"train": names[0], "val": names[1]}


def test_a_column_does_not_move_test_files_into_training_unasked(parts):
    labelled(parts["train"] | parts["test"], "labels.csv", ("file", "y", "split"), ["train"])
    with pytest.raises(UserError, match=r"path says test.*data\.split_column"):
        opened()
    assert set.union(*opened(split_column="split").values()) == parts["train"] | parts["test"]


def test_each_split_may_have_its_own_metadata(parts):
    for part in parts:
        labelled([f"{k}.jpg" for k in range(4)], f"{part}/metadata.csv", ("file_name", "label"))
    assert opened() == {"train": parts["train"], "val": parts["valid"]}
    assert opened(False, val_split="test") == {"val": parts["test"]}
    assert set.union(*opened(table="data/train/metadata.csv").values()) == parts["train"]
    Path("data/valid/3.jpg").unlink()
    with pytest.raises(UserError, match=r"In \S*valid/metadata.csv, 1 row.* no image file: line 5"):
        opened()


def test_a_tables_name_states_its_split(parts):
    labelled(["train/0.jpg", "train/1.jpg"], "train.csv")
    labelled(["train/2.jpg", "train/3.jpg"], "val.csv")
    Path("data/test.csv").write_text("file\ntest/0.jpg\n")
    assert opened()["val"] == {"train/2.jpg", "train/3.jpg"}
    labelled(["train/0.jpg"], "val.csv")
    with pytest.raises(UserError, match="a file that is in train and in val: line 2"):
        opened()
    labelled(parts["train"], "../test_labels.csv")
    with pytest.raises(UserError, match=r"test_labels.*data\.train_split"):
        opened(table="test_labels.csv")


def write(lines, path="flat/labels.csv"):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(lines)
    return "data=table", "data.root=flat"


@pytest.fixture
def flat(photos):
    """The photos in one folder, and their rows in no useful order."""
    Path("flat").mkdir()
    lines = []
    for path in sorted(photos.glob("*/*/*"), key=lambda path: path.name[::-1]):
        shutil.copy(path, f"flat/{(name := f'{path.parts[-3][0]}_{path.name}')}")
        lines.append([name, path.parent.name, path.parts[-3].title()])
    return lines


@pytest.mark.parametrize("loader", STRATEGIES)
def test_a_table_gives_the_folders_batches(loader, device, flat, tiny):
    keys = *write([["file", "label", "set"], *flat]), f"loader={loader}", f"device={device}"
    assert_same_batches(
        all_batches(*tiny, *keys), all_batches(*tiny), ONE_LEVEL * (device == "cuda")
    )


def test_it_resumes_feeds_a_loader_and_scores_only_its_holdout(flat, tiny):
    arguments = *tiny, *write([["file", "label"], *(line[:2] for line in flat)])
    run(*arguments, "max_steps=2")
    assert_same_weights(run(*arguments), run(*arguments, run_dir="unbroken"))
    scored = run(*arguments, "mode=eval", "weights=run/last.pt", run_dir="scored")
    assert summary(scored)["val"] == pytest.approx(summary("run")["val"])
    shutil.copytree("flat", "up/images")
    moved = "data.root=up", "data.table=flat/labels.csv", "mode=eval", "weights=run/last.pt"
    assert summary(run(*arguments, *moved, run_dir="moved"))["val"] == summary(scored)["val"]
    other = "data.table=up/images/labels.csv"
    assert "another job's" in refusal(*arguments, *moved, other, run_dir="moved")
    source = table.splits(Path("flat").absolute(), None, True)["train"]
    with feedline.Loader(source, 12, image_size=16, device="cpu", workers=1) as loader:
        assert torch.equal(next(iter(loader))[0], all_batches(*arguments)[0].images)


@pytest.mark.parametrize("labelled", [True, False])
def test_test_rows_are_scored_at_the_end_if_they_have_labels(labelled, flat, tiny):
    tests = [line for line in flat if line[2] == "Val"]
    for line in tests:
        line[1:] = line[1] * labelled, "Test"
    result = summary(run(*tiny, *write([["file", "label", "set"], *flat]), "epochs=1"))
    assert result["val"]["count"] == 6 and len(tests) == 5
    assert (result.get("test") or {"count": 0})["count"] == len(tests) * labelled


def test_lists_of_labels_are_flags_to_the_rest_of_a_run(flat, tiny, capsys):
    tags = ([name, label + "|rare" * (split == "Train"), split] for name, label, split in flat)
    keys = write([["file", "tags", "split"], *tags])
    assert "Add task=multilabel" in refusal(*tiny, *keys, "data.targets=multilabel")
    assert "validation has no sample of rare" in capsys.readouterr().out


def test_a_group_stays_on_one_side(flat, tiny):
    patient = {line[0]: f"p{number // 3}" for number, line in enumerate(flat)}
    keys = write([["file", "label", "patient"], *([*line[:2], patient[line[0]]] for line in flat)])
    sources = sources_of(*keys, "data.group_column=Patient", "data.holdout=0.3")
    train, val = ({patient[name] for name in source.names} for source in sources.values())
    assert not train & val and len(train | val) == 18 and 4 <= len(val) <= 7
    write([["file", "label", "split", "patient"], *([*line, patient[line[0]]] for line in flat)])
    assert "in train and in val: line" in refusal(*tiny, *keys, "data.group_column=patient")


def test_a_holdout_that_divides_a_patient_is_refused_with_advice(flat, tiny):
    patient = {line[0]: f"p{number // 3}" for number, line in enumerate(flat)}
    lines = ([*line[:2], patient[line[0]]] for line in flat)
    keys = write([["file", "label", "Patient ID"], *lines])
    fixes = [shlex.split(line)[-1] for line in refusal(*tiny, *keys).splitlines()]
    for fix, is_divided in zip(fixes, (False, True), strict=True):
        train, val = ({patient[n] for n in each.names} for each in sources_of(*keys, fix).values())
        assert bool(train & val) == is_divided


def test_a_group_is_known_in_any_letter_case_and_among_test_rows(flat, tiny):
    patient = {line[0]: f"{'pP'[k % 2]}{k // 6}" for k, line in enumerate(flat)}
    keys = write([["file", "label", "patient"], *([*line[:2], patient[line[0]]] for line in flat)])
    keys = *keys, "data.group_column=patient", "data.holdout=0.3"
    sources = sources_of(*keys)
    train, val = ({patient[name].lower() for name in each.names} for each in sources.values())
    assert not train & val
    lines = [[*line[:2], line[2].replace("Val", "Test"), patient[line[0]]] for line in flat]
    write([["file", "label", "split", "patient"], *lines])
    assert "in train and in test: line" in refusal(*tiny, *keys)
    with pytest.raises(UserError, match="in train and in test"):
        table.splits(Path("flat").absolute(), None, False, group_column="patient")


def test_a_class_that_validation_lacks_is_named(flat, tiny, capsys):
    lines = [line for line in flat if line[1] != "ant" and line[1:] != ["cat", "Val"]]
    keys = write([["file", "label", "split"], *lines])
    assert "validation has no cat" in refusal(*tiny, *keys, "monitor=auroc")
    assert "validation has no sample of cat," in capsys.readouterr().out
    assert not Path("run/last.pt").exists()


def test_amounts_are_not_scored_against_each_others_columns(flat, tiny, capsys):
    lines = ([line[0], k, 1000 * k, k] for k, line in enumerate(flat))
    keys = *tiny, *write([["file", "Größe (cm)", "kg", "age"], *lines])
    run(*keys, "data.label_column=[Größe (cm), kg]", "max_steps=1")
    keys = *keys, "mode=eval", "weights=run/last.pt"
    assert "in the order" in refusal(*keys, "data.label_column=[kg,'Größe (cm)']", run_dir="a")
    assert "with 2 target(s)" in refusal(*keys, "data.label_column=Größe (cm)", run_dir="b")
    capsys.readouterr()
    run(*keys, "data.label_column=[age,kg]", run_dir="c")
    assert "Warning: the model was trained on ['Größe (cm)', 'kg']" in capsys.readouterr().out


def test_several_labels_are_trained_scored_predicted_and_exported(flat, tiny):
    metrics = pytest.importorskip("sklearn.metrics")
    tags = {name: f"{label} odd" if int(name[-5]) % 2 else label for name, label, _ in flat}
    keys = write([["file", "tags", "split"], *([name, tags[name], s] for name, _, s in flat)])
    trained = summary(run(*tiny, *keys, "task=multilabel", "augment.mixup=1", "balance=loss"))
    found = rows(run(*tiny, *keys, "mode=eval", "weights=run/last.pt", run_dir="scored"))
    classes = trained["classes"]
    assert classes == ["ant", "bee", "cat", "odd"]
    present = [[name in tags[row["file"]].split() for name in classes] for row in found]
    chances = np.array([[float(row[f"predicted_{name}"]) for name in classes] for row in found])
    for val in trained["val"], summary("scored")["val"]:
        assert val["map"] == pytest.approx(100 * metrics.average_precision_score(present, chances))
        assert val["f1"] == pytest.approx(
            100 * metrics.f1_score(present, chances > 0.5, average="macro")
        )
    use = "weights=run/last.pt", "device=cpu", "loader.workers=0"
    assert (
        rows(run(*use, "mode=predict", "data.root=flat", run_dir="p"))[-1].items()
        < found[-1].items()
    )
    program = torch.export.load(run(*use, "mode=export", run_dir="out") / "model.pt2").module()
    images = all_batches(*tiny, *keys, "task=multilabel")[-1].images
    np.testing.assert_allclose(program(images).sigmoid().detach(), chances, atol=1e-5)


def test_amounts_are_learnt_scored_and_exported_in_their_own_units(flat, tiny):
    price = {name: 250_000.5 + 1000 * ord(label[0]) for name, label, _ in flat}
    keys = write([["file", "price", "split"], *([name, price[name], s] for name, _, s in flat)])
    val = summary(run(*tiny, *keys, "optim.lr=0.01"))["val"]
    found = rows(run(*tiny, *keys, "mode=eval", "weights=run/last.pt", run_dir="scored"))
    predicted = np.array([float(row["predicted_0"]) for row in found])
    errors = np.abs(predicted - [price[row["file"]] for row in found])
    assert val["mae"] == pytest.approx(errors.mean(), rel=1e-3) and 100 < val["mae"] < 2000
    program = torch.export.load(
        run("mode=export", "weights=run/last.pt", run_dir="out") / "model.pt2"
    )
    outputs = program.module()(all_batches(*tiny, *keys)[-1].images)
    np.testing.assert_allclose(outputs.detach()[:, 0], predicted, atol=0.1)


@pytest.mark.parametrize("form", ["{}/_classes.csv", "data/{}/metadata.csv"])
def test_the_tables_of_an_export_are_found(form):
    for part in "train", "valid", "test":
        names = [f"{k}.jpg" for k in range(4)]
        for name in names:
            save(photo(0, 9, 9), Path("data", form.format(part)).with_name(name))
        labelled(names, form.format(part))
    Path("data/sample_submission.csv").write_text("file,label\n0.jpg,a")
    folders = {s: {Path(name).parent.name for name in own} for s, own in opened().items()}
    assert folders == {"train": {"train"}, "val": {"valid"}}


def test_folds_do_not_reach_into_the_test_table(parts):
    for part in "train", "test":
        for name in parts[part]:
            labelled([name], f"{part}.csv", ("file", "label", "fold"), [int(name[-5]) // 2 * 1.0])
    found = opened(split_column="fold", train_split=0, val_split=1)
    assert found["train"] | found["val"] == parts["train"]


@pytest.mark.parametrize(
    ("header", "values"),
    [
        *((header, "01") for header in ("Split (official)", "dataSplit", "train_test")),
        *((header, "01") for header in ("train", "test", "valid")),
        ("set", ("tr", "te")),
        ("group", ("trainval", "test")),
    ],
)
def test_a_column_that_may_state_a_split_is_asked_about(header, values, parts):
    for name in parts["train"]:
        labelled([name], "labels.csv", ("file", "label", header), [values[int(name[-5]) // 2]])
    with pytest.raises(UserError, match=r"data\.split_column"):
        opened(file_column="file")
    assert set.union(*opened(file_column="file", split_column=False).values()) == parts["train"]


def test_one_column_of_findings_obeys_the_keys(four):
    text = "file,Edema\n001,1.0\n007,\n7,-1.0\né b,0.0"
    assert read(text, **UNSURE_IS_YES) == ([1, 0, 1, 0], ["0", "1"])
    with pytest.raises(UserError, match=r"-1 beside 0.*data\.minus_one_as"):
        read(text)
    with pytest.raises(UserError, match=r"blank Edema: line 3.*\n.*data\.blank_as"):
        read(text, targets="classes")
    with pytest.raises(UserError, match=r"blank y: line 3 \('null'\)"):
        read("file,y\n001,cat\n007,null")
