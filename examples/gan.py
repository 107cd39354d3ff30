"""A GAN (Goodfellow et al., 2014): a loop of its own on Feedline's pieces, with two optimisers.

    python examples/gan.py runs/gan --nproc 2
    python examples/gan.py runs/photos --data PATH

Repeat the command to continue the run. `tensorboard --logdir runs` shows what it has drawn.
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import feedline

SIZE, NOISE = 32, 64  # the images' side, and the numbers from which the generator draws one


def make_generator(width: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Linear(NOISE, 64 * width), nn.Unflatten(1, (4 * width, 4, 4))]
    for inputs, outputs in (4 * width, 2 * width), (2 * width, width), (width, 3):
        layers += [nn.GroupNorm(1, inputs), nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)]
    return nn.Sequential(*layers, nn.Tanh())


def make_critic(width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in (3, width), (width, 2 * width), (2 * width, 4 * width):
        layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * width, 1))


def discs(count: int = 1024) -> TensorDataset:
    """Draw images of one coloured disc each, for a run without data."""
    random = torch.Generator().manual_seed(0)
    x, y = 8 + 16 * torch.rand(2, count, 1, 1, 1, generator=random)
    inside = (torch.arange(SIZE) - x) ** 2 + (torch.arange(SIZE)[:, None] - y) ** 2 < 49
    colours = torch.randint(64, 256, (count, 3, 1, 1), generator=random, dtype=torch.uint8)
    return TensorDataset(inside * colours, torch.zeros(count, dtype=torch.int64))


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(args: argparse.Namespace, device: torch.device) -> None:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    loader = feedline.Loader(
        args.data or discs(),
        args.batch_size,
        image_size=SIZE,
        scale=None,  # the whole of each image
        mean=[0.5] * 3,  # from -1 to 1, as the generator's Tanh gives them
        std=[0.5] * 3,
        device=device,
    )

    torch.manual_seed(0)
    generator, critic = make_generator(args.width).to(device), make_critic(args.width).to(device)
    same_noise = torch.randn(24, NOISE).to(device)  # so that the pictures show the progress
    if dist.is_initialized():
        generator, critic = DistributedDataParallel(generator), DistributedDataParallel(critic)
    opt_g = torch.optim.Adam(generator.parameters(), 4e-4, betas=(0.5, 0.999))
    opt_c = torch.optim.Adam(critic.parameters(), 4e-4, betas=(0.5, 0.999))

    state = {"generator": generator, "critic": critic, "opt_g": opt_g, "opt_c": opt_c}
    checkpoints = feedline.Checkpoints(args.run_dir, state, device)
    step = checkpoints.restore()

    with loader, feedline.Logger(args.run_dir, step, args.steps, len(loader)) as logger:
        for batch in loader.batches(step, args.steps):
            step += 1
            torch.manual_seed(step * ranks + rank)  # so that the noise resumes exactly
            fakes = generator(torch.randn(batch.size, NOISE, device=device))

            of_real, of_fake = critic(torch.cat([batch.images, fakes.detach()])).chunk(2)
            critic_loss = F.softplus(-of_real).mean() + F.softplus(of_fake).mean()
            descend(opt_c, critic_loss)
            generator_loss = F.softplus(-critic(fakes)).mean()
            descend(opt_g, generator_loss)

            logger.add(step, {"critic_loss": critic_loss, "generator_loss": generator_loss})
            if step % 100 == 0 or step == args.steps:
                with torch.no_grad():
                    logger.add_images(step, "drawn", generator(same_noise))
                logger.flush()
                checkpoints.save(step)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small GAN.")
    parser.add_argument("run_dir", help="for checkpoints and curves; a run that is there continues")
    parser.add_argument("--data", help="a folder of images; by default, generated discs")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=32, help="of each rank")
    parser.add_argument("--width", type=int, default=16, help="channels of the outermost layers")
    parser.add_argument("--nproc", type=int, help="ranks to spawn; by default, one for each GPU")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    options = parse()
    feedline.launch(train, options, nproc=options.nproc)
