"""timm loads "pretrained" weights from a file here, so nothing is downloaded."""

from pathlib import Path

import pytest
import timm
import torch
from photos import make_folder, pillow
from running import STRATEGIES, all_batches, refusal, rows, run, summary, weights

from models.from_timm import create

ABOUT = {
    "file": "weights.pth",
    "num_classes": 4,
    "input_size": [3, 40, 40],
    "mean": [0.2, 0.5, 0.7],
    "std": [0.5, 0.3, 0.1],
    "interpolation": "bicubic",
    "crop_pct": 0.8,
}
VIT = "model.name=vit_tiny_patch16_224 model.pretrained=false"
CLASSES = ["dog", "cat", "bee", "ant"]


def pretrained(photos, **changes):
    """timm's own model and transform, and the arguments that give Feedline the same weights."""
    about = ABOUT | changes
    torch.manual_seed(1)
    state = timm.create_model("test_resnet", num_classes=about["num_classes"]).state_dict()
    torch.save(state | {"fc.weight": 10 * state["fc.weight"]}, "weights.pth")
    Path("classes.txt").write_text("\n".join(CLASSES))
    model = timm.create_model("test_resnet", pretrained=True, pretrained_cfg_overlay=about).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    overlay = "+model.pretrained_cfg_overlay=" + str(about).replace("'", "")
    keys = "model=timm", "model.name=test_resnet", "model.pretrained=true", overlay
    data = "data=folder", f"data.root={photos}", "batch_size=12", "loader.workers=0", "device=cpu"
    return model, transform, (*keys, *data)


@pytest.mark.parametrize("loader", STRATEGIES)
def test_eval_agrees_with_timms_own_pipeline(loader, device, photos):
    model, transform, keys = pretrained(photos)
    keys += "mode=eval", "data.classes=classes.txt", "precision=fp32"
    found = rows(run(*keys, f"loader={loader}", f"device={device}"))
    assert len(found) == 5
    for row in found:
        chances = model(transform(pillow(photos / row["file"]))[None])[0].softmax(0)
        assert row["predicted"] == CLASSES[chances.argmax()]
        loss = -chances[CLASSES.index(row["target"])].log().item()
        assert float(row["loss"]) == pytest.approx(loss, abs=0.01)


@pytest.mark.parametrize("mode", ["center", "squash"])
def test_validation_images_are_timms(mode, photos):
    _, transform, keys = pretrained(photos, crop_mode=mode)
    expected = torch.stack([transform(pillow(path)) for path in sorted(photos.glob("val/*/*"))])
    assert (all_batches(*keys, "epochs=1")[-1].images - expected).abs().mean() < 5e-3


def test_keys_that_are_given_win(photos, tiny):
    own = "augment.interpolation=bilinear", "augment.val.fraction=0.875", "augment.mean=[0]"
    arguments = *tiny, *own, "augment.std=[1]"
    for one, other in zip(all_batches(*pretrained(photos)[2], *arguments), all_batches(*arguments)):
        assert torch.equal(one.images, other.images)


def test_a_frozen_backbone_stays_and_the_checkpoint_stands_alone(device, photos):
    model, _, keys = pretrained(photos)
    keys += "freeze_backbone=true", "epochs=2", f"device={device}", "+model.static=true"
    early = weights(run(*keys, "max_steps=1"))
    trained = weights(run(*keys))
    assert trained["fc.weight"].shape[0] == 3
    assert not torch.equal(trained["fc.weight"], early["fc.weight"])
    for name, value in model.state_dict().items():
        assert name.startswith("fc.") or torch.equal(trained[name], value), name
    Path("weights.pth").unlink()
    data = "data=folder", f"data.root={photos}", f"device={device}"
    scored = run("mode=eval", "weights=run/last.pt", *data, run_dir="scored")
    assert summary(scored)["val"] == pytest.approx(summary("run")["val"], rel=1e-3)


def test_the_head_stays_if_the_count_is_the_same(photos):
    model, _, keys = pretrained(photos, num_classes=3)
    kept = weights(run(*keys, "optim.lr=0", "max_steps=1"))
    assert torch.equal(kept["fc.weight"], model.fc.weight)


def test_a_new_head_starts_with_even_chances_but_tells_images_apart(photos):
    model, _, keys = pretrained(photos)
    model.reset_classifier(3)
    model.load_state_dict(weights(run(*keys, "optim.lr=0", "max_steps=1")))
    outputs = model(torch.randn(2, 3, 40, 40))
    assert model.fc.weight.abs().max() < 0.002 and not torch.equal(*outputs)


def test_a_pretrained_model_may_have_no_head(photos):
    model, images = pretrained(photos)[0], torch.randn(2, 3, 40, 40)
    options = {"features_only": True, "pretrained_cfg_overlay": ABOUT}
    backbone = create(name="test_resnet", channels=3, outputs=3, pretrained=True, **options).eval()
    assert torch.equal(backbone(images)[-1], model.forward_features(images))


