"""My preprocessing is a large model, and it is far slower in spawned workers. What now?

A vision transformer turns each image into features: one by one in __getitem__, or all at once.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from cookbook import lab

SAMPLES, BATCH, SIDE = lab.size((512, 64, 224), (8, 4, 32))
WORKERS, EPOCHS = lab.size((2, 3), (1, 2))


class Encoder(nn.Module):
    """The size of ViT-B/16, with random weights."""

    def __init__(self) -> None:
        super().__init__()
        width, depth = lab.size((768, 12), (24, 1))
        self.patches = nn.Conv2d(3, width, 16, stride=16)
        layer = nn.TransformerEncoderLayer(width, 12, 4 * width, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, depth)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(lab.DEVICE.type, torch.bfloat16, enabled=lab.GPU):
            return self.layers(self.patches(images).flatten(2).mT).mean(dim=1).float()


class Images(Dataset):
    def __init__(self, encoder: nn.Module | None = None) -> None:
        self.image, self.encoder, self.moved = torch.rand(3, SIDE, SIDE), encoder, False

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> Tensor:
        if self.encoder is None:
            return self.image
        if not self.moved:  # once in each process
            self.encoder, self.moved = self.encoder.to(lab.DEVICE), True
        return self.encoder(self.image[None].to(lab.DEVICE))[0].cpu()


def spawned(encoder: nn.Module, persistent: bool) -> DataLoader:
    return DataLoader(
        Images(encoder),
        BATCH,
        num_workers=WORKERS,
        multiprocessing_context="spawn",
        persistent_workers=persistent,
    )


def epochs(
    name: str, loader: Iterable[Tensor], then: Callable[[Tensor], Tensor] = torch.clone
) -> None:
    seconds = []
    for _ in range(EPOCHS):
        began = lab.now()
        for batch in loader:
            then(batch.to(lab.DEVICE))
        seconds.append(lab.now() - began)
    lab.row(name, f"{seconds[0]:.2f}", lab.Speed([SAMPLES / each for each in seconds[1:]]))


if __name__ == "__main__":
    lab.introduce(__doc__)
    lab.has_gpu_for("what CUDA adds to a worker's start. Below, the encoder is on the CPU")
    torch.set_num_threads(1)  # as in a worker
    lab.table(
        f"Epochs of {SAMPLES} samples", "The encoder runs", "First epoch, s", "Later, samples/s"
    )
    epochs("Per sample, in the main process", DataLoader(Images(Encoder().eval()), BATCH))
    epochs(f"In {WORKERS} spawned workers", spawned(Encoder().eval(), persistent=False))
    epochs("The same, after `share_memory()`", spawned(Encoder().eval().share_memory(), False))
    epochs("The same, with `persistent_workers`", spawned(Encoder().eval(), persistent=True))
    epochs(
        "Once per batch, after collation",
        DataLoader(Images(), BATCH),
        Encoder().eval().to(lab.DEVICE),
    )
