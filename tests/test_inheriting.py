"""What the command gives is obeyed or refused, and the rest comes from the checkpoint."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from photos import make_folder
from PIL import Image
from running import assert_same_weights, configure, curve, edited, refusal, run, summary, weights
from test_releases import RUNS, short
from torch import nn

import bench
from feedline.__main__ import main
from feedline.checkpoints import storage

HERE = "device=cpu", "loader.workers=0"
OWN = "augment.mean=0.3", "augment.std=0.1", "augment.interpolation=bicubic", "model.width=4"
OWN += "data.max_side=40", "data.background=[0,0,0]", "val_image_size=20"


def settings(folder):
    return weights(folder, key="config")


@pytest.mark.parametrize(
    "keys", ["", "data=folder", "model=small optim=sgd", "experiment=finetune"]
)
def test_a_resumed_run_keeps_every_key_that_is_left_unset(keys, tiny):
    recipe = "experiment=finetune", "model=small", "model.pretrained=false", "optim=sgd"
    first = *tiny, *recipe, *OWN, "optim.lr=0.03", "clip_grad=0.1", "label_smoothing=0.2"
    run(*first, "max_steps=3")
    root = [key for key in tiny if "root" in key and keys]
    assert_same_weights(run(*keys.split(), *root), run(*first, run_dir="unbroken"))


def test_another_choice_of_a_group_is_obeyed_or_refused(tiny, capsys):
    run(*tiny, "max_steps=1")
    assert settings(run("optim=nesterov", "max_steps=2"))["optim"]["nesterov"]
    assert "optim.nesterov was False, and is now True" in capsys.readouterr().out
    assert "model._target_ was" in refusal("model=resnet9")
    assert "batch_size was 12" in refusal("experiment=cifar10", *tiny[:2], "batch_size=6")


@pytest.mark.parametrize("crops", ["augment.val_fraction=0.5", "augment=fit"])
def test_weights_bring_their_model_and_preprocessing_to_a_new_run(crops, tiny):
    first = run(*tiny, *OWN, crops, "max_steps=3", run_dir="first")
    same_data = [key for key in tiny if "image_size" not in key]
    second = run(*same_data, "weights=first/last.pt", "optim.lr=0", "max_steps=1")
    assert summary(second)["val"] == pytest.approx(summary(first)["val"])
    assert settings(second)["augment"]["train"] == settings(first)["augment"]["train"]

    keys = "augment=flip", "augment.std=0.5", "image_size=24", "max_steps=1"
    third = settings(run(*same_data, "weights=first/last.pt", *keys, run_dir="third"))
    assert (third["augment"]["mean"], third["augment"]["std"]) == (0.3, 0.5)
    assert (third["val_image_size"], third["augment"]["train"]["fraction"]) == (24, 1)


@pytest.mark.parametrize(("theirs", "crop"), [("crop", "RandomWindow"), ("fit", "Fit")])
def test_finetuning_keeps_its_own_crops_unless_the_weights_had_another_kind(theirs, crop, tiny):
    run(*tiny, f"augment={theirs}", "max_steps=1", run_dir="first")
    recipe = "experiment=finetune", "model=small", "model.pretrained=false", "max_steps=1"
    second = settings(run(*tiny, *recipe, "weights=first/last.pt"))
    assert second["augment"]["train"]["_target_"].endswith(crop)


def test_scoring_obeys_a_typed_key_and_takes_the_rest_from_the_checkpoint(tiny):
    for path in make_folder(Path("eight"), 12, 6).rglob("*.jpg"):
        gray = np.asarray(Image.open(path).convert("L"))
        (deep := Path("twelve", *path.parts[1:]).with_suffix(".png")).parent.mkdir(
            0o777, True, True
        )
        Image.fromarray(gray).save(path, "PNG")
        Image.fromarray(np.rint(gray / 255 * 4095).astype(np.uint16)).save(deep)
    trained = summary(run(*tiny, *OWN, "data.root=eight"))["val"]

    def scores(*keys):
        shutil.rmtree("out", ignore_errors=True)
        return summary(run("mode=eval", "weights=run/last.pt", *HERE, *keys, run_dir="out"))["val"]

    assert scores() == pytest.approx(trained)
    assert scores("data.root=twelve", "data.max_value=4095") == pytest.approx(trained)
    with pytest.raises(SystemExit, match=r"Set data\.max_value"):
        scores("data.root=twelve")
    for key in "image_size=32", "augment.mean=0.9", "augment=fit":
        assert scores(key)["loss"] != pytest.approx(trained["loss"], rel=1e-6), key


@pytest.mark.parametrize(
    ("key", "said"),
    [("model=resnet9", "do not fit"), ("model.width=8", "do not fit"), ("data.classes=c", "order")],
)
def test_scoring_refuses_what_it_cannot_obey(key, said, tiny):
    Path("c").write_text("cat\nbee\nant")
    run(*tiny, "max_steps=1")
    assert said in refusal(*tiny, "mode=eval", "weights=run/last.pt", key, run_dir="out")


def test_other_weights_on_a_resume_are_refused(tiny):
    for name in "a", "b":
        run(*tiny, "max_steps=1", run_dir=name)
    run(*tiny, "weights=a/last.pt", "max_steps=1")
    assert "it began with weights=" in refusal(*tiny, "weights=b/last.pt")
    assert settings(run(*tiny))["weights"].endswith("a/last.pt")


def test_a_run_can_go_on_without_a_bad_file(tiny, photos):
    root = shutil.copytree(photos, Path("data"))
    run(*tiny, "data.root=data", "max_steps=4")
    (bad := root / "train/bee/001.jpg").write_bytes(b"")
    assert "001.jpg" in refusal("epochs=3")
    bad.unlink()
    fix = next(word for word in refusal("epochs=3").split() if word.startswith("accept"))
    assert summary(run("epochs=3", fix.rstrip(".")))["steps"] == 9
    assert [step for step, _ in curve("run", "train/loss")] == list(range(1, 10))
    (root / "train/bee/004.jpg").unlink()
    assert "other data" in refusal("epochs=4")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("lr=0.5", "Did you mean optim.lr?"),
        ("+lr=0.5", "Did you mean optim.lr?"),
        ("+schedule.momentum=0.5", "optim.momentum"),
        ("epoch=3", "Did you mean epochs?"),
        ("data.table=a.csv", "belongs to data=table"),
        ("optim.learning_rate=1", "There is no key optim.learning_rate."),
        ("augment=flip augment.min_area=0.5", "Nothing reads augment.min_area"),
        ("task=regression label_smoothing=0.1", "Nothing reads label_smoothing"),
        ("+scheduler._target_=a.b schedule.decay=step", "nothing reads schedule.decay"),
        ("schedule.step_epochs=1", "without schedule.decay=step"),
        ("mode=check augment=fit augment.val_fraction=0.5", "Nothing reads augment.val_fraction"),
        ("export.formats=[onnx]", "Add mode=export"),
        ("mode=check predict.top_k=2", "Add mode=predict"),
        ("mode=export +export.top_k=2", "Did you mean predict.top_k?"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(keys, said, tiny):
    assert said in refusal(*tiny, *keys.split())


def test_an_added_key_gets_a_note_unless_a_value_refers_to_it(tiny, capsys):
    keys = *tiny, "max_steps=1", "+schedule.floor=0.1", "+critic.lr=0.02", "+lr=0.3"
    run(*keys, "optim.lr=${lr}", "++seed=1")
    noted = [line.split()[1] for line in capsys.readouterr().err.splitlines()]
    assert noted == ["schedule.floor", "critic"]


def test_a_key_that_conf_declares_passes_in_silence(tiny, capsys):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text("# @package _global_\nlr: 1\nmomentum: 2")
    folder = run(*tiny, "max_steps=1", "experiment=own", "lr=3", "--config-dir=mine")
    assert (settings(folder)["lr"], settings(folder)["momentum"]) == (3, 2)
    assert not capsys.readouterr().err


def test_the_advice_for_an_added_namesake_works(tiny):
    advice = re.search(r"type (\S+)", refusal(*tiny, "+lr=0.02"))[1]
    assert settings(run(*tiny, "max_steps=1", advice))["optim"]["lr"] == 0.02


def advice_in(message):
    """The arguments that a refusal asks for, as a shell would pass them on."""
    return shlex.split(re.search("add this to the command: (.*)", message)[1])


def pixel_means(channels, outputs, name, pretrained):
    """It takes the keys of model=resnet18, less `static`, and none of the default model's."""
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, outputs))


