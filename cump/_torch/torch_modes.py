"""Grad mode, inference mode, autocast and the stream: torch has them by thread, and an actor by call."""

from __future__ import annotations

import sys
from typing import Any

from cump._torch.torch_runtime import gpu_in_use

Modes = tuple[Any, ...] | None
"""None stands for those of a new thread, and is what `read` gives until torch is imported."""

_DEVICES = ("cpu", "cuda")

_guard: Any = None  # Inference mode has no setter. It lasts while a guard does.


def read() -> Modes:
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "autocast") or not hasattr(torch, "cuda"):
        return None
    torch.autocast_increment_nesting()
    return (
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")),
        (torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")),
        torch.is_autocast_cache_enabled(),
        torch.autocast_decrement_nesting(),
        None if (gpu := gpu_in_use(torch)) is None else torch._C._cuda_getCurrentStream(gpu),
    )


def switch(wanted: Modes) -> Modes:
    """Returns those that were in force."""
    global _guard
    if (former := read()) == wanted or former is None:
        return former
    torch = sys.modules["torch"]
    new = (False, True, (False, False), (torch.bfloat16, torch.float16), True, 0, None)
    inference, grad, casts, dtypes, caches, nesting, stream = wanted or new
    if stream is None and former[-1]:
        stream = (0, *former[-1][1:])
    if (inference, grad, casts, dtypes, caches, nesting, stream) == former:
        return former
    if inference != former[0]:
        if _guard:
            _guard.__exit__(None, None, None)
        _guard = torch._C._InferenceMode(inference)
        _guard.__enter__()
    torch.set_grad_enabled(grad)
    for device, is_enabled, dtype in zip(_DEVICES, casts, dtypes, strict=True):
        torch.set_autocast_enabled(device, is_enabled)
        torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(caches)
    for _ in range(abs(nesting - former[5])):
        (torch.autocast_increment_nesting if nesting > former[5] else torch.autocast_decrement_nesting)()
    torch.clear_autocast_cache()  # Another call may change the weights, or want another dtype.
    if stream != former[-1]:
        torch._C._cuda_setStream(stream_id=stream[0], device_index=stream[1], device_type=stream[2])
    return former
