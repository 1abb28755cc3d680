"""Carries a relay's CUDA buffers to the host and back, so that gloo sees only host memory.

cump's own copies break no graph capture on another thread, which torch's and gloo's would.
"""

from __future__ import annotations

import ctypes
import functools

import cump
from cump import _core

_NON_BLOCKING = 1


def _call_driver(function: str, *arguments: object) -> None:
    if code := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise cump.DeviceError(f"{function} failed with CUDA error {code}")


@functools.cache
def stream_of(device: int) -> int:
    """A stream that only relays use, kept for good. cump must have opened the GPU already.

    torch deals its streams out of a small pool, so one of those might also be capturing a graph, or be
    waiting in a collective for a rank that needs this relay's message first.
    """
    if device == _core.HOST:
        return 0
    handle, context, stream = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    _call_driver("cuDeviceGet", ctypes.byref(handle), device)
    _call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
    _call_driver("cuCtxSetCurrent", context)
    _call_driver("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
    return stream.value or 0


def copy_to(device: int, source: _core.Span) -> _core.Span:
    """A finished copy of bytes that no stream is still writing."""
    detour: cump.Queue = cump.Queue(device="cpu" if device == _core.HOST else device)
    detour.put(_core.Span(source, source.pointer, source.nbytes, source.device, stream_of(source.device)))
    copy: _core.Span = detour.get()
    return copy
