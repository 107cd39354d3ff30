"""Writes runs and shards with a release's own code, for tests/test_releases.py to open.

    git worktree add /tmp/release COMMIT
    python tools/write_fixtures.py /tmp/release tests/fixtures/formatN

Do this once for each version of a format, and never rewrite what an older release wrote. First add
a run for whatever that version newly saves.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

COMMON = "device=cpu loader.workers=0 log_every=1 epochs=2"
SMALL = "model=small model.pretrained=false model.width=4 batch_size=4"
RUNS = {  # each is stopped in the middle of its first epoch
    "augmented": f"{SMALL} data=folder data.root=photos image_size=12 optim=adamw ema_decay=0.9 "
    "augment.pad=2 augment.trivial=true augment.erase=0.5 augment.mixup=0.2 augment.cutmix=1",
    "finetune": f"experiment=finetune {SMALL} data.root=photos/train data.holdout=0.3 image_size=8",
    "sharded": f"{SMALL} data=shards data.root=shards data.index_dir=null image_size=12",
    "amounts": f"{SMALL} data=table data.root=photos data.table=tables/amounts.csv image_size=8 "
    "task=regression data.label_column=[legs,grams] data.group_column=nest data.holdout=0.3",
    "balanced": f"{SMALL} data=parquet data.root=tables data.cache_dir=cache data.holdout=0.3 "
    "image_size=[8,12] balance=sampling monitor=f1 layer_decay=0.8 data.max_value=4095 "
    "augment.vflip=0.5 augment.rotate=20 augment.jitter=0.3 augment.gray=0.2 augment.blur=0.3",
    "scheduled": f"{SMALL} data=folder data.root=photos image_size=12 validate_every=2 "
    "+scheduler._target_=torch.optim.lr_scheduler.OneCycleLR +scheduler.max_lr=0.05",
    "views": f"experiment=simclr {SMALL} data=folder data.root=photos image_size=12 "
    "task.embedding=8 task.hidden=8 task.projection=4",
    "grown": f"{SMALL} data=folder data.root=photos image_size_schedule=[[0,8],[1,12]] "
    "image_size=12 +sampler._target_=torch.utils.data.RandomSampler +sampler.num_samples=32",
    "own": "data=arrays augment=none model=grid model.width=4 task=multilabel batch_size=128",
}


def draw_photos(root: Path) -> None:
    """Among them are the kinds whose pixels a release might come to read differently."""
    rng = np.random.default_rng(0)
    for split, count in ("train", 24), ("val", 6):
        for number in range(count):
            blotches = Image.fromarray(rng.integers(0, 256, (4, 4, 4), dtype=np.uint8))
            image = blotches.resize(rng.integers(24, 40, 2).tolist())
            folder = root / split / ("ant", "bee", "cat")[number % 3]
            folder.mkdir(parents=True, exist_ok=True)
            if number % 5 == 1:
                image.save(folder / f"{number}.png")  # partly transparent
            elif number % 5 == 2:
                deep = np.asarray(image.convert("L")).astype(np.uint16) * 16  # 12 bits of 16
                Image.fromarray(deep).save(folder / f"{number}.png")
            else:
                image.convert("RGB").save(folder / f"{number}.jpg")
    for name in "ant", "cat":  # format 1 leaves these out
        image.convert("RGB").save(root / "train" / name / "extra.ppm")


def write_tables(photos: Path, folder: Path) -> None:
    """Neither has a validation split, so a run must find again the rows that it held out."""
    folder.mkdir()
    files = sorted(photos.glob("train/*/[0-9]*"))
    lines = [
        f"{file.relative_to(photos)},{number % 7},{100 + 2.5 * number},nest{number % 6}\n"
        for number, file in enumerate(files)
    ]
    (folder / "amounts.csv").write_text("".join(["file,legs,grams,nest\n", *lines]))
    rows = [{"image": {"bytes": file.read_bytes()}, "label": file.parent.name} for file in files]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows[:-3]), folder / "train.parquet")


def python(arguments: str) -> None:
    own_code = os.environ | {"PYTHONPATH": os.getcwd()}
    subprocess.run([sys.executable, *arguments.split()], check=True, env=own_code)


def write(release: Path, out: Path) -> None:
    os.chdir(release)
    page = Path("docs/extending.md").read_text()
    for name, content in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(content)
    python("make_arrays.py")
    draw_photos(Path("photos"))
    python("pack.py data.root=photos out=shards shard_mb=0.04")
    write_tables(Path("photos"), Path("tables"))
    for name in "photos", "shards", "tables":
        shutil.copytree(name, out / name)
    shutil.copy("docs/extending.md", out)

    for name, keys in RUNS.items():
        train, saved = f"train.py {COMMON} {keys}", out / "runs" / name
        python(f"{train} max_steps=3 run_dir=runs/{name}")
        shutil.copytree(f"runs/{name}", saved / "stopped", ignore=shutil.ignore_patterns(".lock"))
        (saved / "keys.txt").write_text(f"{COMMON} {keys}\n")
        python(f"{train} mode=eval weights=runs/{name}/last.pt run_dir=scored/{name}")
        python(f"train.py mode=export weights=runs/{name}/last.pt run_dir=exported/{name}")
        python(f"{train} run_dir=runs/{name}")
        shutil.copy(f"scored/{name}/predictions.csv", saved)
        shutil.copy(f"exported/{name}/model.json", saved)
        shutil.copy(f"runs/{name}/last.pt", saved / "finished.pt")
    for path in out.rglob("events.out.tfevents.*"):  # their names hold the machine's name
        path.rename(path.with_name(".".join(path.name.split(".")[:4])))


if __name__ == "__main__":
    write(*(Path(argument).absolute() for argument in sys.argv[1:]))
