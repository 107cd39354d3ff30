"""How an entry of train.py's `state` is saved and put back.

An entry is anything that has `state_dict()` and `load_state_dict()`, a tensor, an array, a
torch.Generator, a plain value, a list or a dict of such, or an object with such attributes.
"""

import copy
import hashlib
import pickle
import random
from collections import Counter, OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from feedline import world
from feedline.checkpoints.storage import Checkpoint
from feedline.errors import UserError

SHARED = "model", "ema", "optimizer"  # equal on all ranks. Any other entry may be a rank's own
MODULE_ATTRIBUTES = set(vars(nn.Module()))  # PyTorch's own bookkeeping


def module_of(holder: Any) -> nn.Module:
    """`holder` itself if it is a module, or else a module of its parameters and modules."""
    if isinstance(holder, nn.Module):
        return holder
    module = nn.Module()
    for name, value in vars(holder).items():
        if isinstance(value, nn.Parameter | nn.Module):
            setattr(module, name, value)
    return module


class Attributes:
    """An object's parameters, buffers and tensors, and the other attributes that have changed.

    So a task's counter resumes, while an attribute that holds a setting follows the configuration.
    """

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self.first = {name: repr(value) for name, value in self.plain_attributes().items()}

    def plain_attributes(self) -> dict[str, Any]:
        found = vars(self.holder).items()
        return {k: v for k, v in found if k not in MODULE_ATTRIBUTES and is_plain(v)}

    def state_dict(self) -> dict[str, Any]:
        state = module_of(self.holder).state_dict()
        for name, value in self.plain_attributes().items():
            if isinstance(value, Tensor | np.ndarray) or repr(value) != self.first.get(name):
                state[name] = value
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """What the object has gained since the checkpoint keeps its first value."""
        others = module_of(self.holder).load_state_dict(state, strict=False).unexpected_keys
        for name in others:
            if "." not in name:
                setattr(self.holder, name, put_back(getattr(self.holder, name, None), state[name]))


def is_plain(value: Any) -> bool:
    """Whether torch.load(weights_only=True) reads it, once `to_cpu` has converted it."""
    if type(value) in (dict, OrderedDict, Counter):
        return all(map(is_plain, [*value, *value.values()]))
    if type(value) in (list, tuple, set):
        return all(map(is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Tensor) or type(value) in (bool, int, float, str, bytes, type(None))


def saveable(entry: Any) -> Any:
    """The entry or, for an object whose own methods would miss its attributes, a stand-in."""
    is_holder = hasattr(entry, "__dict__") and not hasattr(entry, "state_dict")
    is_value = isinstance(entry, Tensor | dict | np.random.RandomState | random.Random)
    return (
        Attributes(entry) if isinstance(entry, nn.Module) or (is_holder and not is_value) else entry
    )


def state_of(name: str, entry: Any) -> Any:
    if isinstance(entry, torch.Generator):
        return entry.get_state()
    state = entry.state_dict() if hasattr(entry, "state_dict") else entry
    if not is_plain(state):
        raise UserError(
            f'state["{name}"], a {type(entry).__name__}, cannot be saved. A checkpoint holds only '
            "tensors, numbers, strings, lists and dicts, so use those, or give it a state_dict()."
        )
    return state


def put_back(entry: Any, saved: Any) -> Any:
    """In place wherever that can be done, since other code refers to the entry too."""
    if hasattr(entry, "load_state_dict"):
        entry.load_state_dict(saved)
    elif isinstance(entry, torch.Generator):
        entry.set_state(saved)
    elif isinstance(entry, Tensor) and isinstance(saved, Tensor):
        entry.data = saved.to(entry.device)
    elif isinstance(entry, np.ndarray) and entry.shape == saved.shape:
        entry[...] = saved.numpy()
    elif isinstance(entry, np.ndarray):
        return saved.numpy()
    elif isinstance(entry, list) and isinstance(saved, list):
        entry[:] = [*map(put_back, entry, saved), *saved[len(entry) :]]
    elif isinstance(entry, dict | set) and isinstance(saved, dict | set):
        if isinstance(entry, dict) and isinstance(saved, dict):
            saved = {key: put_back(entry.get(key), value) for key, value in saved.items()}
        entry.clear()
        entry.update(saved)
    else:
        return saved
    return entry


def to_cpu(state: Any) -> Any:
    """A copy that shares nothing with `state`."""
    if isinstance(state, Tensor | np.ndarray):
        return torch.as_tensor(state).detach().to("cpu", copy=True)
    if isinstance(state, dict):
        state = copy.copy(state)  # keeps the version numbers that a module's state dict carries
        for name, value in state.items():
            state[name] = to_cpu(value)
        return state
    if type(state) in (list, tuple):
        return type(state)(map(to_cpu, state))
    return state.item() if isinstance(state, np.generic) else copy.deepcopy(state)


def with_devices(state: Any) -> tuple[Any, list[bool]]:
    """A copy on the CPU, and which of its leaves were on the GPU."""
    return to_cpu(state), [getattr(leaf, "is_cuda", False) for leaf in tree_flatten(state)[0]]


def differences_by_rank(own: dict[str, Any]) -> list[dict[str, Any]]:
    """For each rank, the entries that are not the same as rank 0's."""
    if world.size() == 1:
        return []
    digests = {name: digest_of(entry) for name, entry in own.items()}
    first = world.from_rank_zero(lambda: digests)
    return world.gather({name: own[name] for name in own if digests[name] != first.get(name)})


def digest_of(entry: Any) -> bytes:
    digest = hashlib.sha256()
    for leaf in tree_flatten(entry)[0]:
        is_tensor = isinstance(leaf, Tensor)
        digest.update(
            leaf.reshape(-1).view(torch.uint8).numpy() if is_tensor else pickle.dumps(leaf)
        )
    return digest.digest()


def saved_entry(saved: Checkpoint, name: str, device: torch.device) -> Any:
    """This rank's own, if there are as many ranks as before, or else rank 0's."""
    own = saved["ranks"][world.rank()] if len(saved["ranks"]) == world.size() else {}
    state, on_gpu = own.get(name, (saved[name], saved["on_gpu"].get(name, [])))
    if not any(on_gpu):
        return state
    leaves, structure = tree_flatten(state)
    return tree_unflatten([x.to(device) if gpu else x for x, gpu in zip(leaves, on_gpu)], structure)
