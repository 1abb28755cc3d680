"""JAX arrays.

JAX keeps its streams to itself and may donate a buffer at any time, so it never shares memory with cump: each
side waits for a private copy. An array is immutable, so it is always a snapshot.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cump import _core
from cump._compat.jax_arrays import ConcreteArray
from cump._transport import frameworks

_DLPACK_CUDA = 2


class _Exporter:
    def __init__(self, span: _core.Span) -> None:
        self._span = span

    def __dlpack__(self, **options: object) -> object:
        return self._span.dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._span.device


def _host_device() -> Any:
    """None, which is the default device, where JAX_PLATFORMS leaves the CPU out."""
    try:
        return jax.devices("cpu")[0]
    except RuntimeError:
        return None


def _rebuild(span: _core.Span, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(f"a JAX array of {dtype} needs jax_enable_x64 in this process too")
    if span.device == _core.HOST:
        return jax.device_put(np.ndarray(shape, dtype, span).copy(), _host_device())
    raw = jnp.array(jnp.from_dlpack(_Exporter(span)), copy=True).block_until_ready()
    return raw.view(dtype).reshape(shape)


def _is_plain(array: Any) -> bool:
    """What is not is left to JAX's own pickling, through the host."""
    is_whole_bytes = not any(mark in array.dtype.name for mark in ("int2", "int4", "float4", "float6"))
    return bool(len(array.devices()) == 1 and array.size and not array.weak_type and is_whole_bytes)


def _reduce(array: Any, packer: _core.Packer) -> Any:
    if not _is_plain(array):
        return NotImplemented
    (device,) = array.devices()
    if device.platform == "cpu":
        host = np.ascontiguousarray(array)
        span = _core.Span((array, host), host.ctypes.data, host.nbytes, _core.HOST)
    elif array.__dlpack_device__()[0] == _DLPACK_CUDA:
        flat = jnp.array(array.reshape(-1), copy=True).block_until_ready()
        span = _core.Span(flat, flat.unsafe_buffer_pointer(), flat.nbytes, device.local_hardware_id)
    else:
        return NotImplemented
    span.copied_out = True
    return _rebuild, (span, array.dtype, array.shape)


frameworks.register(frameworks.Adapter((ConcreteArray,), _reduce, lambda array: None))
