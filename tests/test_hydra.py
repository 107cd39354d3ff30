"""Hydra's folders, callbacks, launchers and sweepers behave as its documents say."""

import os
import shlex
from pathlib import Path
from unittest.mock import patch

import pytest
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf
from PIL import Image
from running import command, curve, refusal, run, sources_of, summary

from feedline.errors import UserError

SECRET = "madeUp0123"
SEEN = []


class Noting(Callback):
    def on_job_end(self, config, job_return, **_):
        SEEN.append((job_return.status.name, Path(config.hydra.runtime.output_dir).name))

    def on_run_end(self, config, **_):
        SEEN.append("run")

    def on_multirun_end(self, config, **_):
        SEEN.append(Path(config.hydra.sweep.dir).name)


@pytest.fixture
def short(tiny):
    return *tiny, "max_steps=1"


def test_hydras_run_dir_is_the_run_folder_and_chdir_spares_the_typed_paths(short, photos):
    Path("here").symlink_to(photos)
    arguments = *short, "data.root=here", "hydra.job.chdir=true", "hydra.output_subdir=.hydra"
    run(*arguments, "hydra.run.dir=out/${hydra.job.name}", run_dir=None)
    assert summary("out/train")["steps"] == 1 and Path("out/train/.hydra/hydra.yaml").exists()
    assert sorted(os.listdir()) == ["here", "out"]
    assert "different folders" in refusal(*short, "hydra.run.dir=other")
    assert "batch" in refusal(*short, "hydra.run.dir=other", "batch_size=400", run_dir=None)
    assert "summary.json" in refusal(*short, "hydra.run.dir=out/train/summary.json/a", run_dir=None)
    assert "summary.json" in refusal(*short, "-m", run_dir="out/train/summary.json/a")
    assert sorted(os.listdir()) == ["here", "out"]


def test_a_recipe_may_set_the_sweeps_folders_and_jobs_never_share_one(short):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/many.yaml").write_text(
        "# @package _global_\nhydra: {mode: MULTIRUN, sweep: {dir: out, subdir: 'a/s${seed}'}}"
    )
    run(
        *short,
        "hydra.verbose=false",
        "experiment=many",
        "seed=3",
        "optim.lr=0.1,0.2",
        "--config-dir=mine",
        run_dir=None,
    )
    rates = [OmegaConf.load(f"out/a/{job}/config.yaml").optim.lr for job in ("s3", "s3,job=1")]
    assert rates == [0.1, 0.2] and sorted(os.listdir("out")) == ["a", "multirun.yaml"]


def test_callbacks_see_the_real_folder_and_a_failure(short):
    SEEN.clear()
    arguments = *short, "+hydra.callbacks.mine._target_=test_hydra.Noting"
    refusal(*arguments, "batch_size=400")
    refusal(*arguments, "batch_size=400,12", "-m", run_dir="sweep")
    jobs = [("FAILED", "batch_size=400"), ("COMPLETED", "batch_size=12")]
    assert [("FAILED", "run"), "run", *jobs, "sweep"] == SEEN


def assert_table_and_log(output):
    assert output.partition("best first:\n")[2].splitlines()[0].endswith(" batch_size=12")
    assert "Traceback" not in output and "sweep/batch_size=401/error.log" in output
    assert "401" in Path("sweep/1/error.log").read_text()


def test_joblibs_jobs_spawn_ranks_and_a_failure_gives_status_1_the_table_and_a_log(short):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    arguments = *short, "hydra/launcher=joblib", "batch_size=12,401", "nproc=2", "run_dir=sweep"
    assert_table_and_log(command("-m", *arguments, status=1))
    assert summary("sweep/0")["world_size"] == 2


def test_a_failure_under_submitit_gives_status_1_the_table_and_a_log(short, capsys):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    arguments = *short, "hydra/launcher=submitit_local", "batch_size=12,401"
    assert "oc.env" in refusal(*arguments, f"+passwd={SECRET}", "-m")
    with patch.dict(os.environ):
        assert refusal(*arguments, "-m", run_dir="sweep").endswith("failed: #1")
    assert_table_and_log(capsys.readouterr().out)
    assert len([*Path("sweep/.submitit").glob("*/*_log.out")]) == 2


