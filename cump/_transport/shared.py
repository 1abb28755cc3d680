"""Tensors that travel by reference."""

from __future__ import annotations

import contextlib
import math
import operator
import sys
from typing import Any, TypeVar

from cump import _core
from cump._errors import OutOfMemoryError
from cump._transport import devices, frameworks, memory

_T = TypeVar("_T")


def _adapter_of(tensor: object) -> frameworks.Adapter:
    if adapter := frameworks.adapter_for(type(tensor)):
        return adapter
    raise TypeError(f"expected a tensor or an array, not {type(tensor).__name__}")


def _parse_dtype(dtype: Any) -> Any:
    if isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ())):
        if str(dtype).startswith("torch.q"):
            raise TypeError(f"a quantized tensor can't be shared, so dtype can't be {dtype}")
        return dtype
    import numpy as np

    if dtype is not None and type(dtype).__module__ != "torch":
        with contextlib.suppress(TypeError):
            return np.dtype(dtype)
    raise TypeError(
        f"dtype must be a torch or NumPy dtype, not {dtype!r}; the shape is one argument, as in "
        "cump.empty((2, 3), torch.float32)"
    )


def empty(shape: Any, dtype: Any, device: Any = "cpu") -> Any:
    """An uninitialised tensor in shared memory: a Tensor for a torch dtype, an ndarray for a NumPy one."""
    try:
        sizes = tuple(map(operator.index, shape if hasattr(shape, "__len__") else (shape,)))
    except TypeError:
        raise TypeError(f"shape must be an integer or a sequence of integers, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must not be negative: {shape!r}")
    dtype, ordinal = _parse_dtype(dtype), devices.parse(device)
    kind = sys.modules["torch"].Tensor if type(dtype).__module__ == "torch" else sys.modules["numpy"].ndarray
    adapter = frameworks.adapter_for(kind)
    assert adapter and adapter.empty
    try:
        return adapter.empty(sizes, dtype, ordinal)
    except OutOfMemoryError as error:
        size = memory._mib(math.prod(sizes) * dtype.itemsize)
        raise OutOfMemoryError(
            f"a tensor of shape {sizes} and dtype {dtype} needs {size}, and {error}"
        ) from None


def share_(tensor_or_module: _T) -> _T:
    """Move a torch tensor, or a module's parameters and buffers, into shared memory in place."""
    value: Any = tensor_or_module
    torch = sys.modules.get("torch")
    if torch and isinstance(value, (torch.Tensor, torch.nn.Module)):
        adapter = frameworks.adapter_for(torch.Tensor)
        assert adapter and adapter.share
        is_tensor = isinstance(value, torch.Tensor)
        adapter.share([value] if is_tensor else [*value.parameters(), *value.buffers()])
    elif (adapter := frameworks.adapter_for(type(value))) and (
        span := frameworks.as_reference(adapter.locate(value), True)
    ):
        span.mark_shared()
    else:
        raise TypeError(
            f"share_ can move a torch tensor or module, not a {type(value).__name__}; "
            "make a shared array with cump.empty, and copy into it"
        )
    return tensor_or_module


def is_shared(tensor: Any) -> bool:
    """Whether `tensor` travels by reference when no `share` is given."""
    adapter = _adapter_of(tensor)
    if adapter.is_shared:
        return adapter.is_shared(tensor)
    return frameworks.goes_by_reference(adapter.locate(tensor), None)


def record_stream(tensor: Any, stream: Any) -> None:
    """Keep a received tensor's memory until the work queued on `stream` at its release has run.

    It is needed with CUMP_RELEASE_FENCE=stream, before driver 555, or in a context from cuCtxCreate.
    """
    span = _adapter_of(tensor).locate(tensor)
    pointer = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(pointer, int):
        raise TypeError(f"expected a torch or CuPy stream, or a stream's handle, not {stream!r}")
    if span is not None and (device := _device_of_stream(stream, span)) is not None:
        span.record_stream(device, frameworks.keep_stream(stream, pointer))
    elif getattr(tensor, "is_cuda", False) and hasattr(stream, "cuda_stream"):
        tensor.record_stream(stream)


def _device_of_stream(stream: Any, span: _core.Span) -> int | None:
    """A stream may be a peer's, or be uploading from the host. None where no GPU can be reading the span."""
    ordinal = getattr(stream, "device_index", getattr(stream, "device_id", -1))
    if ordinal >= 0 or span.device != _core.HOST:
        return int(ordinal) if ordinal >= 0 else span.device
    return (devices.current() or 0) if _core.has_driver() else None
