"""A task as its pool remembers it."""

from __future__ import annotations

import multiprocessing
import threading
from collections.abc import Callable
from concurrent.futures import Future
from types import FunctionType
from typing import Any

from cump import _core
from cump._errors import Error, WorkerDied
from cump._pickling import MessagePickling


class TaskTimeout(WorkerDied, TimeoutError, multiprocessing.TimeoutError):
    """A task ran for longer than its pool's task_timeout, so its worker was killed."""


class PoolEnded(Error, RuntimeError):
    """The pool was terminated before the task had finished."""


class Task:
    __slots__ = ("backup", "error", "function", "future", "lane", "owner", "retries_left", "tag")

    def __init__(self, tag: int, lane: int, function: object, owner: object) -> None:
        self.tag = tag
        self.lane = lane
        self.function = function
        self.owner = owner  # The Pool, which must not be collected while it has work.
        self.future: Future[Any] | None = None  # None if the caller waits for the reply itself.
        self.error: BaseException | None = None  # For such a caller, what came instead of a reply.
        self.backup: tuple[Any, ...] | None = None
        self.retries_left = 0

    def __str__(self) -> str:
        return f"task {getattr(self.function, '__qualname__', None) or repr(self.function)[:200]}"


class TaskFuture(Future[Any]):
    """The ledger knows whether a worker has taken the task, so these two ask it."""

    def __init__(self, withdraw: Callable[[], bool], is_running: Callable[[], bool]) -> None:
        super().__init__()
        self._withdraw = withdraw
        self._is_running = is_running

    def cancel(self) -> bool:
        if self.done() or not self._withdraw():
            return self.cancelled()
        super().cancel()
        self.set_running_or_notify_cancel()
        return True

    def running(self) -> bool:
        return not self.done() and self._is_running()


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


def snapshot(call: tuple[Any, ...], loopback: _core.Handle, tag: int) -> Any:
    """A copy for a retry, safe from the caller's later writes and from those of the first attempt."""
    _kept.code = []
    try:
        loopback.put(call, None, None, None, _KeepsCode, tag, tag, None)
        _, copy, error = loopback.get(None, None, False, tag, None)
    finally:
        del _kept.code
    if error:
        raise error
    return copy
