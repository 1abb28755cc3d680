"""The part of CuPy's interface that cump uses, over the simulated framework. On the machine's path only."""

from types import SimpleNamespace

from cupy import cuda
from tests.sim import arrays

__all__ = ["cuda", "get_default_memory_pool", "ndarray"]

ndarray = arrays.Array


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=arrays.cache.clear)
