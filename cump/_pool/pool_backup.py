"""A task as it was when submitted, for a retry.

Neither the caller nor the first attempt can change it. Its code, closures, globals and plain arguments are
pickled once. Its tensors and handles can't be, so they are set aside and sent to this same process, which
copies exactly those that a message would.
"""

from __future__ import annotations

import io
import pickle
import threading
from types import FunctionType
from typing import Any

from cump import _core
from cump._code.pickler import Call, ToWorker
from cump._compat import cpython
from cump._transport import frameworks
from cump._transport.memory import with_room
from cump._transport.pickling import Departing, MessagePickling


def _part(index: int) -> object:
    raise AssertionError("only a name in a pickle, which _Thawer replaces")


class _Freezer(ToWorker):
    share = None

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self.parts: list[object] = []

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        has_descriptor = kind in cpython.reducers and not callable(obj)  # A pipe, but not a bound method.
        if has_descriptor or frameworks.adapter_for(kind) or issubclass(kind, (_core.Handle, Departing)):
            self.parts.append(obj)
            return _part, (len(self.parts) - 1,)
        return super().reducer_override(obj)


class _Thawer(pickle.Unpickler):
    parts: list[object]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _part.__name__):
            return self.parts.__getitem__
        return super().find_class(module, name)


def _thaw(pickled: bytes, parts: list[object]) -> Any:
    thawer = _Thawer(io.BytesIO(pickled))
    thawer.parts = parts
    return thawer.load()


_kept = threading.local()


def _recall(index: int) -> object:
    return _kept.code[index]


class _KeepsCode(MessagePickling):
    """For a message to this same process, in which any function or class can stay as it is."""

    def reducer_override(self, obj: Any) -> Any:
        if obj is _recall or not isinstance(obj, (FunctionType, type)):
            return super().reducer_override(obj)
        _kept.code.append(obj)
        return _recall, (len(_kept.code) - 1,)


def _copy(parts: list[object], loopback: _core.Handle, tag: int) -> Any:
    _kept.code = []
    try:
        with_room(loopback.put, parts, None, None, None, _KeepsCode, tag, tag, None)
        _, copy, error = loopback.get(None, None, False, tag, None)
    finally:
        del _kept.code
    if error:
        raise error
    return copy


def freeze(call: object, loopback: _core.Handle, tag: int) -> object:
    """An object that unpickles, each time it is sent, as `call` is now."""
    file = io.BytesIO()
    freezer = _Freezer(file)
    freezer.dump(call)
    return Call(_thaw, file.getvalue(), freezer.parts and _copy(freezer.parts, loopback, tag))