def test_a_checkpoint_gets_a_new_head_for_other_classes(tiny):
    before = weights(run(*tiny))
    other = f"data.root={make_folder(Path('two'), 12, 2, ['yes', 'no'])}"
    after = weights(run(*tiny, other, "weights=run/last.pt", "freeze_backbone=true", run_dir="new"))
    assert after["head.1.weight"].shape[0] == 2
    assert all(torch.equal(after[name], before[name]) for name in before if "head" not in name)


def test_imagenets_classes_need_no_list(photos):
    tench_and_paper = make_folder(Path("imagenet"), 0, 2, ["n01440764", "n15075141"])
    keys = pretrained(tench_and_paper, num_classes=1000)[2]
    result = summary(run(*keys, "mode=eval"))
    assert result["classes"][::999] == ["n01440764", "n15075141"] and result["val"]["count"] == 2


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("mode=eval", "head has 4 classes, and 0 are named"),
        ("mode=eval data.classes=three.txt", "head has 4 classes, and 3 are named"),
        ("++model.pretrained_cfg_overlay.file=absent(1).pth", "absent(1).pth"),
        ("model.name=test_resnet.no_such_tag", "no_such_tag"),
        ("model.pretrained=false freeze_backbone=true", "freeze_backbone=true needs"),
        (f"{VIT} image_size=32", "+model.img_size=32"),
        (f"{VIT} val_image_size=32", "one size"),
    ],
)
def test_mistakes_are_explained(change, expected, photos):
    Path("three.txt").write_text("ant\nbee\ncat")
    assert expected in refusal(*pretrained(photos)[2], *change.split())


def test_an_automatic_rate_follows_the_weights_size_and_is_kept_by_its_run(photos):
    def rate(folder):
        return weights(folder, key="config")["optim"]["lr"]

    keys = *pretrained(photos)[2], "optim=adamw", "optim.lr=auto", "epochs=1"
    state = torch.load("weights.pth")
    for size in 0.02, 0.3:
        torch.save(
            {k: size * v.sign() if v.ndim > 1 else v for k, v in state.items()}, "weights.pth"
        )
        assert rate(run(*keys, "max_steps=1", run_dir=f"{size}")) == pytest.approx(0.005 * size)
    Path("weights.pth").unlink()
    assert rate(run(*keys, run_dir="0.02")) == pytest.approx(1e-4)
    assert rate(run(*keys, "weights=0.3/last.pt", "max_steps=1")) == pytest.approx(1.5e-3)
    assert rate(run(*keys, "model.pretrained=false", "max_steps=1", run_dir="new")) == 5e-4


@pytest.fixture
def vit(photos):
    """experiment=finetune with a tiny transformer, whose weights are for 160 px."""
    torch.manual_seed(1)
    torch.save(timm.create_model("test_vit").state_dict(), "weights.pth")
    model = "model.name=test_vit", "+model.pretrained_cfg_overlay.file=weights.pth"
    return "experiment=finetune", *model, f"data.root={photos}", "batch_size=12", "max_steps=2"


@pytest.mark.parametrize("sizes", ["", "image_size=[40,64] val_image_size=[48,90]"])
def test_finetuning_a_transformer_takes_any_size_with_no_further_keys(sizes, vit, device):
    folder = run(*vit, *sizes.split(), "loader.workers=0", f"device={device}", "deterministic=true")
    assert weights(folder, key="config")["layer_decay"] == 0.7
    assert weights(folder)["pos_embed"].shape[1] == 1 + (3 * 4 if sizes else 10 * 10)
    assert len(rows(run("mode=eval", "weights=run/best.pt", "image_size=32", run_dir="e"))) == 5
    formats = "export.formats=[pt2,safetensors]"
    assert (run("mode=export", "weights=run/best.pt", formats, run_dir="x") / "model.pt2").exists()


def test_weights_of_another_model_are_refused(vit):
    keys = *vit, "image_size=32", "loader.workers=0"
    assert "another model's" in refusal(*keys, "model.name=test_resnet", run_dir="wrong")
    run(*keys)
    message = refusal("mode=eval", "weights=run/best.pt", "model=resnet18", run_dir="other")
    assert "do not fit this model. They are of test_vit" in message


def test_layer_decay_follows_the_model_unless_it_is_typed(vit, photos):
    typed = run(*vit, "image_size=32", "layer_decay=0.5", "loader.workers=0", run_dir="typed")
    assert weights(typed, key="config")["layer_decay"] == 0.5
    resnet = run("experiment=finetune", *pretrained(photos)[2], "max_steps=1")
    assert weights(resnet, key="config")["layer_decay"] == 1
