"""Recipes for fine-tuning, side by side on three small tasks. It prints top-1 after the last epoch.

python tools/measure_finetuning.py CIFAR FASHION --recipes "" tutorial "optim.lr=1e-3 epochs=5"

CIFAR and FASHION hold CIFAR-10 and Fashion-MNIST, in train/CLASS/ and val/CLASS/. A recipe is the
keys that it changes in experiment=finetune. Use --tuning to choose one: it takes other files.
"""

import argparse
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from feedline import machine
from feedline.logs import log
from tests.running import run, summary

TUTORIAL = (  # the recipe of PyTorch's "Transfer Learning for Computer Vision Tutorial"
    "optim=sgd optim.lr=1e-3 optim.weight_decay=0 batch_size=4 epochs=25 schedule.decay=step "
    "schedule.step_epochs=7 schedule.warmup_epochs=0 label_smoothing=0 head_lr_scale=1 "
    "layer_decay=1 augment=crop augment.erase=0 augment.val_fraction=0.875 "
    "augment.interpolation=bilinear"
)
LOADER = "loader=resident", "loader.workers=2"
TASKS = {  # the data set, its classes, and each class's files for training and for validation
    "cifar": ("cifar", "*", 100, 200),
    "cat_or_dog": ("cifar", "[cd][ao][tg]", 120, 500),
    "fashion": ("fashion", "*", 30, 200),
}


def make_task(source: Path, classes: str, train: int, val: int, tuning: bool, root: Path) -> None:
    """Links to the first files of each split; for tuning, to the last files of the training set."""
    for folder in (source / "train").glob(classes):
        files = sorted(folder.iterdir())
        if tuning:
            chosen = {"train": files[-train:], "val": files[-train - val : -train]}
        else:
            held_out = sorted((source / "val" / folder.name).iterdir())
            chosen = {"train": files[:train], "val": held_out[:val]}
        for split, paths in chosen.items():
            (target := root / split / folder.name).mkdir(parents=True)
            for path in paths:
                (target / path.name).symlink_to(path.absolute())


def top1(*keys: str) -> float:
    """The score of the last step, which is the only one that is validated."""
    with TemporaryDirectory() as folder:
        run("experiment=finetune", *LOADER, "validate_every=1000000", *keys, run_dir=folder)
        return summary(folder)["val"]["top1"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("fashion", type=Path)
    parser.add_argument("--recipes", nargs="+", default=["", "tutorial"])
    parser.add_argument("--models", nargs="+", default=["vit_small_patch16_224", "resnet50"])
    parser.add_argument("--tasks", nargs="+", default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", default=[0, 1, 2])
    parser.add_argument("--tuning", action="store_true")
    options = parser.parse_args()
    log.addFilter(lambda _: False)
    with TemporaryDirectory() as scratch:
        for task in options.tasks:
            source, classes, train, val = TASKS[task]
            root = Path(scratch, task)
            make_task(getattr(options, source), classes, train, val, options.tuning, root)
        for seed, recipe, model, task in product(
            options.seeds, options.recipes, options.models, options.tasks
        ):
            keys = recipe.replace("tutorial", TUTORIAL).split()
            keys += "model=timm", f"model.name={model}", f"data.root={scratch}/{task}"
            score = top1(*keys, f"seed={seed}")
            print(f"{task}, {model}, seed {seed}, [{recipe}]: {score:.2f}", flush=True)
            machine.release_memory()
