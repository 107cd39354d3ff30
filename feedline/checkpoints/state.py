"""How an entry of the state is saved and put back.

An entry is anything that has `state_dict()` and `load_state_dict()`, a tensor, an array, a
torch.Generator, a plain value, a list or a dict of such, or an object with such attributes.
"""

import copy
import hashlib
import pickle
import random
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten, tree_unflatten

from feedline import world
from feedline.checkpoints.storage import Checkpoint
from feedline.errors import UserError

MODULE_ATTRIBUTES = set(vars(nn.Module()))  # PyTorch's own bookkeeping


class Entry:
    """One value of the state, with the way to save it and to put it back."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value
        inner = value._orig_mod if type(value).__name__ == "OptimizedModule" else value  # compiled
        self.is_shared = isinstance(inner, DistributedDataParallel)  # any other may be a rank's own
        self.adapter = adapter_for(inner)

    def state_dict(self) -> Any:
        """Return what is to be saved, or refuse if a checkpoint cannot hold it."""
        state = state_of(self.adapter)
        if any(type(leaf).__name__ == "DTensor" for leaf in tree_flatten(state)[0]):
            raise UserError(
                f'state["{self.name}"] is sharded, as by fully_shard. Feedline saves only whole '
                "models, so use DistributedDataParallel."
            )
        if not is_plain(state):
            raise UserError(
                f'state["{self.name}"], a {type(self.value).__name__}, cannot be saved. A '
                "checkpoint holds only tensors, numbers, strings, lists and dicts, so use those, "
                "or give it a state_dict()."
            )
        return state

    def copy(self) -> tuple[Any, list[bool]]:
        """Return a copy of that on the CPU, and which of its leaves must go back to the GPU."""
        state = self.state_dict()
        places_itself = isinstance(self.adapter, nn.Module | OptimizerState)
        leaves = [] if places_itself else tree_flatten(state)[0]
        return to_cpu(state), [isinstance(leaf, Tensor) and leaf.is_cuda for leaf in leaves]

    def restore(self, saved: Any) -> Any:
        """Put saved state back, and return the value: a new one, if it is immutable."""
        restored = put_back(self.adapter, saved)
        return self.value if restored is self.adapter else restored


class SavesAttributes:
    """Marks a module whose plain attributes are state too, as a task's counter is."""


def adapter_for(value: Any) -> Any:
    """Return the object whose state_dict() is saved for this value: often the value itself."""
    if isinstance(value, Optimizer):
        return OptimizerState(value)
    if isinstance(value, DistributedDataParallel):  # so that no key begins with "module."
        return value.module
    if isinstance(value, nn.Module):
        return Attributes(value) if isinstance(value, SavesAttributes) else value
    is_holder = hasattr(value, "__dict__") and not hasattr(value, "state_dict")
    is_value = isinstance(value, Tensor | dict | np.random.RandomState | random.Random)
    return Attributes(value) if is_holder and not is_value else value


class OptimizerState:
    """An optimiser's state, and those of its settings that have changed since it was built.

    So a scheduler's rate resumes, while a key such as the weight decay follows the configuration.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.configured = optimizer, settings_of(optimizer)

    def state_dict(self) -> dict[str, Any]:
        changed = settings_of(self.optimizer)
        for now, first in zip(changed, self.configured):
            for name, value in first.items():
                if not isinstance(now.get(name), Tensor) and now.get(name) == value:
                    now.pop(name, None)
        return {"state": self.optimizer.state_dict()["state"], "param_groups": changed}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state, changed, present = saved["state"], saved["param_groups"], self.optimizer.state_dict()
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        if max(state, default=0) >= len(weights) or len(changed) > len(present["param_groups"]):
            raise UserError("The checkpoint's optimiser had other weights. Choose another run_dir.")
        for number, values in state.items():
            weight = weights[number]
            for name, value in values.items():  # a fused kernel needs the weight's layout
                if isinstance(value, Tensor) and value.ndim > 1 and value.shape == weight.shape:
                    values[name] = torch.empty_like(weight, device="cpu").copy_(value)
        groups = present["param_groups"]
        for group, settings in *zip(groups, self.configured), *zip(groups, changed):
            group.update(settings)
        self.optimizer.load_state_dict({"state": present["state"] | state, "param_groups": groups})


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return each parameter group without its parameters."""
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


