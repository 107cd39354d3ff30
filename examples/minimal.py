"""A whole trainer on Feedline's four pieces, with no Hydra: launch, Loader, Checkpoints and Logger.

    python examples/minimal.py datasets/demo runs/minimal --nproc 2
    torchrun --nproc-per-node=2 examples/minimal.py datasets/demo runs/minimal

Kill it at any moment and repeat the command: it ends with the weights of an unbroken run.
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import feedline


def make_network(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in (3, 16), (16, 32), (32, 64):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(1, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


@torch.no_grad()
def validate(network: nn.Module, loader: feedline.Loader) -> float:
    """Return the top-1 accuracy. Each sample goes to exactly one rank."""
    network.eval()
    hits = torch.zeros((), device=loader.device)
    for images, targets in loader:
        hits += (network(images).argmax(dim=1) == targets).sum()
    network.train()
    if dist.is_initialized():
        dist.all_reduce(hits)
    return 100 * hits.item() / len(loader.dataset)


def train(args: argparse.Namespace, device: torch.device) -> None:
    train_loader = feedline.Loader(args.data, args.batch_size, image_size=32, device=device)
    val_loader = feedline.Loader(args.data, split="val", image_size=32, device=device)
    steps_per_epoch = len(train_loader)
    last_step = args.epochs * steps_per_epoch

    torch.manual_seed(0)
    network = make_network(len(train_loader.classes)).to(device)
    model = DistributedDataParallel(network) if dist.is_initialized() else network
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / last_step)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    checkpoints = feedline.Checkpoints(args.run_dir, state, device)
    step = checkpoints.restore()  # the order and the crops follow from the step alone

    with feedline.Logger(args.run_dir, step, last_step, steps_per_epoch) as logger:
        for batch in train_loader.batches(step, last_step):
            step += 1
            loss = F.cross_entropy(model(batch.images), batch.targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()

            logger.add(step, {"loss": loss})
            if step % steps_per_epoch == 0:
                logger.flush()
                logger.add_validation(step, {"top1": validate(network, val_loader)})
                checkpoints.save(step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small classifier.")
    parser.add_argument("data", help="a folder that holds train/ and val/")
    parser.add_argument("run_dir", help="for checkpoints and curves; a run that is there continues")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32, help="of each rank")
    parser.add_argument("--nproc", type=int, help="ranks to spawn; by default, one for each GPU")
    arguments = parser.parse_args()
    feedline.launch(train, arguments, nproc=arguments.nproc)
