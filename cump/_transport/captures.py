"""Tells the C core when the frameworks capture CUDA graphs, which its usual release fence would break."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

from cump import _core
from cump._imports import after_import

_JAX_PLUGINS = [f"jax_plugins.xla_cuda{version}" for version in range(11, 16)]
_PER_THREAD_STREAM = 2  # One handle, which means a different stream on each thread.


def _announce(kind: Any, begin: str, end: str, identify: Callable[[Any], Hashable]) -> None:
    """Wrap the two methods of a class that begin and end a capture."""
    begin_capture, end_capture = getattr(kind, begin), getattr(kind, end)
    under_way: dict[Hashable, None] = {}

    @functools.wraps(begin_capture)
    def announce_and_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (key := identify(self)) in under_way:
            return begin_capture(self, *args, **kwargs)
        _core.begin_capture()
        try:
            result = begin_capture(self, *args, **kwargs)
        except BaseException:
            _core.end_capture()
            raise
        under_way[key] = None
        return result

    @functools.wraps(end_capture)
    def end_and_announce(self: Any, *args: Any, **kwargs: Any) -> Any:
        key = identify(self)
        try:
            return end_capture(self, *args, **kwargs)
        finally:
            if under_way.pop(key, True) is None:
                _core.end_capture()

    setattr(kind, begin, announce_and_begin)
    setattr(kind, end, end_and_announce)


def _watch_torch(name: str, module: Any) -> None:
    _announce(getattr(module, name), "capture_begin", "capture_end", id)


def _identify_stream(stream: Any) -> Hashable:
    handle = int(stream.ptr)
    return handle, handle == _PER_THREAD_STREAM and threading.get_ident()


def _watch_cupy(module: Any) -> None:
    for kind in (module.Stream, module.ExternalStream):
        _announce(kind, "begin_capture", "end_capture", _identify_stream)


def install() -> None:
    """This can't wait for cump's first use of a GPU, since a capture may be open by then."""
    after_import("torch.cuda.graphs", functools.partial(_watch_torch, "CUDAGraph"))
    after_import("torch.accelerator.graphs", functools.partial(_watch_torch, "Graph"))
    after_import("cupy.cuda.stream", _watch_cupy)
    for name in _JAX_PLUGINS:  # XLA captures in C++, whenever it likes.
        after_import(name, lambda _: _core.expect_unseen_captures())