def module_of(holder: Any) -> nn.Module:
    """Return `holder` itself if it is a module, or else a module of its parameters and modules."""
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
        """Return the state of each attribute that is no module, and that a checkpoint can hold."""
        found = {
            name: state_of(value)
            for name, value in vars(self.holder).items()
            if name not in MODULE_ATTRIBUTES and not isinstance(value, nn.Module | nn.Parameter)
        }
        return {name: state for name, state in found.items() if is_plain(state)}

    def state_dict(self) -> dict[str, Any]:
        state = module_of(self.holder).state_dict()
        for name, value in self.plain_attributes().items():
            has_arrays = any(isinstance(x, Tensor | np.ndarray) for x in tree_flatten(value)[0])
            if has_arrays or repr(value) != self.first.get(name):
                state[name] = value
        return state

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """Put them back. What the object has gained since the checkpoint keeps its first value."""
        others = module_of(self.holder).load_state_dict(state, strict=False).unexpected_keys
        for name in others:
            if "." not in name:
                setattr(self.holder, name, put_back(getattr(self.holder, name, None), state[name]))
            elif strict:
                raise UserError(
                    f"The checkpoint has {name}, but {type(self.holder).__name__} has no such "
                    "weight yet. Make its module in __init__ or in setup(network), and not in a "
                    "step. The same command then continues the run."
                )


def state_of(value: Any) -> Any:
    """Return a value with each object in it replaced by that object's state. See `put_back`."""
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random | np.random.RandomState):
        return value.__getstate__()
    if hasattr(value, "load_state_dict") and not isinstance(value, type):
        return value.state_dict()
    if type(value) in (dict, defaultdict):
        return {key: state_of(each) for key, each in value.items()}
    if type(value) in (list, deque):
        return [state_of(each) for each in value]
    return value


def is_plain(value: Any) -> bool:
    """Return whether torch.load(weights_only=True) reads it, once `to_cpu` has converted it."""
    if type(value) in (dict, OrderedDict, Counter):
        return all(map(is_plain, [*value, *value.values()]))
    if type(value) in (list, tuple, set):
        return all(map(is_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf" or isinstance(value, np.str_)
    return isinstance(value, Tensor) or type(value) in (bool, int, float, str, bytes, type(None))


def put_back(entry: Any, saved: Any) -> Any:
    """Restore a value and return it, in place where possible, since other code refers to it."""
    if hasattr(entry, "load_state_dict"):
        entry.load_state_dict(saved)
    elif isinstance(entry, torch.Generator):
        entry.set_state(saved)
    elif isinstance(entry, np.random.Generator):
        entry.bit_generator.state = put_back(state_of(entry), saved)
    elif isinstance(entry, random.Random | np.random.RandomState):
        entry.__setstate__(put_back(state_of(entry), saved))  # type: ignore[union-attr]
    elif isinstance(entry, Tensor) and isinstance(saved, Tensor):
        entry.data = saved.to(entry.device)
    elif isinstance(entry, np.ndarray) and entry.shape == saved.shape:
        entry[...] = saved.numpy()
    elif isinstance(entry, np.ndarray):
        return saved.numpy()
    elif isinstance(entry, list | deque) and isinstance(saved, list):
        items = [*map(put_back, entry, saved), *saved[len(entry) :]]
        entry.clear()
        entry.extend(items)
    elif type(entry) is type(saved) is tuple and len(entry) == len(saved):
        return tuple(map(put_back, entry, saved))
    elif isinstance(entry, dict | set) and isinstance(saved, dict | set):
        if isinstance(entry, dict) and isinstance(saved, dict):
            saved = {key: put_back(entry.get(key), value) for key, value in saved.items()}
        entry.clear()
        entry.update(saved)
    else:
        return saved
    return entry


def to_cpu(state: Any) -> Any:
    """Return a copy on the CPU that shares nothing with `state`."""
    if isinstance(state, Tensor | np.ndarray):
        return torch.as_tensor(state).detach().to("cpu", copy=True)
    if isinstance(state, dict):
        copied = copy.copy(state)  # keeps the version numbers that a module's state dict carries
        copied.clear()
        for key, value in state.items():
            copied[to_cpu(key)] = to_cpu(value)
        return copied
    if type(state) in (list, tuple, set):
        return type(state)(map(to_cpu, state))
    return state.item() if isinstance(state, np.generic) else copy.deepcopy(state)


def differences_by_rank(own: dict[str, Any]) -> list[dict[str, Any]]:
    """Gather, for each rank, the entries that are not the same as rank 0's."""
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
    """Return this rank's saved entry if there are as many ranks as before, or else rank 0's."""
    own = saved["ranks"][world.rank()] if len(saved["ranks"]) == world.size() else {}
    state, on_gpu = own.get(name, (saved[name], saved["on_gpu"].get(name, [])))
    if not any(on_gpu) or device.type != "cuda":
        return state
    leaves, structure = tree_flatten(state)
    moved = tree_unflatten(
        [x.to(device) if gpu else x for x, gpu in zip(leaves, on_gpu)], structure
    )
    if isinstance(state, OrderedDict):  # a module's state dict carries version numbers
        moved.__dict__.update(state.__dict__)
    return moved
