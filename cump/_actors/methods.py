"""What callers and replicas both know of an actor's class."""

from __future__ import annotations

import difflib
import inspect
import numbers
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from cump._process import settings
from cump._tasks.worker import Batching, Method

_F = TypeVar("_F", bound=Callable[..., Any])

_NAMES_SHOWN = 30
_SPREAD = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def batched(max_size: int, max_wait: float) -> Callable[[_F], _F]:
    """Let one run of an actor's method serve up to `max_size` calls, from any callers.

    Callers pass one item. The method gets a list for each argument, and returns a list with a result for each
    call; an exception in a call's place fails that call alone. A replica waits for a batch to fill until its
    first call is `max_wait` seconds old.
    """
    if callable(max_size):
        raise TypeError("batched takes two arguments: write @batched(max_size, max_wait)")
    if isinstance(max_wait, bool) or not isinstance(max_wait, numbers.Real) or not 0 <= float(max_wait) < 1e9:
        raise ValueError(f"max_wait must be a number of seconds, 0 or more, not {max_wait!r}")
    batching = (settings.positive("max_size", max_size), float(max_wait))

    def mark(method: _F) -> _F:
        function = getattr(method, "__func__", method)
        if _is_stream(function):
            raise TypeError(f"{function.__qualname__} is a generator, whose calls can't be batched")
        if any(parameter.kind in _SPREAD for parameter in inspect.signature(function).parameters.values()):
            raise TypeError(f"{function.__qualname__} must name its arguments to be batched: no * or **")
        vars(function)["_cump_batching"] = batching
        return method

    return mark


def _is_any(function: Any, *tests: Callable[[Any], bool]) -> bool:
    """It looks through decorators too."""
    return any(test(form) for test in tests for form in (function, inspect.unwrap(function)))


def _is_stream(function: Any) -> bool:
    return _is_any(function, inspect.isgeneratorfunction, inspect.isasyncgenfunction)


def methods_of(cls: type) -> dict[str, Method]:
    """The public ones and `__call__`, the class's own first."""
    methods: dict[str, Method] = {}
    module_call = getattr(sys.modules.get("torch.nn"), "Module", type).__call__  # It runs `forward`.
    for name in dict.fromkeys(name for base in cls.__mro__[:-1] for name in vars(base)):
        function = getattr(cls, name, None) if name == "__call__" or not name.startswith("_") else None
        declared_as = "forward" if function is module_call else name
        if callable(function) and not isinstance(function, type):
            function = getattr(cls, declared_as, function)
            batching = getattr(function, "_cump_batching", None)
            is_async = _is_any(function, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
            methods[name] = Method(
                name,
                len(methods) + 1,
                _is_stream(function),
                is_async,
                batching and Batching(*batching),
                declared_as,
            )
    return methods


def missing(label: str, name: str, methods: dict[str, Method]) -> AttributeError:
    names = list(methods)
    close = difflib.get_close_matches(name, names, 1)
    listed = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return AttributeError(f"{label} has no public method {name!r}.{guess} It has: {listed or 'none'}")
