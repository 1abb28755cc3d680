"""A task as its pool remembers it."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from cump._errors import Error, WorkerDied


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
        self.backup: object = None  # Unpickles as the call, for a retry.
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

    def result(self, timeout: float | None = None) -> Any:
        # The base class takes an exception that is false, as one with a length of 0 is, for a result of None.
        if (error := self.exception(timeout)) is None:
            return super().result()
        try:
            raise error
        finally:
            del error, self  # The traceback holds this frame.

    def running(self) -> bool:
        return not self.done() and self._is_running()
