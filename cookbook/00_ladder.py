"""From naive to resident, one change at a time

A loader can be limited by the copy or by the CPU. A slow model shows the first, since the workers
then keep up; a fast one shows the second. Each loader is timed, and then traced for the pictures.
"""

from pathlib import Path

import torch

from cookbook import lab, rig, timeline

COPYING = ["naive", "pinned", "prefetch"]
DECODING = ["prefetch", "gpu_preprocess", "gpu_decode", "cached", "resident"]
TRACES = Path("runs/cookbook")
PICTURES = lab.size(Path(__file__).parent.parent / "docs" / "cookbook", TRACES)


def climb(model: str, loaders: list[str], traced_steps: int, drop: int) -> dict[str, Path]:
    """Print each loader's gain over the one before, and return their traces."""
    keys = "model=resnet50", f"model.name={model}", f"batch_size={lab.size(128, 16)}"
    bench = rig.Rig(*keys, *rig.photo_keys())
    ceiling, previous, traces = bench.ceiling(), None, {}
    lab.table(model, "`loader=`", "images/s", "Gain", "Of ceiling")
    for name in loaders:
        with bench.loader(name) as watch:
            speed = rig.speed(watch)
            with torch.profiler.profile() as profiler:
                watch.run(drop, train=False)  # batches that piled up while the profiler started
                watch.run(traced_steps)
        gain = f"{speed.mean / previous.mean - 1:+.1%}" if previous else ""
        lab.row(f"`{name}`", speed, gain, f"{speed.mean / ceiling.mean:.1%}")
        previous, traces[name] = speed, TRACES / f"{model}_{name}.json"
        profiler.export_chrome_trace(str(traces[name]))
    lab.row("The ceiling, before the rows", ceiling, "", "")
    lab.row("And after them", bench.ceiling(), "", "")
    return traces


if __name__ == "__main__":
    lab.introduce(__doc__)
    for folder in TRACES, PICTURES:
        folder.mkdir(parents=True, exist_ok=True)
    if lab.has_gpu_for("every gain and picture, since all are about the way to the GPU"):
        copying = climb(lab.size("resnet152", "resnet18"), COPYING, traced_steps=8, drop=1)
        timeline.draw(copying, 200, PICTURES / "copying.png")
        decoding = climb("resnet18", DECODING, traced_steps=lab.size(48, 8), drop=lab.size(48, 1))
        timeline.draw(decoding, 200, PICTURES / "decoding.png")
    else:
        bench = rig.Rig(*rig.photo_keys())
        for name in dict.fromkeys(COPYING + DECODING):
            with bench.loader(name) as watch:
                watch.run(2)
            print(f"loader={name} feeds the training step on the CPU too.")
