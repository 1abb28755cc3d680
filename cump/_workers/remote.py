"""Exceptions that cross from a worker to its parent with their type and traceback."""

from __future__ import annotations

import builtins
import contextlib
import io
import pickle
import traceback
from typing import Any, NamedTuple

from cump._workers.pickler import ToParent


class RemoteTraceback(Exception):
    """Text from a worker, shown as the cause of the exception that is raised in its parent."""

    def __str__(self) -> str:
        return f"in a worker\n\n{self.args[0].rstrip()}"


class PackedError(NamedTuple):
    """An exception in several forms, from the most faithful to one that can always be rebuilt."""

    whole: bytes | None
    cls: bytes | None
    args: list[tuple[bytes | None, str]]  # For its built-in base's constructor: each pickled, and its repr.
    attributes: dict[str, tuple[bytes | None, str]]
    lineage: list[tuple[str, str]]  # The module and name of its class and of each base.
    message: str
    traceback: str

    def unpack(self) -> BaseException:
        """Rebuild the exception, with its traceback in the worker as its cause."""
        error = whole = _load(self.whole)
        # Pickle calls the class with `args`, which garbles the message of one that formats its own.
        if not isinstance(whole, BaseException) or _text(str, whole) != self.message:
            error = self._without_constructor()
            if isinstance(whole, BaseException) and _text(str, error) != self.message:
                error = whole
        assert isinstance(error, BaseException)
        BaseException.__setattr__(error, "__cause__", RemoteTraceback(self.traceback))
        return error

    def _without_constructor(self) -> BaseException:
        args = tuple(_load(*arg) for arg in self.args)
        try:
            cls = _load(self.cls)
            error: BaseException = _builtin_base(cls).__new__(cls, *args)
            _builtin_base(cls).__init__(error, *args)
        except Exception:
            error = self._stand_in()
        vars(error).update({name: _load(*value) for name, value in self.attributes.items()})
        return error

    def _stand_in(self) -> BaseException:
        """An exception of a new class that has the name, and the nearest built-in base, of the real one."""
        module, name = self.lineage[0]
        for base in (base for home, base in self.lineage if home == "builtins"):
            with contextlib.suppress(
                AttributeError, TypeError
            ):  # Some constructors want more than a message.
                error: BaseException = type(name, (getattr(builtins, base),), {"__module__": module})(
                    self.message
                )
                return error
        return Exception(self.message)


def pack(error: BaseException) -> PackedError:
    return PackedError(
        whole=_dump(error),
        cls=_dump(type(error)),
        args=[(_dump(arg), _text(repr, arg)) for arg in _builtin_base(type(error)).__reduce__(error)[1]],
        attributes={name: (_dump(value), _text(repr, value)) for name, value in vars(error).items()},
        lineage=[(cls.__module__, cls.__name__) for cls in type(error).__mro__],
        message=_text(str, error),
        traceback="".join(traceback.format_exception(error)),
    )


def _builtin_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ == "builtins")


def _dump(value: object) -> bytes | None:
    file = io.BytesIO()
    try:
        ToParent(file).dump(value)
    except Exception:
        return None
    return file.getvalue()


def _load(data: bytes | None, fallback: object = None) -> Any:
    try:
        return pickle.loads(data) if data else fallback
    except Exception:
        return fallback


def _text(convert: Any, value: object) -> str:
    try:
        return str(convert(value))
    except Exception:
        return f"<unprintable {type(value).__name__}>"
