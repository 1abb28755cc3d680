"""Questions about the GPU, and ways to keep it busy."""

import ctypes
from pathlib import Path

# Clock cycles of a kernel that lasts about half a second.
SLOW_KERNEL_CYCLES = 1_000_000_000


def why_no_gpu():
    """The reason that GPU tests can't run here, or None if they can."""
    try:
        import torch
    except ImportError:
        return "GPU tests need torch"
    return None if torch.cuda.is_available() else "torch sees no GPU"


def driver_is_loaded():
    """Whether this process has mapped the CUDA driver. Importing a CUDA build of torch may map it."""
    return "libcuda.so" in Path("/proc/self/maps").read_text()


def devices_with_context():
    """The ordinals of the GPUs on which this process has a context. Asking opens none."""
    if not driver_is_loaded():
        return []
    driver = ctypes.CDLL("libcuda.so.1")
    count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)) != 0:  # The driver was never initialised.
        return []
    found = []
    for ordinal in range(count.value):
        assert driver.cuDevicePrimaryCtxGetState(ordinal, ctypes.byref(flags), ctypes.byref(active)) == 0
        if active.value:
            found.append(ordinal)
    return found


def stall_stream(times=1):
    """Queue a slow kernel on the current stream, and return an event that passes when it ends.

    Loading a kernel and allocating can both wait for the GPU, so run what follows once beforehand.
    """
    import torch

    torch.cuda._sleep(int(SLOW_KERNEL_CYCLES * times))
    event = torch.cuda.Event()
    event.record()
    return event


def read_late(tensor):
    """Copy a tensor to the host behind a slow kernel on the current stream, and return the copy.

    It holds zeros until then, and looking at it makes no CUDA call, so a test may look during a capture.
    """
    import torch

    copy = torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    stall_stream(2)
    return copy.copy_(tensor, non_blocking=True)


def card_used_bytes():
    """Memory in use on the first GPU, by the driver's count. For tests marked `whole_gpu`."""
    import pynvml

    pynvml.nvmlInit()
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used
    finally:
        pynvml.nvmlShutdown()
