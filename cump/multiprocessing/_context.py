"""Contexts whose queues, events, pools and processes are cump's."""

from __future__ import annotations

import functools
import multiprocessing
from collections.abc import Callable, Iterable
from typing import Any

import cump
from cump._compat.processes import ContextBase, add_start_method
from cump._imports import after_import
from cump.multiprocessing import _method, _process, pool, queue


class Context(ContextBase):
    """The context of one start method. Locks, values, pipes and managers are inherited."""

    Process: type[_process.Process]

    def __init__(self, method: str) -> None:
        super().__init__(method)
        self.Process = _process.BY_METHOD[method]

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.get_start_method(),)

    def __repr__(self) -> str:
        return f"<cump.multiprocessing context for {self.get_start_method()!r}>"

    def get_context(self, method: str | None = None) -> Context:  # type: ignore[override]
        return self if method is None else _named(method)

    def get_all_start_methods(self) -> list[str]:
        """The start methods, with the default first."""
        return list(_method.ALL)

    def freeze_support(self) -> None:
        """In a frozen program's worker, run the worker and exit. Elsewhere, do nothing."""
        multiprocessing.freeze_support()  # The one that a freezer replaces.

    def Queue(self, maxsize: int = 0) -> queue.Queue:  # type: ignore[override]
        return queue.Queue(maxsize)

    def JoinableQueue(self, maxsize: int = 0) -> queue.JoinableQueue:  # type: ignore[override]
        return queue.JoinableQueue(maxsize)

    def SimpleQueue(self) -> queue.SimpleQueue:  # type: ignore[override]
        return queue.SimpleQueue()

    def Event(self) -> cump.Event:  # type: ignore[override]
        return cump.Event()

    def Pool(  # type: ignore[override]
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
    ) -> pool.Pool:
        context = None if self is default else self
        return pool.Pool(processes, initializer, initargs, maxtasksperchild, context)


class DefaultContext(Context):
    """The context behind the module's own functions, which follows `set_start_method`."""

    def __init__(self) -> None:
        self.Process = _process.Process

    def __reduce__(self) -> Any:
        return "default"

    def get_context(self, method: str | None = None) -> Context:  # type: ignore[override]
        return _named(_method.current() if method is None else method)

    def get_start_method(self, allow_none: bool = False) -> str | None:  # type: ignore[override]
        return _method.chosen if allow_none else _method.current()

    def set_start_method(self, method: str | None, force: bool = False) -> None:
        """Choose the start method, for the standard library too: a plain DataLoader follows that one."""
        if _method.chosen is not None and not force:
            raise RuntimeError("context has already been set")
        if method is not None or not force:
            method = self.get_context(method).get_start_method()
        multiprocessing.set_start_method(method, force=True)
        _method.chosen = method


_contexts = {method: Context(method) for method in _method.ALL}
_contexts[_method.NAME] = _contexts["spawn"]
default = DefaultContext()


def _named(method: str) -> Context:
    if method not in _contexts:
        raise ValueError(f"cannot find context for {method!r}")
    return _contexts[method]


def _list_own_name(module: Any) -> None:
    """A DataLoader accepts only a name that is listed, and before Python 3.14 the list is fixed."""
    listed = module.get_all_start_methods
    if _method.NAME not in listed():
        module.get_all_start_methods = functools.wraps(listed)(lambda: [*listed(), _method.NAME])


add_start_method(_method.NAME, _named(_method.NAME))
_list_own_name(multiprocessing)
after_import("torch.multiprocessing", _list_own_name)
