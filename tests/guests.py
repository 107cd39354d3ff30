"""Other people's training loops, around feedline.Loader: python guests.py NAME ROOT

Each rank appends a line to seen-RANK.jsonl for each batch that it trains on.
"""

import json
import os
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import feedline
from feedline.errors import UserError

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


def careless_rank(rank, given, root):
    """It closes nothing. Rank 1 raises, once rank 0 has ended by itself."""
    pinned = feedline.Loader(root, 6, strategy="pinned", **OPTIONS)
    list(given), next(iter(pinned))
    if rank == 0:
        Path("pid").write_text(str(os.getpid()))
        return
    while not os.path.exists("pid") or psutil.pid_exists(int(Path("pid").read_text() or 1)):
        time.sleep(0.01)
    raise ValueError("a bug in my loop")


def careless(root):
    torch.multiprocessing.spawn(careless_rank, (feedline.Loader(root, 6, **OPTIONS), root), 2)


def rates(accelerator, root):
    """Accelerate's usual recipe for a schedule."""
    model, loader, seen = network(), feedline.Loader(root, 6, **OPTIONS), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(loader))
    optimizer, loader, schedule = accelerator.prepare(optimizer, loader, schedule)
    try:
        for _ in loader:
            optimizer.step()
            schedule.step()
            seen += schedule.get_last_lr()
    except UserError as error:
        return str(error)
    return seen


def accelerate(root):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True)
    model, loader = accelerator.prepare(network(), feedline.Loader(root, 6, **OPTIONS))
    torch.save(fit(model, loader, accelerator.backward), f"weights-{dist.get_rank()}.pt")
    val = feedline.Loader(root, 2, split="val", **OPTIONS)
    found = {"targets": [t for _, y in val for t in accelerator.gather_for_metrics(y.tolist())]}
    found["refusal"] = rates(accelerator, root)
    accelerator.free_memory()
    splitting = DataLoaderConfiguration(split_batches=True)
    found["rates"] = rates(Accelerator(cpu=True, dataloader_config=splitting), root)
    Path(f"found-{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


def lightning(root):
    """Three epochs; and the same again from the end of the first, and from inside the second.

    Then both resumes again, with a schedule that makes Lightning set the data up early.
    """
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self, estimating):
            super().__init__()
            self.network, self.estimating = network(), estimating

        def training_step(self, batch, _):
            note(self.current_epoch, batch[0])
            return F.cross_entropy(self.network(batch[0]), batch[1])

        def validation_step(self, batch, _):
            self.log("label", batch[1].float().mean(), sync_dist=True, batch_size=len(batch[1]))

        def configure_optimizers(self):
            assert not self.estimating or self.trainer.estimated_stepping_batches == 12
            return torch.optim.SGD(self.parameters(), 0.01)

    for number, start in enumerate([None, *["epochs/step=4.ckpt", "steps/step=6.ckpt"] * 2]):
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
        trainer.fit(module := Module(number > 2), train, val, ckpt_path=start)
    torch.save(list(module.parameters()), f"weights-{trainer.global_rank}.pt")
    found = {"label": trainer.callback_metrics["label"].item()}
    Path(f"found-{trainer.global_rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