@pytest.mark.parametrize("keys", [(), ("monitor=loss", "hydra.sweeper.direction=maximize")])
def test_optuna_finds_the_best_and_outlives_a_divergence(tiny, keys):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "optim.lr=1e-9,0.05,1e12"
    assert "jobs of the sweep failed" in refusal(*tiny, *search, *keys, "-m")
    folders = [*Path("run").glob("optim.lr=*/summary.json")]
    tag, sign = ("val/loss", -1) if keys else ("val/top1", 1)
    merits = {f.parent.name: max(sign * v for _, v in curve(f.parent, tag)) for f in folders}
    found = OmegaConf.load("run/optimization_results.yaml").best_params["optim.lr"]
    assert merits[f"optim.lr={found}"] == max(merits.values()) > min(merits.values())


def test_a_sweeper_is_refused_where_each_rank_would_run_its_own(short, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "mine")
    assert "nproc" in refusal(*short, "hydra/sweeper=optuna", "seed=0,1", "-m")


@pytest.mark.parametrize(
    "key", ["hydra.output_subdir=.hydra", "hydra.run.dir=${hydra.job.override_dirname}"]
)
def test_a_secret_that_hydra_would_save_is_refused_with_advice(short, key, monkeypatch):
    message = refusal(*short, key, f"+hf_key={SECRET}", run_dir=None)
    assert SECRET not in message and not os.listdir()
    monkeypatch.setenv("SECRET", SECRET)
    run(*short, key, shlex.split(message.rpartition(": ")[2])[0], run_dir=None)
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert files and not [p for p in files if SECRET.encode() in bytes(p) + p.read_bytes()]


def test_cfg_prints_the_settings_without_secrets_and_makes_no_folder(capsys, monkeypatch):
    monkeypatch.setenv("MINE", "another456")
    given = f"+passwd={SECRET}", "+login=${oc.env:MINE}", "seed=7"
    run(*given, "--cfg=job", "--resolve")
    shown = OmegaConf.to_container(OmegaConf.create(capsys.readouterr().out))
    assert [shown[key] for key in ("seed", "passwd", "login")] == [7, "???", "???"]
    assert not os.listdir()


def table_of_folds(photos, header, folds):
    files = sorted(path.relative_to(photos) for path in photos.glob("train/*/*"))
    fold_of = {str(photos / file): folds[n % len(folds)] for n, file in enumerate(files)}
    lines = [f"{file},{file.parent.name},{fold_of[str(photos / file)]}" for file in files]
    Path("folds.csv").write_text("\n".join([f"file,label,{header}", *lines]))
    return ("data=table", f"data.root={photos}", "data.table=folds.csv"), fold_of


def folds_in(source, fold_of):
    return sorted(fold_of[source.name(index)] for index in range(len(source)))


def test_each_job_of_a_sweep_over_folds_trains_on_the_others(tiny, photos):
    keys, fold_of = table_of_folds(photos, "kfold", "012")
    for fold in "012":
        sources = sources_of(*keys, f"data.val_split={fold}")
        assert folds_in(sources["train"], fold_of) == sorted("012".replace(fold, "") * 16)
        assert folds_in(sources["val"], fold_of) == [fold] * 16
    run(*tiny, *keys, "max_steps=1", "data.split_column=kfold", "data.val_split=0,1,2", "-m")
    assert [summary(f"run/data.val_split={n}")["val"]["count"] for n in range(3)] == [16] * 3


def folded():
    from datasets import Dataset

    columns = {"image": [Image.new("RGB", (8, 8))] * 12, "label": [0, 1] * 6, "fold": [0, 1, 2] * 4}
    return Dataset.from_dict(columns)


def test_folds_are_known_in_a_dataset_and_in_parquet_files():
    Path("set").mkdir()
    folded().to_parquet("set/train-00000-of-00001.parquet")
    in_memory = "data=torch", "data.train._target_=test_hydra.folded"
    for keys in in_memory, ("data=parquet", "data.root=set", "data.cache_dir=cache"):
        sources = sources_of(*keys, "data.val_split=2")
        assert (len(sources["train"]), len(sources["val"])) == (8, 4)


@pytest.mark.parametrize(("header", "folds"), [("split", "012"), ("fold", ["-1", "1", "2"])])
def test_parts_that_may_not_be_folds_train_only_when_asked(photos, header, folds):
    keys, fold_of = table_of_folds(photos, header, folds)
    with pytest.raises(UserError, match="not plain which trains") as refused:
        sources_of(*keys, "data.val_split=1")
    fix = str(refused.value).splitlines()[0].split()[-1]
    sources = sources_of(*keys, "data.val_split=1", fix)
    assert set(folds_in(sources["train"], fold_of)) == {folds[0], "2"}
