"""One filter keeps secrets out of all that is printed or saved, and spares ordinary settings."""

import logging
import warnings
from pathlib import Path

import pytest
import torch
from running import command, rows, run, summary
from tqdm import tqdm

from feedline import censor
from feedline.censor import WITHHELD, censored, public, remember
from feedline.data.sources import Source

SECRET = "madeUp0123"
KEYS = "batch_size=4", "epochs=1", "device=cpu", "loader.workers=0"
SERVICE = "data._target_=test_secrets.splits", "data.on_error=skip"


@pytest.fixture(autouse=True)
def nothing_known():
    censor.KNOWN.clear()


class Service(Source):
    """Has its token in every name and every error, and says it in every way."""

    classes = ("a", "b")

    def __init__(self, token, talks):
        self.token, self.talks = token, talks

    def __len__(self):
        return 8

    def name(self, index):
        return f"store/{self.token}/{index}.jpg"

    def read(self, index):
        if self.talks and torch.utils.data.get_worker_info() and index == 0:
            print("printed", self.token, flush=True)
            warnings.warn(f"warned {self.token}", stacklevel=1)
            logging.getLogger("mine").error(f"logged {self.token}")
            tqdm(desc=f"barred {self.token}").close()
        if index == 5:
            raise OSError(f"401 for {self.token}")
        return torch.full((3, 16, 16), index, dtype=torch.uint8), index % 2


def splits(*_, login, talks=False, **__):
    print("opened", login, flush=True)
    return {split: Service(login, talks) for split in ("train", "val")}


def assert_in_no_file():
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert files and not [p for p in files if SECRET.encode() in bytes(p) + p.read_bytes()]


def test_a_secret_in_the_samples_names_is_neither_printed_nor_saved(monkeypatch, capsys):
    monkeypatch.setenv("MINE", SECRET)
    arguments = *KEYS, *SERVICE, "+data.login=${oc.env:MINE}"
    run(*arguments, "max_steps=1")
    assert summary(run(*arguments, "report=true"))["skipped"] == ["store/???/5.jpg"]
    assert Path("run/report.html").exists()
    run(*arguments, "mode=eval", "weights=run/last.pt", run_dir="scored")
    assert rows("scored")[0]["file"] == "store/???/0.jpg"
    run(
        *arguments,
        "mode=export",
        "weights=run/last.pt",
        "export.formats=[safetensors]",
        run_dir="e",
    )
    with pytest.raises(SystemExit):
        run(*arguments, "mode=check")
    output = "".join(capsys.readouterr())
    assert "401 for ???" in output and SECRET not in output
    assert_in_no_file()


def test_spawned_ranks_and_their_spawned_workers_print_no_secret():
    arguments = *KEYS, *SERVICE, "+data.login=${oc.env:MINE}", "+data.talks=true", "loader=naive"
    spawning = "nproc=2", "loader.workers=1", "start_method=spawn"
    output = command(*arguments, *spawning, env={"MINE": SECRET})
    assert all(
        f"{way} ???" in output for way in ("opened", "printed", "warned", "logged", "barred")
    )
    assert SECRET not in output


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, SECRET) for key in ("hf_key", "passwd", "db.pwd", "wandbKey", "options.key")),
        *((key, SECRET) for key in ("github_pat", "secret_key_base", "password2", "token_value")),
        ("headers.Cookie", f"theme=dark; id={SECRET}"),
        ("headers", f"Cookie: id={SECRET}"),
        ("headers", f"X-Api-Key: {SECRET}"),
        ("header", f"Basic {SECRET}"),
        ("dsn", f"postgresql://me:{SECRET}@db/images"),
        ("database", f"host=db user=me password={SECRET}"),
        ("database", f"Server=db;Uid=me;Pwd={SECRET};"),
        ("database", f"me:{SECRET}@tcp(db:3306)/images"),
        ("storage", f"AccountName=me;AccountKey={SECRET}"),
        ("options", f'{{"password": "{SECRET}"}}'),
    ],
)
def test_a_typed_secret_is_withheld_and_is_known_alone(key, value):
    assert public(f"data.train.{key}", value) == WITHHELD
    remember(f"data.train.{key}", value)
    assert censored(f"401 for {SECRET}") == "401 for ???"
    assert public("data.train.mirror", f"store/{SECRET}/a") == WITHHELD


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("data.image_key", "pixelValues2D"),
        ("data.target_key", "fine_label"),
        ("data.train.species_key", "scientific_name"),
        ("model.class_token", True),
        ("model.class_token", "learned_token"),
        ("model.num_tokens", 16384),
        ("model.tokenizer", "bert-base-uncased"),
        ("model.name", "hf_hub:timm/resnet18.a1_in1k@main"),
        ("weights", "runs/seed=1,data.token=_~0a1b2c3d/best.pt"),
    ],
)
def test_an_ordinary_setting_is_kept(key, value):
    remember(key, str(value))
    assert public(key, value) == value and censored(str(value)) == str(value)


def test_paths_and_names_from_the_environment_stay_readable(tiny, monkeypatch, capsys):
    monkeypatch.setenv("WHO", "alexandra")
    monkeypatch.setenv("HOW", "bilinear")
    given = "+who=${oc.env:WHO}", "augment.interpolation=${oc.env:HOW}", "max_steps=1"
    run(*tiny, *given, run_dir="${who}/bilinear")
    assert f"Results are in {Path.cwd()}/alexandra/bilinear" in capsys.readouterr().out