OWN_MODEL = "model=resnet18", "model._target_=test_inheriting.pixel_means"


@pytest.mark.parametrize(
    "job",
    [
        "mode=eval weights=run/last.pt run_dir=out",
        "mode=predict weights=run/last.pt run_dir=out",
        "mode=export weights=run/last.pt run_dir=out",
        "weights=run/last.pt run_dir=out",
        "run_dir=run",
    ],
)
def test_a_model_of_ones_own_gets_only_its_own_keys(job, tiny):
    run(*tiny, *OWN_MODEL, "max_steps=1")
    keys = *tiny, *job.split()
    assert advice_in(refusal(*keys)) == [f"++{OWN_MODEL[1]}"]
    run(*keys, *advice_in(refusal(*keys)))


def halving(step):
    return 0.5**step


LR = "_target_:torch.optim.lr_scheduler"
SEQUENCE = f"[{{{LR}.LinearLR,start_factor:1e-5}},{{{LR}.CosineAnnealingLR,T_max:6}}]"


@pytest.mark.parametrize(
    "scheduler",
    [
        f"{{{LR}.OneCycleLR,max_lr:0.2}}",
        f"{{{LR}.ReduceLROnPlateau,mode:max}}",
        f"{{{LR}.LambdaLR,lr_lambda:{{_target_:test_inheriting.halving}}}}",
        f"{{{LR}.SequentialLR,milestones:[2],schedulers:{SEQUENCE}}}",
    ],
)
def test_the_advice_continues_a_run_with_a_scheduler_in_one_round(scheduler, tiny):
    keys = *tiny, *OWN_MODEL, f"++scheduler={scheduler}"
    run(*keys, "max_steps=3")
    assert_same_weights(run(*advice_in(refusal())), run(*keys, run_dir="unbroken"))


