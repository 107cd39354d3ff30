"""Loads a checkpoint's weights into a new network, and says why if they do not fit."""

import copy

from torch import nn

from feedline.checkpoint import Checkpoint
from feedline.errors import UserError
from feedline.logs import log
from feedline.training.network import head_of


def load_weights(module: nn.Module, saved: Checkpoint, path: str, new_head: bool) -> None:
    """The weights that were scored. With `new_head`, a head of another size is left as it is."""
    state, own = copy.copy(saved["ema"] or saved["model"]), module.state_dict(keep_vars=True)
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
