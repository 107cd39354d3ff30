"""What does torch.compile gain, and what does it cost?

Each model trains on one batch that is on the device already: eagerly, and then compiled.
"""

import os
import tempfile
from unittest.mock import patch

from cookbook import lab, rig


def start_and_speed(*keys: str) -> tuple[float, lab.Speed]:
    """The seconds that it takes to build the model and to warm it up, and then its speed."""
    began = lab.now()
    bench = rig.Rig(*keys, f"batch_size={lab.size(256, 8)}", *rig.photo_keys())
    return lab.now() - began, bench.ceiling()


def compare(name: str, *keys: str) -> None:
    start_and_speed(*keys)  # cuDNN's search is paid once, compiled or not
    plain, eager = start_and_speed(*keys)
    cold, compiled = start_and_speed(*keys, "compile=true")
    warm, _ = start_and_speed(*keys, "compile=true")
    saved = 1 / eager.mean - 1 / compiled.mean  # seconds, for each image
    repaid = f"{round((cold - plain) / saved, -4):,.0f}" if saved > 0 else "Never"
    lab.row(name, eager, compiled, f"{cold - plain:.0f}", f"{warm - plain:.0f}", repaid)


if __name__ == "__main__":
    lab.introduce(__doc__)
    if lab.has_gpu_for("the compiler's GPU kernels, and so every figure"):
        with tempfile.TemporaryDirectory() as empty:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
            headings = "Eager", "Compiled", "Seconds to compile", "From the cache", "Repaid after"
            lab.table("Images/s, and the images that repay the compiling", "Model", *headings)
            compare("ResNet-18, whole", lab.size("model=resnet18", "model=small"))
            if not lab.QUICK:
                compare("ViT-S, by block", "model=vit_small")
        with patch("feedline.training.acceleration.speed_up_stems"):
            _, speed = start_and_speed("model=resnet18")
        print(f"\nEager ResNet-18 with its ordinary stem: {speed}")
    else:
        with rig.Rig(*rig.photo_keys(), "batch_size=8").no_loader() as watch:
            watch.run(2)
        print(f"Here, compile=auto chooses {watch.workload.cfg.compile}.")
