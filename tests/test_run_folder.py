"""A run's folder holds no secret, and a run overwrites only what it wrote."""

import errno
import os
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from running import assert_same_weights, command, refusal, run, summary
from test_checkpoints import tamper

from feedline.censor import without_credentials

SECRET = "madeUp0123"
KEYS = "data=torch", "data.train._target_=test_run_folder.Private", "batch_size=4", "epochs=2"
KEYS += "device=cpu", "loader.workers=0", "report=true"


class Private(torch.utils.data.Dataset):
    def __init__(self, **given):
        assert SECRET in str(given)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.full((3, 16, 16), index * 9, dtype=torch.uint8), index % 2


def assert_nowhere(capsys):
    assert SECRET not in "".join(capsys.readouterr())
    files = [path for path in Path().glob("*run*/**/*") if path.is_file()]
    assert files and not [path for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "given",
    [
        "+data.train.login=${oc.env:MINE}",
        "+data.train.headers=['Bearer ${oc.env:MINE}']",
        "+mine=${oc.env:MINE}|+data.train.login=${mine}",
        f"+data.train.hf_token={SECRET}",
        f"+data.train.options={{password:{SECRET}}}",
        f"+data.train.url='https://me:{SECRET}@127.0.0.1/a'",
        f"+data.train.url='s3://bucket/a?signature={SECRET}'",
    ],
)
def test_a_secret_is_in_no_file_and_no_log_and_the_run_resumes(given, monkeypatch, capsys):
    monkeypatch.setenv("MINE", SECRET)
    arguments = *KEYS, *given.split("|")
    run(*arguments, "max_steps=2", "report=false")
    assert_same_weights(run(*arguments), run(*arguments, "report=false", run_dir="unbroken"))
    run(*arguments, "mode=eval", "weights=run/last.pt", "report=false", run_dir="scored_run")
    assert_nowhere(capsys)


def test_a_checkpoint_cannot_read_the_environment_but_names_the_key_to_repeat(monkeypatch):
    monkeypatch.setenv("MINE", SECRET)
    run(*KEYS, "+data.train.login=${oc.env:MINE}", "max_steps=2", "report=false")
    code = f"++{KEYS[1]}"
    fix = next(word for word in refusal(code).split() if word.startswith("'++"))
    assert summary(run(code, fix.strip("'")))["steps"] == 10


def test_a_secret_in_an_earlier_checkpoint_is_not_passed_on(monkeypatch, capsys):
    monkeypatch.setenv("MINE", SECRET)
    arguments = *KEYS, "+data.train.login=${oc.env:MINE}", "report=false"
    run(*arguments, "max_steps=2")
    tamper("data.train.login", SECRET)
    run(*arguments, "epochs=3")
    assert_nowhere(capsys)


def test_a_seed_from_the_environment_is_still_compared(tiny, monkeypatch):
    arguments = *tiny, "seed='${oc.decode:${oc.env:MINE}}'"
    monkeypatch.setenv("MINE", "1")
    run(*arguments, "max_steps=1")
    monkeypatch.setenv("MINE", "2")
    assert "seed was 1, and is now 2" in refusal(*arguments)


def test_a_signed_mirror_is_used_and_not_saved(tiny, photos, monkeypatch, capsys):
    with tarfile.open("set.tgz", "w:gz") as tar:
        tar.add(photos, "set")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    handler = partial(SimpleHTTPRequestHandler, directory=Path.cwd())
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"data.url='http://127.0.0.1:{server.server_port}/NAME.tgz?sig={SECRET}'"
        keys = *tiny, "data=imagenette", "data.root=fetched", "data.md5=null"
        message = refusal(*keys, url)
        assert summary(run(*keys, url.replace("NAME", "set")))["steps"] == 8
        server.shutdown()
    assert "404" in message and SECRET not in message
    assert_nowhere(capsys)


@pytest.mark.parametrize(
    ("url", "bare"),
    [
        ("https://me:a/b+c@host/x?y=1", "https://host/x"),
        ("https://token@host:80/x", "https://host:80/x"),
        ("http://host:80/x@2/y", "http://host:80/x@2/y"),
        ("hf://datasets/me/set@main", "hf://datasets/me/set@main"),
    ],
)
def test_a_url_loses_its_credentials_and_nothing_else(url, bare):
    assert without_credentials(url) == bare


@pytest.mark.parametrize("name", ["report.html", "confusion.csv", "command.txt", "config.yaml"])
def test_a_file_of_the_users_own_is_never_overwritten(name, tiny):
    run(*tiny, "max_steps=1", run_dir="trained")
    Path("run").mkdir()
    Path("run", name).write_text("mine")
    assert name in refusal(*tiny, "report=true")
    if name != "config.yaml":  # beside one, a job that trains nothing writes config.eval.yaml
        assert name in refusal(*tiny, "mode=eval", "weights=trained/last.pt", "report=true")
    Path("trained/last.pt").rename("run/last.pt")
    assert name in refusal(*tiny, "report=true")
    assert Path("run", name).read_text() == "mine"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs /dev/full")
