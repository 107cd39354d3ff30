"""A training script with a planted fault, for the doctor: python slow_script.py FAULT

Its step sleeps for STEP seconds, so its true ceiling is known.
"""

import io
import os
import sys
import time

import torch
import torch.distributed as dist
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm import tqdm

STEP, BATCH = 0.1 if "QUIET" in os.environ else 0.04, 4  # only QUIET tests check the figures
FAULT = sys.argv[1]


class Samples(Dataset):
    def __init__(self):
        self.encoder = torch.nn.Conv2d(32, 64, 5).requires_grad_(False)
        Image.effect_noise((3000, 2000), 40).save(file := io.BytesIO(), "JPEG")
        self.photo = file.getvalue()
        self.transform = Compose([abs, busy])

    def __len__(self):
        return BATCH * (6 if FAULT == "restarting_workers" else 80)

    def __getitem__(self, index):
        if FAULT in ("slow_storage", "lightning") or (
            FAULT == "ranks" and os.environ["RANK"] == "1"
        ):
            time.sleep(STEP)
        if FAULT == "large_photos":
            Image.open(io.BytesIO(self.photo)).load()
        if FAULT == "model_in_workers":
            self.encoder(torch.ones(32, 192, 192))
        if FAULT == "slow_transform":
            self.transform(1)
        if FAULT == "too_few_workers":
            busy(STEP / BATCH / 2)
        return SlowToReceive() if FAULT == "too_many_workers" else torch.ones(2)


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(2 * STEP / BATCH)
            yield torch.ones(2)


class SlowToReceive:
    """Like a sample of many small tensors, it costs nothing to make and much to unpickle."""

    def __reduce__(self):
        return busy, (STEP / BATCH,)


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, value):
        for transform in self.transforms:
            value = transform(value)


def busy(seconds):
    until = time.thread_time() + min(seconds, STEP)
    while time.thread_time() < until:
        pass


def slow_start(_):
    time.sleep(0.4)


def make_loader():
    if FAULT == "stream":
        return DataLoader(Stream(), BATCH)
    if FAULT.startswith("feedline"):
        import feedline

        options = {"transform": slowly} if FAULT == "feedline_transform" else {}
        return feedline.Loader(photos(), BATCH, image_size=2, holdout=0, device="cpu", **options)
    if FAULT.startswith("folder"):
        from torchvision import datasets, transforms

        steps = transforms.Compose([transforms.RandomResizedCrop(2), transforms.ToTensor()])
        return DataLoader(datasets.ImageFolder(photos(), steps, loader=opened_slowly), BATCH)
    if FAULT == "new_iterators":
        loader = DataLoader(torch.ones(80, 2), BATCH)
        return (next(iter(loader)) for _ in range(1000))
    workers = int(FAULT != "too_few_workers")
    start = slow_start if FAULT == "restarting_workers" else None
    collate = {"too_many_workers": with_extras, "slow_collate": slowly_stacked}.get(FAULT)
    return DataLoader(
        Samples(), BATCH, num_workers=workers, worker_init_fn=start, collate_fn=collate
    )


def photos():
    for number in range(80 * BATCH):
        os.makedirs(folder := f"set/train/{number % 2}", exist_ok=True)
        Image.effect_noise((16, 16), 40).convert("RGB").save(f"{folder}/{number}.jpg")
    return "set/train"


def slowly(image):
    time.sleep(STEP)
    return image


def opened_slowly(path):
    busy(STEP / 2)
    return Image.open(path)


def slowly_stacked(samples):
    for _ in samples:
        busy(STEP)
    return torch.stack(samples)


def with_extras(samples):
    return torch.ones(BATCH, 2), samples


def train(rank=None):
    model = torch.nn.Linear(2, 1)
    if rank is not None:
        os.environ["RANK"] = str(rank)
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    elif "RANK" in os.environ:
        dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    loader = make_loader()
    try:
        for _ in range(1 if FAULT == "short" else 1000):
            for step, batch in enumerate(tqdm(loader, disable=True)):
                batch = batch[0] if FAULT == "too_many_workers" else batch
                if FAULT.startswith(("feedline", "folder")):
                    assert FAULT != "folder_of_lists" or type(batch) is list
                    batch = batch[0].flatten(1)[:, :2]
                time.sleep(STEP)
                model(batch).sum().backward()
                if FAULT == "stream" and step % 2:
                    for _ in DataLoader(range(2)):  # a validation
                        time.sleep(4 * STEP)
                if FAULT == "saves":
                    torch.save(model.state_dict(), "last.pt")
                    torch.save(model.state_dict(), f"step_{step}.pt")
                if FAULT in ("fails", "short") and step == 3:
                    assert FAULT == "short", "its own error"
                    return
            list(DataLoader(range(4)))  # a validation
    finally:
        print("Its finally block ran.")


def lightning():
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(2, 1)

        def training_step(self, batch, _):
            time.sleep(STEP)
            return self.linear(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    L.Trainer(accelerator="cpu", max_epochs=99, enable_progress_bar=False).fit(
        Module(), make_loader()
    )


if __name__ == "__main__":
    if FAULT == "lightning":
        lightning()
    elif FAULT == "ranks" and "RANK" not in os.environ:
        torch.multiprocessing.spawn(train, nprocs=2)
    elif FAULT != "no_loader":
        train()
