"""One small adapter for each array framework, imported only when a value of that framework turns up.

An adapter restates an array as a `_core.Span` of bytes and a function that rebuilds the array around the span
that arrives. A span made from a pointer is copied; one from `_core.locate` or `lend` goes by reference.
"""

from __future__ import annotations

import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cump import _core


class Adapter(NamedTuple):
    types: tuple[type, ...]
    reduce: Callable[[Any, _core.Packer], Any]
    """As `__reduce__`, under the rule `packer.share`; NotImplemented leaves the value to pickle."""
    locate: Callable[[Any], _core.Span | None]
    """The value's bytes, if they are in cump's memory."""
    current_stream: Callable[[int], int] | None = None
    """The calling thread's stream on a GPU. torch has none here, because C asks it directly."""
    empty_cache: Callable[[], None] | None = None
    is_shared_in_place: Callable[[Any], bool] | None = None
    """Whether a value outside cump's memory travels by reference all the same."""


_BY_PACKAGE = {"numpy": "numpy", "torch": "torch", "cupy": "cupy", "jaxlib": "jax"}

_adapters: list[Adapter] = []


def register(adapter: Adapter) -> None:
    _adapters.append(adapter)
    _find_adapter.cache_clear()
    if adapter.current_stream:
        _core.use_other_streams(_current_streams)


def load(name: str) -> None:
    module = importlib.import_module(f"{__name__}.{name}")
    if name == "cupy":  # A reader on the host imports that adapter without CuPy, so it registers apart.
        module.install()


def load_torch_if_imported() -> None:
    if "torch" in sys.modules:
        load("torch")


@functools.lru_cache(maxsize=512)
def _find_adapter(kind: type) -> Adapter | None:
    for base in kind.__mro__:
        if name := _BY_PACKAGE.get(str(base.__module__).partition(".")[0]):
            load(name)
    return next((adapter for adapter in _adapters if issubclass(kind, adapter.types)), None)


adapter_for: Callable[[type], Adapter | None] = _find_adapter  # The cache's own type refuses a class.


def is_on_gpu(value: Any) -> bool:
    if not adapter_for(type(value)):
        return False
    return bool(value.is_cuda if hasattr(value, "is_cuda") else hasattr(value, "__cuda_array_interface__"))


def _current_streams(ordinal: int) -> list[int]:
    return [adapter.current_stream(ordinal) for adapter in _adapters if adapter.current_stream]


def empty_caches() -> None:
    for adapter in _adapters:
        if adapter.empty_cache:
            adapter.empty_cache()


_kept_streams: dict[int, object] = {}


@functools.cache
def _fences_streams() -> bool:
    return bool(_core.driver_info()["fence"] == "stream")


def keep_stream(stream: object, pointer: int) -> int:
    """The stream fence may use a stream's handle at any later time, so the stream must not be destroyed."""
    if _fences_streams():
        _kept_streams.setdefault(pointer, stream)
    return pointer


def extent(pointer: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The lowest address that a strided array touches, and how many bytes from there."""
    if 0 in shape:
        return pointer, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return pointer + sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches)) + itemsize


def goes_by_reference(span: _core.Span | None, share: bool | None) -> bool:
    return span is not None and (span.is_shared if share is None else share)


def as_reference(span: _core.Span | None, share: bool | None) -> _core.Span | None:
    """The span, if the rule sends it by reference, after which it is shared here too."""
    if span is None or not goes_by_reference(span, share):
        return None
    span.mark_shared()
    return span


class _Loan:
    """Keeps lent memory from its allocator. The core holds it until the last reader has let go."""

    __slots__ = ("__weakref__", "id", "owner")

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.id = 0


_loans: weakref.WeakValueDictionary[tuple[int, int], _Loan] = weakref.WeakValueDictionary()


def is_lent(pointer: int, nbytes: int) -> bool:
    return (pointer, nbytes) in _loans


def lend(owner: object, pointer: int, nbytes: int, device: int) -> _core.Span | None:
    """A span that shares `owner`'s GPU memory in place; None if the driver has no handle for it."""
    earlier = _loans.get((pointer, nbytes))
    loan = _Loan(owner)
    span = _core.lend(loan, pointer, nbytes, device, earlier.id if earlier else 0)
    if span is not None and not (earlier and earlier.id == span.id):
        loan.id = span.id
        _loans[pointer, nbytes] = loan
    return span
