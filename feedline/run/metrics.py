"""A run's curves, written twice: to metrics.jsonl for programs, and to TensorBoard for people."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from omegaconf import DictConfig
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from feedline.config.nodes import flatten, plain
from feedline.data.images.normalise import to_unit_range
from feedline.files import write_atomically, writing
from feedline.logs import log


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
        self.painter = ThreadPoolExecutor(1)
        self.grid: Future[None] | None = None

    def write(self, step: int, epoch: int, values: dict[str, float]) -> None:
        with writing(self.path):
            with open(self.path, "a") as file:
                print(json.dumps({"step": step, "epoch": epoch, **values}), file=file)
            for tag, value in values.items():
                self.board.add_scalar(tag, value, step)
            self.board.flush()

    def show(self, step: int, images: Tensor) -> None:
        """A grid of samples as the model sees them. It takes too long to draw inside the loop."""
        images = images[:, : 3 if images.shape[1] == 3 else 1]
        self.grid = self.painter.submit(
            lambda: self.board.add_images("train/samples", to_unit_range(images), step)
        )

    def write_hparams(self, cfg: DictConfig, scores: dict[str, float], step: int) -> None:
        """For TensorBoard's HParams tab."""
        settings = {key: value for key, value in flatten(plain(cfg)).items() if value != "set"}
        shown = {
            k: v if isinstance(v, int | float) and abs(v) < 2**53 else str(v)
            for k, v in settings.items()
        }
        final = {f"final/{name}": value for name, value in scores.items()}
        for part in hparams(shown, final):
            self.board._get_file_writer().add_summary(part)  # add_hparams would begin another run
        for tag, value in final.items():
            self.board.add_scalar(tag, value, step)

    def close(self) -> None:
        self.painter.shutdown()
        self.board.close()
        if self.grid and (error := self.grid.exception()):
            log.warning(f"TensorBoard has no grid of samples: {error}")
