"""A worker's GPU: making it the frameworks' current device, and asking the driver how it is."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from cump._compat import torch_runtime
from cump._imports import after_import

# The driver's errors after which every call in the process fails.
_STICKY_ERRORS = {
    214: "CUDA_ERROR_ECC_UNCORRECTABLE",
    220: "CUDA_ERROR_NVLINK_UNCORRECTABLE",
    226: "CUDA_ERROR_CONTAINED",
    700: "CUDA_ERROR_ILLEGAL_ADDRESS",
    702: "CUDA_ERROR_LAUNCH_TIMEOUT",
    710: "CUDA_ERROR_ASSERT",
    714: "CUDA_ERROR_HARDWARE_STACK_ERROR",
    715: "CUDA_ERROR_ILLEGAL_INSTRUCTION",
    716: "CUDA_ERROR_MISALIGNED_ADDRESS",
    717: "CUDA_ERROR_INVALID_ADDRESS_SPACE",
    718: "CUDA_ERROR_INVALID_PC",
    719: "CUDA_ERROR_LAUNCH_FAILED",
    721: "CUDA_ERROR_TENSOR_MEMORY_LEAK",
    810: "CUDA_ERROR_MPS_CLIENT_TERMINATED",
    911: "CUDA_ERROR_EXTERNAL_DEVICE",
}


def make_current(ordinal: int) -> None:
    """Make a GPU the current device of torch and CuPy, now or when they are imported."""
    if ordinal == 0:  # Every framework starts there.
        return

    def for_torch(torch: Any) -> None:
        # set_device opens a context, so it waits until torch initialises CUDA for a reason of its own.
        torch_runtime.when_cuda_starts(torch, lambda: torch.cuda.set_device(ordinal))

    after_import("torch", for_torch)
    after_import("cupy", lambda cupy: cupy.cuda.Device(ordinal).use())


def stream_setters() -> list[Callable[[], object]]:
    """Calls that give a new thread this one's current streams, where those aren't the default ones."""
    setters: list[Callable[[], object]] = []
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is not None and cuda.is_initialized() and (stream := cuda.current_stream()).cuda_stream:
        setters.append(functools.partial(cuda.set_stream, stream))
    cuda = getattr(sys.modules.get("cupy"), "cuda", None)
    if cuda is not None and is_initialised() and (stream := cuda.get_current_stream()).ptr:
        setters += [cuda.Device().use, stream.use]
    return setters


def is_initialised() -> bool:
    """Whether anything in this process has called cuInit, after which a forked child can't use CUDA."""
    driver = _loaded_driver()
    return driver is not None and driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def poison(*, wait: bool = False) -> str | None:
    """The name of the error that has made this thread's CUDA context unusable, if any. Opens no context.

    A kernel's fault shows only once the kernel has run: `wait` first waits for all queued work.
    Where the driver isn't loaded, this costs a search of the library path.
    """
    driver = _loaded_driver()
    if driver is None:
        return None
    return _STICKY_ERRORS.get(driver.cuCtxSynchronize() if wait else driver.cuStreamQuery(None))


_driver: ctypes.CDLL | None = None


def _loaded_driver() -> ctypes.CDLL | None:
    global _driver
    if _driver is None:
        try:
            _driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        except OSError:
            return None
    return _driver


def may_have_kernels() -> bool:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return (cuda is not None and cuda.is_initialized()) or "cupy" in sys.modules
