"""mode=export: a torch.export program, which runs with PyTorch alone."""

import io
import json
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn

from feedline import world
from feedline.augment.frozen import Frozen
from feedline.config.nodes import updated
from feedline.data.dataset import Dataset
from feedline.data.images.crops import CentreCrop, Fit
from feedline.errors import UserError, message_of
from feedline.files import write_atomically
from feedline.logs import log
from feedline.run import folder
from feedline.training.inputs import make_dataset, make_plan
from feedline.training.learner import Learner
from feedline.training.setup import make_learner
from feedline.training.tasks import Regression

TOLERANCE = 1e-4  # of the largest output


def run(cfg: DictConfig, device: torch.device) -> None:
    """In float32 and on the CPU, so that the file loads anywhere."""
    cfg = updated(cfg, {"precision": "fp32", "channels_last": False})
    dataset = make_dataset(cfg)
    learner = make_learner(cfg, dataset, make_plan(cfg, dataset, 0, 1), torch.device("cpu"))
    module, shape = whole_network(learner).eval(), dataset.shapes["val"]
    about = json.dumps(describe(dataset), indent=2)
    with folder.claim_for_results(cfg, "model.pt2", "model.json") as run_dir:
        if world.rank() == 0:
            program = trace(module, shape, about)
            difference = compare(program, module, shape)
            write_atomically(run_dir / "model.pt2", program)
            write_atomically(run_dir / "model.json", about.encode())
            log.info(f"The program's outputs are within {difference:.0e} of the model's.")
            log.info(f"Results are in {run_dir}")


def whole_network(learner: Learner) -> nn.Module:
    """The model, with any frozen network before it, and a return to the targets' units after it."""
    network, frozen = learner.scored, learner.augment.stages.get("model")
    if isinstance(frozen, Frozen) and frozen.validate:
        if frozen.draws:
            raise UserError(
                "Its preprocessing takes random draws, so the model cannot be exported."
            )
        network = nn.Sequential(frozen.network, network)
    if isinstance(task := learner.task, Regression) and task.scale is not None:
        units = nn.Linear(task.outputs, task.outputs)
        units.load_state_dict({"bias": task.scale[0], "weight": task.scale[1].diag()})
        network = nn.Sequential(network, units)
    return network


def describe(dataset: Dataset) -> dict[str, Any]:
    """The classes, and how to make the program's input from an image."""
    crop, (channels, *size) = dataset.crops["val"], dataset.shapes["val"]
    if not isinstance(crop, CentreCrop | Fit):
        raise UserError("Only a CentreCrop or a Fit in augment.val can be described in model.json.")
    resize = size if isinstance(crop, Fit) else crop.least_size(size)
    fit = "pad" if isinstance(crop, Fit) else "squash" if crop.squash else "cover"
    return {
        "classes": dataset.classes,
        "channels": channels,
        **dataset.options._asdict(),
        "resize": resize if fit != "cover" or size[0] != size[1] else resize[0],
        "fit": fit,
        "interpolation": dataset.interpolation,
        "crop": size,
        "divide_by": 255 if dataset.dtype == torch.uint8 else 1,
        "mean": torch.tensor(dataset.mean, dtype=torch.float64).expand(channels).tolist(),
        "std": torch.tensor(dataset.std, dtype=torch.float64).expand(channels).tolist(),
    }


def trace(module: nn.Module, shape: tuple[int, ...], about: str) -> bytes:
    """The file's content. It takes batches of any length."""
    example, any_length = torch.randn(2, *shape), {0: torch.export.Dim.DYNAMIC}
    try:
        program = torch.export.export(module, (example,), dynamic_shapes=(any_length,))
    except Exception as error:  # there are many kinds, and each means code that cannot be traced
        reason = message_of(error).splitlines()[0]
        raise UserError(f"torch.export cannot trace this model's forward(): {reason}") from error
    torch.export.save(program, file := io.BytesIO(), extra_files={"model.json": about})
    return file.getvalue()


@torch.no_grad()
def compare(program: bytes, module: nn.Module, shape: tuple[int, ...]) -> float:
    """Load it as a user would, and try it at other lengths than the one that was traced."""
    loaded, worst = torch.export.load(io.BytesIO(program)).module(), 0.0
    for length in 1, 5:
        expected = module(images := torch.randn(length, *shape))
        difference = (loaded(images) - expected).abs().max().item()
        if not difference <= TOLERANCE * expected.abs().max():
            raise UserError(
                f"The exported program differs from the model by {difference:.2g}, and was not "
                "saved. Does forward() use random numbers, or keep state, in eval mode?"
            )
        worst = max(worst, difference)
    return worst