def test_a_teacher_of_ones_own_class_is_trusted_only_by_the_command(tiny):
    run(*tiny, *OWN_MODEL, "max_steps=1", run_dir="teacher")
    keys = *tiny, "task=distill", "task.teacher=teacher/last.pt", "max_steps=1"
    (advice,) = advice_in(message := refusal(*keys))
    assert advice in message.split()  # it has no quotes, so it works without a shell too
    run(*keys, advice)
    assert summary(run(*advice_in(refusal())))["steps"] == 8
    run(*tiny, "mode=eval", "weights=run/last.pt", run_dir="out")  # which needs no teacher


@pytest.mark.parametrize("saved", RUNS, ids=short)
def test_an_earlier_format_gets_the_options_that_its_command_chose(saved):
    typed = dict(word.split("=") for word in (saved / "keys.txt").read_text().split())
    choices = storage.load(saved / "stopped/last.pt")["config"]["choices"]
    groups = choices.keys() & typed.keys() | {"experiment"}
    assert {each: choices[each] for each in groups} == {each: typed.get(each) for each in groups}


def test_a_mistyped_command_is_pointed_to_the_doctor(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["feedline", "docter", "mine.py"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("FEEDLINE_PROGRAM", "")
    with pytest.raises(SystemExit, match="Did you mean `feedline doctor`"):
        main()


def test_a_root_alone_means_a_folder_of_ones_own(photos):
    assert configure(f"data.root={photos}").image_size == 224
    assert "is not a folder" in refusal("data.root=mistyped") and not Path("mistyped").exists()


def test_another_scheduler_in_the_script_is_refused_on_a_resume(tiny):
    run(*tiny, "max_steps=1")
    built = "optim.make_scheduler(cfg, optimizer, steps_per_epoch)"
    script = edited(built, "torch.optim.lr_scheduler.StepLR(optimizer, 2)")
    assert "WarmupThenDecay, and is now StepLR" in refusal(*tiny, script=script)


def test_a_key_is_refused_if_what_is_inherited_does_not_read_it(tiny):
    scheduler = "+scheduler._target_=torch.optim.lr_scheduler.ConstantLR"
    run(*tiny, "augment=fit", scheduler, "max_steps=1")
    assert "nothing reads schedule.decay" in refusal(scheduler, "schedule.decay=step")
    starting = *tiny, "weights=run/last.pt", "augment.min_area=0.5"
    assert "Nothing reads augment.min_area" in refusal(*starting, run_dir="next")


def test_repeating_a_group_keeps_the_keys_that_it_refers_to(tiny):
    run(*tiny, "augment.min_area=0.5", "max_steps=1")
    resumed = settings(run("augment=crop", "loader=pinned", "max_steps=2"))
    assert (resumed["augment"]["train"]["scale"], resumed["loader"]["workers"]) == ([0.5, 1], 0)


def test_an_inherited_choice_is_not_taken_for_the_default_one(tiny):
    run(*tiny, "augment=fit", "max_steps=1", run_dir="first")
    run(*tiny, "weights=first/last.pt", "max_steps=1")
    assert "augment.train._target_ was" in refusal("augment=crop")
    assert summary(run("augment=fit"))["steps"] == 8


def test_the_benchmark_refuses_a_loader_that_it_would_not_read(tiny):
    assert "loaders=naive" in refusal(*tiny, "loader=naive", script=bench)


def test_a_script_that_exits_keeps_its_status(tiny):
    with pytest.raises(SystemExit) as stop:
        run(*tiny, script=edited(" step += 1\n", " raise SystemExit(0)\n"))
    assert stop.value.code == 0


def test_a_fixed_section_takes_no_further_key_on_a_resume(tiny):
    keys = *tiny, "+scheduler._target_=torch.optim.lr_scheduler.StepLR", "+scheduler.step_size=1"
    run(*keys, "max_steps=1")
    message = refusal(*keys, "+scheduler.gamma=0.9")
    assert "scheduler.gamma was not set" in message
    run(*keys, "+scheduler.gamma=0.9", "max_steps=2", message.split()[-1], run_dir="another")
    assert [rate for _, rate in curve("another", "train/lr")] == pytest.approx([0.1, 0.09])


def test_a_repeated_command_with_only_a_root_inherits_nothing(tiny, capsys):
    keys = [key for key in tiny if key != "data=folder"]
    run(*keys, "max_steps=2")
    assert weights(run(*keys), key="step") == 8
    assert "come from the checkpoint" not in capsys.readouterr().out
