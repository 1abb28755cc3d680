"""A task's outcome. It stays in the ledger, unopened, until somebody asks for it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import multiprocessing
import os
import threading
from collections.abc import Callable, Generator
from typing import Any, NoReturn, TypeVar

from cump import _core
from cump._code.pickler import Deferred
from cump._compat.futures import LazyFuture
from cump._errors import DomainError, Error, WorkerDied
from cump._process import output
from cump._process.death import Death
from cump._transport.interrupts import is_interruption
from cump._transport.memory import with_room
from cump._transport.waiting import Notifier, Waitable

_T = TypeVar("_T")


class TaskTimeout(WorkerDied, TimeoutError, multiprocessing.TimeoutError):
    """A task ran past its time limit, so its worker was killed."""


class PoolEnded(Error, RuntimeError):
    """The workers were ended before the task had finished."""


def died(text: str, death: Death, kind: type[WorkerDied] = WorkerDied) -> WorkerDied:
    error = kind(text)
    error.exitcode = death.exitcode
    error.__cause__ = death.error.unpack() if death.error else None
    return error


def failure_of(task: _core.Task | _core.Pool, state: int, name: str) -> BaseException:
    """The exception of a task that did not return, from what its worker or its pool's owner left with it."""
    if state == _core.CANCELLED:
        return concurrent.futures.CancelledError()
    if (left := task.open(None)) is None:
        return PoolEnded(f"the process that owned the workers has ended, so {name} is lost")
    if state in (_core.RAISED, _core.ENDED):
        error: BaseException = left.unpack() if state == _core.RAISED else left()
        return error
    worker, death, limit = left
    if state == _core.TIMED_OUT:
        return died(f"{name} ran past {limit}, so {worker} was killed", death, TaskTimeout)
    return died(f"while running {name}, {worker} {death}", death)


def result_of(task: _core.Task, name: str, device: int | None = None) -> Any:
    state = task.wait(None)
    output.drain()
    if state == _core.RETURNED:
        return with_room(task.open, device)
    raise failure_of(task, state, name)


class Inputs:
    device: int | None = None  # Where a worker wants the tensors of the futures among a task's arguments.
    sent = 0  # How many times this process has pickled an unfinished future.


def _input(task: _core.Task | None, name: str, outcome: Any) -> Any:
    if task:
        return result_of(task, name, Inputs.device)
    if outcome[1] is None:
        return outcome[0]
    raise outcome[1]


class TaskFuture(LazyFuture[_T], Waitable, Deferred):
    _outcome: tuple[Any, BaseException | None] = (None, None)  # Stands once `_task` is None.
    _end = 0  # The task's final state, once that is known.
    _is_input = False  # Of a call, which may still be on its way to the ledger.
    order = 0  # Among its pool's tasks, by when they finished.

    def __init__(self, task: _core.Task | None, name: str, notifier: Notifier) -> None:
        self._task, self._name, self._notifier = task, name, notifier
        self._opening = threading.RLock()

    def _fail(self, error: BaseException) -> None:
        self._outcome, self._end, self._task = (None, error), _core.RAISED, None

    def _await(self, timeout: float | None) -> int:
        task = self._task
        if task and not self._end:
            try:
                state = task.wait(timeout)
            except DomainError as error:
                self._fail(error)
            else:
                if state <= _core.RUNNING:
                    return state
                self.order, self._end = task.serial, state
        return self._end

    def _open(self, timeout: float | None) -> tuple[Any, BaseException | None]:
        if (state := self._await(timeout)) <= _core.RUNNING:
            raise concurrent.futures.TimeoutError
        if state == _core.CANCELLED:
            raise concurrent.futures.CancelledError
        with self._opening:
            if task := self._task:
                output.drain()
                try:
                    if state == _core.RETURNED:
                        self._outcome = with_room(task.open_copy if self._is_input else task.open, None), None
                    else:
                        self._outcome = None, failure_of(task, state, self._name)
                except Exception as error:
                    if is_interruption(error):
                        raise
                    self._outcome = None, error.with_traceback(error.__traceback__.tb_next)  # type: ignore[union-attr]
                self._task = None
        return self._outcome

    def result(self, timeout: float | None = None) -> _T:
        value: _T
        value, error = self._open(timeout)
        if error is None:
            return value
        try:
            raise error
        finally:
            del error, self  # The traceback holds this frame.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return self._open(timeout)[1]

    def done(self) -> bool:
        return self._await(0) > _core.RUNNING

    def running(self) -> bool:
        return self._await(0) == _core.RUNNING

    def cancelled(self) -> bool:
        return self._await(0) == _core.CANCELLED

    def cancel(self) -> bool:
        """Cancel the task unless it has started, and say whether it is cancelled."""
        return self._withdraw(_core.CANCEL)

    def _withdraw(self, command: int) -> bool:
        if (task := self._task) and not self._end and self._notifier.owner == os.getpid():
            with contextlib.suppress(DomainError):
                task.command(command)
            if self.cancelled():
                self._finish()
        return self.cancelled()

    def _has_raised(self) -> bool:
        return self._end != _core.RETURNED

    def _when_done(self, function: Callable[[], object]) -> None:
        """Call it on the pool's thread for callbacks, even if the task is done already."""

        def conclude() -> None:
            self._await(None)
            output.drain()
            function()

        try:
            self._notifier.add(self._task, conclude)
        except DomainError as error:
            if not self._end:
                self._fail(error)
            conclude()

    def _watch_as(self) -> tuple[_core.Task, int] | None:
        return (task, 0) if (task := self._task) and not self._end else None

    def __await__(self) -> Generator[Any, None, _T]:
        """Cancelling the wait cancels the task, if it has not started or is an actor's `async def`."""
        from cump._transport import aio

        try:
            yield from aio.give_way().__await__()
            while not self.done() and (task := self._task):
                yield from aio.until(task).__await__()
        except BaseException:
            self._withdraw(_core.CALL_OFF)
            raise
        return self.result()

    def _reduce_to_result(self) -> tuple[Any, ...]:
        with self._opening:
            task, self._is_input = self._task, True
        Inputs.sent += not self._end
        return _input, (task, self._name, None if task else self._outcome)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a future can be an argument of another call; to keep its value, use result()")

    def __repr__(self) -> str:
        state = "cancelled" if self.cancelled() else "finished" if self.done() else "pending"
        return f"<Future of {self._name}: {'running' if self.running() else state}>"
