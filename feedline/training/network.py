"""From the `model` keys to a module that has its first weights, on the CPU."""

from pathlib import Path

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from feedline import checkpoint, world
from feedline.checkpoint import Checkpoint
from feedline.config.nodes import instantiate
from feedline.config.pretrained import run_in_progress
from feedline.errors import UserError
from feedline.logs import log, without_gpu


def make_network(cfg: DictConfig, inputs: Tensor, outputs: int) -> nn.Module:
    """`inputs` is a batch like those that it will get."""
    resuming = run_in_progress(cfg)  # then the first weights are not needed, and may be gone
    from_file = cfg.weights and not resuming
    saved = from_file and world.from_rank_zero(lambda: checkpoint.load(Path(cfg.weights)))
    torch.default_generator.manual_seed(cfg.seed)
    options = {"channels": inputs.shape[1], "outputs": outputs}
    if (saved or resuming) and cfg.model.get("pretrained"):
        options["pretrained"] = False  # the download would only be overwritten
    module: nn.Module = instantiate(cfg.model, without=("static",), **options)
    if saved:
        load_weights(module, saved, cfg.weights, new_head=cfg.mode == "train")
    if cfg.freeze_backbone:
        module.requires_grad_(False)
        head_of(module).requires_grad_(True)
    if cfg.sync_batchnorm and world.size() > 1:
        from timm.layers import convert_sync_batchnorm  # here: timm is slow to import

        unsynced = without_gpu(inputs.device, "sync_batchnorm has no effect")
        module = module if unsynced else convert_sync_batchnorm(module)
    set_training(module, cfg.freeze_backbone)
    return module


def set_training(module: nn.Module, frozen: bool) -> None:
    """A frozen backbone stays in eval mode, or its batch norm statistics would still change."""
    module.train(not frozen)
    if frozen:
        head_of(module).train()


def head_of(module: nn.Module) -> nn.Module:
    if not callable(find := getattr(module, "get_classifier", None)):
        raise UserError(
            f"To train or replace only the head, {type(module).__name__} needs a method "
            "get_classifier() that returns it. models/small.py has one."
        )
    return nn.ModuleList(head) if isinstance(head := find(), tuple) else head


def load_weights(module: nn.Module, saved: Checkpoint, path: str, new_head: bool) -> None:
    """The weights that were scored. With `new_head`, a head of another size is left as it is."""
    state, own = saved["ema"] or saved["model"], module.state_dict(keep_vars=True)
    unfit = [name for name in own if name in state and state[name].shape != own[name].shape]
    if new_head and unfit and state.keys() == own.keys():
        head = list(head_of(module).parameters())
        if all(any(own[name] is weight for weight in head) for name in unfit):
            log.info(f"The head in {path} has another number of outputs, so it is replaced.")
            state.update({name: own[name] for name in unfit})
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        model, (channels, height, width) = saved["config"]["model"], saved["sample"]["shape"]
        size = height if height == width else [height, width]
        amounts = saved["sample"]["float_targets"]
        outputs = f"{amounts} target(s)" if amounts else f"{len(saved['classes'])} classes"
        differences = [
            *(f"{n} is {list(state[n].shape)} there, and {list(own[n].shape)} here" for n in unfit),
            *(f"only one of them has {name}" for name in sorted(state.keys() ^ own.keys())),
        ]
        raise UserError(
            f"The weights in {path} do not fit this model. They are of "
            f"{model.get('name', model['_target_'])}, with {outputs}, for "
            f"{channels}-channel images at image_size={size}."
            f"\nThe differences: {'; '.join(differences[:3])}."
        ) from error
