"""How often mode=eval, under each loader, predicts what timm's own pipeline does, in float32.

python tools/measure_agreement.py PATH [KEYS]     where PATH/val holds ImageNet photos
"""

import sys
from pathlib import Path

import timm
import torch

from feedline.logs import log
from tests.photos import pillow
from tests.running import LOADERS, rows, run, summary

if __name__ == "__main__":
    root, *keys = sys.argv[1:]
    torch.set_num_threads(1)
    model = timm.create_model("resnet18", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    classes, theirs = timm.data.ImageNetInfo().label_names(), {}
    with torch.no_grad():
        for path in Path(root).glob("val/*/*"):
            best = model(transform(pillow(path))[None]).argmax()
            theirs[str(path.relative_to(root))] = classes[best]

    log.addFilter(lambda _: False)
    keys += "mode=eval", "model=resnet18", "model.pretrained=true", "precision=fp32", "data=folder"
    for loader in LOADERS:
        where = f"runs/agreement/{loader}"
        folder = run(*keys, f"data.root={root}", f"loader={loader}", run_dir=where)
        same = sum(row["predicted"] == theirs[row["file"]] for row in rows(folder))
        print(f"{loader}: {same} of {len(theirs)} agree; {summary(folder)['val']}", flush=True)
