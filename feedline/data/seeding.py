"""Seeds the generators that the user's own code draws from: a source's, or a transform's.

They are seeded for each sample, so that it is the same in any worker, and after a restart.
"""

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

LOCK = threading.Lock()  # the global generators are the whole process's
NUMPY_BITS = np.random.MT19937()  # swapping this in is much quicker than saving NumPy's state
GENERATORS = random.Random, np.random.RandomState, np.random.Generator, torch.Generator
DEPTH = 5  # of attributes: a source, a Subset, its Dataset, a transform, and that one's generator


@contextmanager
def seeded(seed: int, own: Iterable[Any] = ()) -> Iterator[None]:
    """Seed the generators in `own` and, until the block ends, Python's, NumPy's and torch's."""
    with LOCK:
        before = random.getstate(), get_bit_generator(), torch.get_rng_state()
        set_bit_generator(NUMPY_BITS)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        for number, generator in enumerate(own):
            reseed(generator, seed ^ number)
        try:
            yield
        finally:
            random.setstate(before[0])
            set_bit_generator(before[1])
            torch.set_rng_state(before[2])


def reseed(generator: Any, seed: int) -> None:
    """Seed one of `generators_in`'s."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, random.Random | np.random.RandomState):
        generator.seed(seed % 2**32)
    else:
        generator.set_random_state(np.random.default_rng(seed), random.Random(seed))


def generators_in(holder: Any, depth: int = DEPTH) -> list[Any]:
    """Return the generators among an object's attributes, and any transforms of Albumentations."""
    if isinstance(holder, GENERATORS) or hasattr(type(holder), "set_random_state"):
        return [holder]
    if not depth or isinstance(holder, type | ModuleType):
        return []
    attributes = list(getattr(holder, "__dict__", {}).values())
    return [found for each in attributes for found in generators_in(each, depth - 1)]


def next_draws() -> tuple[float, ...]:
    """Draw a number from each global generator."""
    return random.random(), np.random.random(), torch.rand(()).item()