@pytest.mark.parametrize("name", ["tfevents", "predictions.csv", "embeddings.npy"])
def test_a_full_disk_gets_a_message(name, tiny, monkeypatch, capsys):
    run(*tiny, "max_steps=1", run_dir="trained")
    real = open
    monkeypatch.setattr(
        "builtins.open",
        lambda path, *a, **k: real("/dev/full" if name in str(path) else path, *a, **k),
    )
    scoring = "mode=predict", "weights=trained/last.pt", "predict.embeddings=true"
    message = refusal(*tiny, *scoring * (name != "tfevents"))
    assert "Cannot write" in message and os.strerror(errno.ENOSPC) in message
    assert "Traceback" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "given",
    [
        f"+data.train.api_keys=[a,{SECRET}]",
        f"+data.train.headers={{X-Api-Key:{SECRET}}}",
        f"+data.train.credentials={{user:me,word:{SECRET}}}",
        f"+data.train.token=${{oc.env:UNSET,{SECRET}}}",
        f"+data.train.url='https://me:{SECRET}@${{oc.env:UNSET,host}}/a'",
        f"+hf_token={SECRET}|+data.train.login=${{hf_token}}",
        "experiment=private|--config-dir=mine",
    ],
)
def test_a_secret_of_any_shape_is_not_saved_and_the_first_command_resumes(given, capsys):
    Path("mine/experiment").mkdir(parents=True)
    recipe = f"# @package _global_\ndata: {{train: {{password: {SECRET}}}}}"
    Path("mine/experiment/private.yaml").write_text(recipe)
    arguments = *KEYS, "report=false", *given.split("|")
    run("max_steps=1", *arguments)
    assert summary(run("max_steps=2", *arguments))["steps"] == 2
    assert_nowhere(capsys)


def test_a_sweep_saves_no_secret_and_spares_the_users_files(capsys):
    Path("runs").mkdir()
    Path("runs/multirun.yaml").write_text("mine")
    Path("runs/0").symlink_to("elsewhere")
    tokens = f"+data.train.token={SECRET}a,{SECRET}b"
    run(*KEYS, "report=false", "max_steps=1", tokens, "-m", run_dir="runs")
    assert len(list(Path("runs").glob("data.train.token=*/last.pt"))) == 2
    assert SECRET not in str(os.listdir("runs")) and os.readlink("runs/0") == "elsewhere"
    assert Path("runs/multirun.yaml").read_text() == "mine"
    assert_nowhere(capsys)


def refuses_login(**given):
    raise RuntimeError(f"cannot log in with {given}")


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("+data.train.headers=['Bearer ${oc.env:MINE}']", "cannot log in"),
        (f"+data.train.token={SECRET}", "cannot log in"),
        (f"+data.train.url='s3://bucket/a?signature={SECRET}'", "s3://bucket/a"),
        (f"+data.train.token={SECRET}(", "Error"),
        ("seed=${oc.env:MINE}", "seed="),
    ],
)
def test_an_error_does_not_quote_a_secret(given, said, monkeypatch):
    monkeypatch.setenv("MINE", SECRET)
    with pytest.raises(SystemExit) as stop:
        run(*KEYS, "data.train._target_=test_run_folder.refuses_login", given)
    assert said in stop.value.code and SECRET not in stop.value.code


def test_no_part_of_a_checkpoint_can_read_the_environment(tiny, photos, monkeypatch):
    monkeypatch.setenv("MINE", "bilinear")
    scoring = *tiny, "mode=eval", "weights=run/last.pt"
    run(*tiny, "max_steps=1")
    tamper("augment.interpolation", None)
    saved = torch.load("run/last.pt", weights_only=True)
    saved["sample"]["interpolation"] = "${oc.env:MINE}"
    torch.save(saved, "run/last.pt")
    assert "are interpolated" in refusal(*scoring, run_dir="out")

    tamper("augment.interpolation", "bilinear")
    tamper("data.val_split", "${oc.env:UNSET}")  # reading that would raise
    Path("other").symlink_to(photos)
    assert summary(run(*scoring, "data.root=other", run_dir="out"))["val"]["count"] == 5


def test_the_scores_of_one_split_do_not_replace_those_of_another(tiny):
    run(*tiny, "max_steps=1", run_dir="trained")
    run(*(scoring := (*tiny, "mode=eval", "weights=trained/last.pt")))
    assert "another job's" in refusal(*scoring, "data.val_split=train")


def test_a_job_prints_what_its_user_needs_and_its_log_has_the_rest(tiny_auto, photos, capsys):
    kept = (run(*tiny_auto, "model.width=4") / "feedline.log").read_text()
    printed = capsys.readouterr().out
    assert printed.splitlines()[3].startswith("step 1/") and "top5" not in printed
    assert set(printed.splitlines()) < set(kept.splitlines()) and "The cache may take" in kept
    run("mode=predict", "weights=run/last.pt", f"data.root={photos}/val", run_dir="predicted")
    assert "model.width" not in capsys.readouterr().out
    assert "model.width" in Path("predicted/feedline.log").read_text()
    refusal(*tiny_auto, "seed=1")
    assert Path("run/feedline.log").read_text() == kept
    assert "model.width" in command("run_dir=run", "epochs=3").splitlines()[0]
