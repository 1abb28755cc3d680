"""Questions about the GPU, and ways to keep it busy."""

import ctypes
import functools
from pathlib import Path

SLOW_KERNEL_NANOSECONDS = 500_000_000

# Not torch's own sleep: the cycles that it counts start again from 0 when any process faults on the GPU.
SLOW_KERNEL = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry slow(.param .u64 nanoseconds)
{
    .reg .pred %more;
    .reg .u64 %span, %start, %passed;
    ld.param.u64 %span, [nanoseconds];
    mov.u64 %start, %globaltimer;
AGAIN:
    mov.u64 %passed, %globaltimer;
    sub.u64 %passed, %passed, %start;
    setp.lt.u64 %more, %passed, %span;
    @%more bra AGAIN;
    ret;
}
"""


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


@functools.cache
def _slow_kernel():
    """The driver, and a kernel that any context can launch."""
    driver, library, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuLibraryLoadData(ctypes.byref(library), SLOW_KERNEL, None, None, 0, None, None, 0) == 0
    assert driver.cuLibraryGetKernel(ctypes.byref(kernel), library, b"slow") == 0
    return driver, kernel


def stall_stream(times=1):
    """Queue a slow kernel on the current stream, and return an event that passes when it ends.

    Loading a kernel and allocating can both wait for the GPU, so run what follows once beforehand.
    """
    import torch

    event, stream = torch.cuda.Event(), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    event.record()  # A new thread has no context until it has called CUDA's runtime.
    driver, kernel = _slow_kernel()
    span = ctypes.c_uint64(int(SLOW_KERNEL_NANOSECONDS * times))
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(span))
    assert driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, parameters, None) == 0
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
