"""Ways to take a tensor's memory from under a put. Each keeps its values, though it may add more."""

import contextlib

import numpy as np
import torch

import cump


def rebind(tensor):
    tensor.data = tensor.clone()


def set_(tensor):
    tensor.set_(tensor.clone())


def grow(tensor):
    size = len(tensor)
    try:
        tensor.resize_(2 * size)
    except RuntimeError:  # Shared memory can't grow, but torch may have changed the shape already.
        tensor.resize_(size)


def grow_storage(tensor):
    with contextlib.suppress(RuntimeError):
        tensor.untyped_storage().resize_(2 * tensor.nbytes)


def grow_array(array):
    with contextlib.suppress(ValueError):  # It refuses while a put is reading it.
        array.resize(2 * len(array), refcheck=False)


def choose(random, tensor):
    """A call that meddles with `tensor`, and returns litter that is likely to lie in the memory it had."""
    size = len(tensor)
    if isinstance(tensor, np.ndarray):
        return lambda: (grow_array(tensor), np.full(size, -1, np.int32))
    way = random.choice([rebind, set_, grow, grow_storage, torch.Tensor.share_memory_, cump.share_])
    return lambda: (way(tensor), torch.full((size,), -1, dtype=torch.int32, device=tensor.device))


class Reducer:
    """Meddles when it is first pickled."""

    def __init__(self, meddle):
        self._meddle = meddle
        self._litter = None

    def __reduce__(self):
        self._litter = self._litter or self._meddle()
        return int, ()
