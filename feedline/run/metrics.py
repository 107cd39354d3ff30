"""A run's curves, written twice: to metrics.jsonl for programs, and to TensorBoard for people."""

import json
from pathlib import Path

from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torchvision.utils import make_grid

from feedline.files import write_atomically, writing


class MetricsWriter:
    def __init__(self, folder: Path, start: int, validated: bool) -> None:
        """Drop what was logged after the checkpoint at `start`, so that no curve doubles back."""
        self.path = folder / "metrics.jsonl"

        def stands(line: bytes) -> bool:
            record = json.loads(line)
            return record["step"] < start + (validated or "val/loss" not in record)

        # The last piece is empty, or a line that a kill cut short.
        lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
        write_atomically(self.path, b"".join(line + b"\n" for line in lines if stands(line)))
        self.board = SummaryWriter(str(folder), purge_step=start + 1)

    def write(self, step: int, epoch: int, values: dict[str, float]) -> None:
        with writing(self.path):
            with open(self.path, "a") as file:
                print(json.dumps({"step": step, "epoch": epoch, **values}), file=file)
            for tag, value in values.items():
                self.board.add_scalar(tag, value, step)
            self.board.flush()

    def show(self, step: int, images: Tensor) -> None:
        """A grid of samples as the model sees them."""
        images = images[:32, : 3 if images.shape[1] == 3 else 1].cpu()
        self.board.add_image("train/samples", make_grid(images, normalize=True), step)

    def close(self) -> None:
        self.board.close()
