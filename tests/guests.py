"""Other people's training loops, around feedline.Loader: python guests.py NAME ROOT

Each rank appends a line to seen-RANK.jsonl for each batch that it trains on.
"""

import json
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import feedline

OPTIONS = {"image_size": 8, "workers": 1, "device": "cpu"}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 3))


def note(epoch, images):
    with open(f"seen-{dist.get_rank()}.jsonl", "a") as file:
        print(json.dumps([epoch, images.sum(dim=(1, 2, 3)).tolist()]), file=file)


def fit(model, loader, backward=torch.Tensor.backward):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        for images, targets in loader:
            backward(F.cross_entropy(model(images), targets))
            optimizer.step()
            optimizer.zero_grad()
    return list(model.parameters())


def plain_rank(rank, root):
    """As in PyTorch's tutorial, which sets no LOCAL_RANK."""
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    if rank == 0:  # alone, so any collective in the loader would hang
        list(feedline.Loader(root, 4, split="val", **OPTIONS))
    model = nn.parallel.DistributedDataParallel(network())
    torch.save(fit(model, feedline.Loader(root, 6, **OPTIONS)), f"weights-{rank}.pt")
    dist.destroy_process_group()


def plain(root):
    torch.multiprocessing.spawn(plain_rank, (root,), 2)


def accelerate(root):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, loader = accelerator.prepare(network(), feedline.Loader(root, 6, **OPTIONS))
    torch.save(fit(model, loader, accelerator.backward), f"weights-{dist.get_rank()}.pt")
    dist.destroy_process_group()


def lightning(root):
    """Three epochs; and the same again from the end of the first, and from inside the second."""
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch, _):
            note(self.current_epoch, batch[0])
            return F.cross_entropy(self.network(batch[0]), batch[1])

        def validation_step(self, batch, _):
            self.log("loss", F.cross_entropy(self.network(batch[0]), batch[1]), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    for start in None, "epochs/step=4.ckpt", "steps/step=6.ckpt":
        train, val = (feedline.Loader(root, 6, split=s, **OPTIONS) for s in ("train", "val"))
        saving = L.pytorch.callbacks.ModelCheckpoint
        callbacks = [
            saving("epochs", "{step}", save_top_k=-1),
            saving("steps", "{step}", save_top_k=-1, every_n_train_steps=6),
        ]
        trainer = L.Trainer(
            accelerator="cpu",
            strategy="ddp",
            devices=2,
            max_epochs=3,
            logger=False,
            callbacks=callbacks,
        )
        trainer.fit(module := Module(), train, val, ckpt_path=start)
    torch.save(list(module.parameters()), f"weights-{trainer.global_rank}.pt")


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
