"""Taking a function apart for pickling by value, and putting it together again."""

from __future__ import annotations

import functools
import importlib
import marshal
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from cump._code.fingerprint import cell_values
from cump._code.namespaces import Namespace
from cump._code.script import names_used
from cump._compat import cpython

_READS_A_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_GLOBAL")
_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
    "__dict__",
)

# Where a rebuilt function finds its globals: a shared namespace, a module's name, or a private dictionary.
Home = Namespace | str | dict[str, Any]


class _Code(NamedTuple):
    marshalled: bytes
    globals_read: tuple[str, ...]
    names: frozenset[str]


def globals_read(function: FunctionType) -> dict[str, Any]:
    """The globals that a function, or one nested in it, may read."""
    values = function.__globals__
    return {name: values[name] for name in _code_of(function).globals_read if name in values}


def reduce(function: FunctionType, home: Home, shipped: object = ()) -> tuple[Any, ...]:
    """A reduce value for `function`. `shipped` unpickles as (name, value, fingerprint) for each global."""
    code = _code_of(function)
    cells = cell_values(function)
    packages = [*globals_read(function).values(), *cells.values()]
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    # Whatever may refer back to the function goes in the state, which is pickled once the function exists.
    state = (home, shipped, cells, attributes)
    source = cpython.fileless_source(function.__code__.co_filename)
    arguments = (code.marshalled, home, list(_submodules(packages, code.names)), source)
    return _make, arguments, state, None, None, _fill


def reduce_cached(wrapper: Any) -> tuple[Any, ...]:
    """A reduce value for a function under functools.lru_cache, which otherwise pickles by name."""
    return _make_cached, (wrapper.__wrapped__, wrapper.cache_parameters())


def _code_of(function: FunctionType) -> _Code:
    return _describe(function.__code__, function.__code__.co_filename)


@functools.lru_cache(maxsize=1024)
def _describe(code: CodeType, _filename: str) -> _Code:
    """`_filename` is part of the cache's key, since equal code objects may come from different files."""
    nested = list(_with_nested(code))
    read = sorted({name for part in nested for name in names_used(part, _READS_A_GLOBAL)})
    return _Code(marshal.dumps(code), tuple(read), frozenset(n for part in nested for n in part.co_names))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _submodules(values: Iterable[object], names: frozenset[str]) -> Iterator[ModuleType]:
    """The submodules that code may reach as attributes, as in `concurrent.futures`: each needs an import."""
    for package in values:
        if isinstance(package, ModuleType) and "__path__" in vars(package):
            for name in names:
                qualified = f"{package.__name__}.{name}"
                if (module := sys.modules.get(qualified)) and getattr(module, "__name__", "") == qualified:
                    yield module
                    yield from _submodules([module], names)


def _make(marshalled: bytes, home: Home, _submodules: object, source: Any) -> FunctionType:
    code = marshal.loads(marshalled)
    if source:
        cpython.add_source(code.co_filename, source)
    if isinstance(home, str):
        home = vars(importlib.import_module(home))
    values = home.values if isinstance(home, Namespace) else home
    return FunctionType(code, values, closure=tuple(CellType() for _ in code.co_freevars))


def _fill(function: FunctionType, state: tuple[Home, Any, dict[int, object], dict[str, Any]]) -> None:
    home, shipped, cells, attributes = state
    for name, value, fingerprint in shipped:
        if isinstance(home, Namespace):
            home.merge(name, value, fingerprint)
        else:
            function.__globals__[name] = value
    for position, cell in enumerate(function.__closure__ or ()):
        if position in cells:
            cell.cell_contents = cells[position]
    for name, value in attributes.items():
        setattr(function, name, value)


def _make_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
