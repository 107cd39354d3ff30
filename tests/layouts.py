"""The same photos, divided in the ways that data states a split.

Run as a script, it writes fixtures/splits with a release's own code, for test_releases.py:

    python tests/layouts.py PATH_OF_RELEASE
"""

import io
import json
import os
import runpy
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

FIXTURES = Path(__file__).absolute().parent / "fixtures"
CLASSES = ["ant", "bee", "cat"]
PHOTOS = sorted(
    FIXTURES.glob("format2/photos/*/*/[0-9]*"), key=lambda p: (p.parts[-3], int(p.stem))
)
SMALL = (
    "device=cpu",
    "loader.workers=0",
    "epochs=1",
    "model.width=2",
    "batch_size=4",
    "image_size=8",
)


def dealt(**sizes):
    """(part, class, path) for as many of the 30 photos as `sizes` ask for."""
    parts = [part for part, size in sizes.items() for _ in range(size)]
    return [(part, path.parent.name, path) for part, path in zip(parts, PHOTOS)]


def put(name, content):
    Path("data", name).parent.mkdir(parents=True, exist_ok=True)
    Path("data", name).write_bytes(content)


def folder(samples, form="{part}/{label}/{number}"):
    for number, (part, label, path) in enumerate(samples):
        put(form.format(part=part, label=label, number=number) + path.suffix, path.read_bytes())
    return ["data=folder", "data.root=data"]


def table(samples, column=None):
    """The parts are in that column, or else in the paths."""
    lines = ["file,label" + f",{column}" * bool(column)]
    for number, (part, label, path) in enumerate(samples):
        put(name := f"{'photos' if column else part}/{number}{path.suffix}", path.read_bytes())
        lines.append(f"{name},{label}" + f",{part}" * bool(column))
    put("labels.csv", "\n".join(lines).encode())
    return ["data=table", "data.root=data"]


def parquet(samples, column=None):
    import pyarrow.parquet

    files = {}
    for part, label, path in samples:
        row = {"image": {"bytes": path.read_bytes()}, "label": label}
        files.setdefault("train" if column else part, []).append(
            row | {column: part} if column else row
        )
    for part, rows in files.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
        put(f"data/{part}-00000-of-00001.parquet", content.getvalue())
    return ["data=parquet", "data.root=data", "data.cache_dir=cache"]


def shards(samples, form="set-{part}-0000.tar"):
    put("classes.txt", "\n".join(CLASSES).encode())
    for number, (part, label, path) in enumerate(samples):
        (shard := Path("data", form.format(part=part))).parent.mkdir(exist_ok=True)
        with tarfile.open(shard, "a") as tar:
            tar.add(path, f"{number:02}{path.suffix}")
            member = tarfile.TarInfo(f"{number:02}.cls")
            member.size = 1
            tar.addfile(member, io.BytesIO(b"%d" % CLASSES.index(label)))
    return ["data=shards", "data.root=data", "data.index_dir=null"]


def tensors(samples):
    import torch

    for number, (part, label, _) in enumerate(samples):
        image = torch.arange(192).view(3, 8, 8).add(number).to(torch.uint8)
        torch.save({"images": image, "target": CLASSES.index(label)}, content := io.BytesIO())
        put(f"{part}/{number}.pt", content.getvalue())
    return ["data=tensors", "data.root=data"]


MISREAD = {  # by checkpoint format 2
    "folder_test": lambda: folder(dealt(train=21, test=9)),
    "folder_inside": lambda: folder(dealt(train=21, test=9), "{label}/{part}_{number}"),
    "table_paths": lambda: table(dealt(train=21, test=9)),
    "table_folds": lambda: table(dealt(a=21, b=9), "fold"),
    "table_pooled": lambda: table(dealt(train=21, id_val=3, val=6), "split"),
    "parquet_pooled": lambda: parquet(dealt(train=15, mini_train=6, id_val=3, val=6)),
    "parquet_dev": lambda: parquet(dealt(train=21, dev=9)),
    "parquet_test": lambda: parquet(dealt(train=21, test=9)),
    "parquet_column": lambda: parquet(dealt(train=21, test=9), "split"),
    "shards_test": lambda: shards(dealt(train=21, test=9), "{part}/0.tar"),
    "shards_pooled": lambda: shards(dealt(train=21, id_val=3, val=6)),
    "tensors_test": lambda: tensors(dealt(train=21, test=9)),
}


def write_fixtures(release):
    def val_of(arguments):
        sys.argv = [str(release / "train.py"), *keys, *SMALL, "report=false", *arguments.split()]
        runpy.run_path(sys.argv[0], run_name="__main__")
        return json.loads(Path(arguments.rpartition("=")[2], "summary.json").read_text())["val"]

    sys.path.insert(0, str(release))
    (out := FIXTURES / "splits").mkdir()
    results = {}
    for name, lay_out in MISREAD.items():
        os.chdir(tempfile.mkdtemp())
        keys = lay_out()
        val_of("max_steps=1 run_dir=run")
        shutil.copy("run/last.pt", out / f"{name}.pt")
        scored = val_of("mode=eval weights=run/last.pt run_dir=scored")
        results[name] = {"scored": scored, "finished": val_of("run_dir=run")}
    (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]).absolute())
