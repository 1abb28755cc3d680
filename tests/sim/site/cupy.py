"""The part of CuPy's interface that cump uses, over the simulated framework. On the machine's path only."""

from types import SimpleNamespace

from tests.sim import arrays

ndarray = arrays.Array
cuda = SimpleNamespace(
    Device=arrays.Device,
    MemoryPointer=arrays.Pointer,
    UnownedMemory=arrays.Memory,
    get_current_stream=arrays.current_stream,
)


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=arrays.cache.clear)
