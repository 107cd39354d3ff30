"""mode=export: the model in each of export.formats, for use without Feedline."""

import hashlib
import json
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import torch
from omegaconf import DictConfig
from pydantic import Field
from torch import Tensor, nn

from feedline import keys, tasks, world
from feedline.checkpoints.state import module_of
from feedline.config.nodes import plain, updated
from feedline.config.schema import files_in
from feedline.config.start import StartingPoint
from feedline.data.batch import Batch
from feedline.data.dataset import Dataset
from feedline.data.images.crops import CentreCrop, Fit
from feedline.data.tiles import OVERLAP, OwnScale
from feedline.errors import UserError
from feedline.exports import Export
from feedline.files import write_together
from feedline.logs import log
from feedline.run.folder import claim_for_results
from feedline.tasks import Task
from feedline.training.inputs import augmented, make_dataset
from feedline.training.trained import Trained, without_data

TOLERANCE = 1e-4  # of the largest output
MANIFEST = ".exported.json"  # the SHA-256 of each file that the last export wrote
PREPROCESS = Path(__file__).parents[1] / "exports/standalone/preprocess.py"


class ExportKeys(keys.Keys):
    formats: Annotated[list[keys.Text], Field(min_length=1)]


def run(cfg: DictConfig, start: StartingPoint, device: torch.device) -> None:
    """Export the model in float32 on the CPU, so that it loads anywhere. All ranks must call it."""
    keys.check(ExportKeys, plain(cfg)["export"], "export")
    if unknown := set(cfg.export.formats) - set(known := files_in("exports")):
        raise UserError(f"export.formats has {min(unknown)}. Choose from: {', '.join(known)}.")
    cfg = updated(cfg, {"precision": "fp32", "channels_last": False})
    dataset = make_dataset(cfg, start, without_data(start))
    trained = Trained(cfg, start, augmented(cfg, dataset, torch.device("cpu")))
    about = describe(dataset) | ({"tile_overlap": OVERLAP} if trained.task.per_pixel else {})
    export = Export(cfg, whole_network(trained).eval(), dataset.shapes["val"], about)
    files = world.from_rank_zero(lambda: convert_and_check(export))
    earlier = world.from_rank_zero(lambda: earlier_export(Path(cfg.run_dir), files))
    with claim_for_results(cfg, *files) as run_dir:
        world.from_rank_zero(lambda: replace_export(run_dir, earlier, files))
        log.info(f"Results are in {run_dir}")


def convert_and_check(export: Export) -> dict[str, bytes]:
    """Convert the model to each format, check each against it, and return the files by name."""
    files = {"model.json": json.dumps(export.about, indent=2).encode()}
    if export.about["channels"] == 3 and export.about["divide_by"] == 255:  # it takes photos
        files["preprocess.py"] = PREPROCESS.read_bytes()
    for name in export.cfg.export.formats:
        own, loaded = import_module(f"feedline.exports.{name}").convert(export)
        log.info(f"{name}: the outputs are within {compare(loaded, export):.0e} of the model's.")
        files |= own
    return files


def earlier_export(folder: Path, files: dict[str, bytes]) -> list[Path]:
    """Return the files that the new ones replace, and refuse if any may be the user's work."""
    if (folder / MANIFEST).exists():
        written = json.loads((folder / MANIFEST).read_text())
        earlier = [path for path in folder.iterdir() if path.name in written]
        unknown = [path for path in earlier if sha256(path.read_bytes()) != written[path.name]]
        unknown += [folder / name for name in files if name not in written]
    elif (folder / "model.json").exists():  # an export from before there were manifests
        earlier, names = [], {"model.pt2", "model.onnx", "model.safetensors", "config.json"}
        unknown = [folder / name for name in {"preprocess.py"} | (names - files.keys())]
    else:
        return []
    if found := sorted(path.name for path in unknown if path.exists()):
        raise UserError(
            f"{folder} holds {', '.join(found)}, which you may have made or changed, and which "
            "would not match the new model. Move or remove that, or choose another run_dir."
        )
    return earlier


def replace_export(folder: Path, earlier: list[Path], files: dict[str, bytes]) -> None:
    """Write all the new files, and only then remove the old ones, in case the disk is full."""
    manifest = json.dumps({name: sha256(content) for name, content in files.items()}).encode()
    write_together({folder / name: each for name, each in (files | {MANIFEST: manifest}).items()})
    if removed := sorted(path.name for path in earlier if path.name not in files):
        for name in removed:
            (folder / name).unlink()
        log.info(f"Removed the earlier export's {', '.join(removed)}.")


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class CalledByTask(nn.Module):
    """The network, called as the task's `forward` calls it."""

    def __init__(self, task: Task, network: nn.Module) -> None:
        super().__init__()
        self.network, self.task, self.parts_of_task = network, task, module_of(task)

    def forward(self, images: Tensor) -> Tensor:
        return tasks.forward(self.task, self.network, Batch(images, images.new_zeros(0), {}))


def whole_network(trained: Trained) -> nn.Module:
    """Return the model, with any frozen network before it, and the targets' units after it."""
    network, task, frozen = trained.network, trained.task, trained.augment.last_stages.get("model")
    if tasks.defines(task, "forward"):
        network = CalledByTask(task, network)
    if frozen and frozen.validate:
        if frozen.draws:
            raise UserError(
                "Its preprocessing takes random draws, so the model cannot be exported."
            )
        network = nn.Sequential(frozen.network, network)  # type: ignore[attr-defined]
    if (scale := task.output_scale()) is not None:
        units = nn.Linear(task.outputs, task.outputs)
        units.load_state_dict({"bias": scale[0], "weight": scale[1].diag()})
        network = nn.Sequential(network, units)
    return network


def describe(dataset: Dataset) -> dict[str, Any]:
    """Describe the classes, and how to make the model's input from an image, for model.json."""
    crop, (channels, *size) = dataset.crops["val"], dataset.shapes["val"]
    if isinstance(crop, CentreCrop):
        resize, fit = crop.least_size(size), "squash" if crop.squash else "cover"
    elif isinstance(crop, Fit) or crop == OwnScale():
        resize, fit = size, "pad" if isinstance(crop, Fit) else "none"
    else:
        raise UserError("model.json can describe only the crops that conf/ gives augment.val.")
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


@torch.no_grad()
def compare(loaded: Callable[[Tensor], Tensor], export: Export) -> float:
    """Return how far an export's outputs are from the model's, and refuse if that is too far."""
    module, shape, worst = export.network, export.shape, 0.0
    for length in 1, 5:
        expected = module(images := torch.randn(length, *shape))
        difference = (loaded(images) - expected).abs().max().item()
        if not difference <= TOLERANCE * expected.abs().max():
            raise UserError(
                f"The exported form differs from the model by {difference:.2g}, and was not "
                "saved. Does forward() use random numbers, or keep state, in eval mode?"
            )
        worst = max(worst, difference)
    return worst
