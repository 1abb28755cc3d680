"""Sends a pool's tasks, and resolves each exactly once.

    caller ── tasks ──▶ worker ── replies ──▶ collector thread ──▶ future
       ▲                  │ └──── awaited replies ──────────────▶ caller of apply, with no thread between
       └── retry ── supervisor thread ◀── the worker's end, and its desk

Whoever removes a task from `_pending` resolves it. The ledger fills a worker's desk in the transaction that
gives it a task and clears it in the one that publishes the reply, so after a death the desk names exactly the
task that has no reply.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn, cast

from cump import _core
from cump._code.pickler import TaskPickler
from cump._errors import DomainError, Error, ShutDown, WorkerDied
from cump._pool import pool_backup, pool_task
from cump._pool.pool_task import Task, TaskFuture
from cump._pool.pool_worker import AWAITED, Lines
from cump._process import output
from cump._transport import domain
from cump._transport.memory import with_room

_RECHECK = 0.25  # Seconds after which a waiting caller looks for an error that could not be sent to it.


class _Ended:
    """Takes the place of a finished pool's queues."""

    def __getattr__(self, name: str) -> NoReturn:
        raise DomainError("the pool has ended")


_ENDED = cast(_core.Handle, _Ended())


def _new_line() -> _core.Handle:
    return _core.new_queue(0, 0, _core.TOMBSTONES, b"", b"", "")


class Dispatcher:
    def __init__(self, on_host: Sequence[bool], share: bool | None, retries: int) -> None:
        domain.ensure()
        self.lines = Lines(_new_line(), _new_line(), _new_line())
        self.desks: dict[int, _core.Handle] = {}  # By lane; the supervisor keeps it.
        self._loopback = _new_line() if retries else None
        self.pickler = TaskPickler
        self._share = share
        self._retries = retries
        # By lane. A task that either kind of worker may take waits on the host, where both can reach it.
        for_anyone = _core.HOST if all(on_host) else _core.STAGED if any(on_host) else None
        self._devices = [for_anyone, *(_core.HOST if is_on_host else None for is_on_host in on_host)]
        self._tags = itertools.count(2, 2)

        self._lock = threading.RLock()
        self._pending: dict[int, Task] = {}
        self._feeders = 0  # Callers that may still send, even after close().
        self.is_closed = False
        self.failure: BaseException | None = None  # Once set, it is the outcome of every task.
        self.collector = threading.Thread(target=self._collect, name="cump-pool-collector", daemon=True)

    def check_open(self) -> None:
        if isinstance(self.failure, pool_task.PoolEnded) or (self.is_closed and not self.failure):
            raise ValueError("Pool not running")
        if self.failure:
            raise self.failure.with_traceback(None)

    @contextlib.contextmanager
    def feeding(self) -> Iterator[None]:
        """Keeps the pool taking this caller's tasks until it has sent them all."""
        with self._lock:
            self.check_open()
            self._feeders += 1
        try:
            yield
        finally:
            with self._lock:
                self._feeders -= 1
            self._dismiss_if_done()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
        self._dismiss_if_done()

    @property
    def is_idle(self) -> bool:
        with self._lock:
            return not self._pending and not self._feeders

    @property
    def is_done(self) -> bool:
        return self.is_closed and self.is_idle

    def _dismiss_if_done(self) -> None:
        if self.is_done:
            with contextlib.suppress(DomainError):
                self.lines.tasks.command(_core.SHUT_DOWN)

    def _put(self, task: Task, call: object) -> None:
        device = self._devices[task.lane]
        with_room(
            self.lines.tasks.put, call, None, self._share, device, self.pickler, task.lane, task.tag, None
        )

    def _send(self, task: Task, call: tuple[Any, ...], is_fed: bool) -> None:
        """Raises only if the pool takes no tasks. Any other error is the task's outcome."""
        with self._lock:
            if self.failure or (self.is_closed and not is_fed):
                self.check_open()
            self._pending[task.tag] = task
        try:
            if self._loopback:
                task.backup = pool_backup.freeze(call, self._loopback, task.tag)
                task.retries_left = self._retries
            self._put(task, task.backup or call)
        except BaseException as error:
            self.fail(task.tag, self.failure or error)
            if not isinstance(error, Exception):
                raise

    def submit(
        self,
        owner: object,
        call: tuple[Any, ...],
        *,
        lane: int = 0,
        named: object = None,
        is_fed: bool = False,
    ) -> Future[Any]:
        task = Task(next(self._tags), lane, named or call[0], owner)
        future = TaskFuture(
            functools.partial(self._withdraw, task.tag), functools.partial(self._is_taken, task.tag)
        )
        task.future = future
        self._send(task, call, is_fed)
        return future

    def call(self, owner: object, call: tuple[Any, ...]) -> Any:
        task = Task(next(self._tags) | AWAITED, 0, call[0], owner)
        self._send(task, call, False)
        try:
            reply = self._await(task)
        except BaseException:  # Ctrl-C
            task.retries_left = 0
            if task.tag in self._pending and not self._withdraw(task.tag):
                threading.Thread(target=self._forget, args=(task.tag,), daemon=True).start()
            raise
        output.drain()
        if reply is None:
            try:
                raise task.error or AssertionError
            finally:
                task.error = None
        if len(reply) == 1:
            return reply[0]
        raise reply[1].unpack()

    def _await(self, task: Task) -> Any:
        """The worker's reply, or None once the task has an error instead."""
        error: BaseException | None
        while not task.error:
            try:
                _, reply, error = self.lines.awaited_replies.get(_RECHECK, None, False, task.tag, None)
            except queue.Empty:
                continue
            except Error as raised:
                reply, error = None, self.failure or raised
            if reply:
                self._take(task.tag)
                return reply
            if error:
                self._take(task.tag)
                task.error = task.error or error
            elif reply is None:
                self._lose_reply(task.tag)
        with contextlib.suppress(Error):
            self.lines.awaited_replies.withdraw(task.tag)  # The message that was meant to wake this caller.
        return None

    def _forget(self, tag: int) -> None:
        """See off a task whose caller has left, perhaps with its reply, or the pool would never be done."""
        with contextlib.suppress(Error):
            while self._is_taken(tag):
                time.sleep(_RECHECK)
            self.lines.awaited_replies.withdraw(tag)
        self._take(tag)

    def _take(self, tag: int) -> Task | None:
        task = self._pending.pop(tag, None)
        if self.is_closed:
            self._dismiss_if_done()
        return task

    def _withdraw(self, tag: int) -> bool:
        with contextlib.suppress(DomainError):
            return self.lines.tasks.withdraw(tag) and self._take(tag) is not None
        return False

    def _is_taken(self, tag: int) -> bool:
        return any(desk.read()[0] == tag for desk in list(self.desks.values()))

    def fail(self, tag: int, error: BaseException) -> None:
        task = self._take(tag)
        if task and task.future:
            task.future.set_exception(error)
        elif task:
            task.error = error
            with contextlib.suppress(Error, OSError):  # Only to wake the caller early.
                self.lines.awaited_replies.put((), None, None, None, None, tag, tag, None)

    def describe(self, tag: int) -> str:
        return str(self._pending.get(tag) or "a task")

    def retry_or_fail(self, tag: int, error: WorkerDied) -> None:
        task = self._pending.get(tag)
        if not task or not task.backup or not task.retries_left or self.failure:
            return self.fail(tag, self.failure or error)
        task.retries_left -= 1
        try:
            self._put(task, task.backup)
        except Exception as raised:
            self.fail(tag, raised)

    def _lose_reply(self, tag: int) -> None:
        problem = "ended, or its CUDA context failed, before its GPU had copied the result"
        self.retry_or_fail(tag, WorkerDied(f"the worker that ran {self.describe(tag)} {problem}"))

    def _collect_one(self) -> None:
        tag, reply, error = self.lines.replies.get(None, None, False, 0, None)
        output.drain()
        if error:
            self.fail(tag, error)
        elif reply is None:
            self._lose_reply(tag)
        elif len(reply) == 2:
            self.fail(tag, reply[1].unpack())
        elif (task := self._take(tag)) and task.future:
            task.future.set_result(reply[0])

    def _collect(self) -> None:
        try:
            while True:
                self._collect_one()
        except ShutDown:
            pass
        except BaseException as error:  # The keeper has died, or a callback has raised SystemExit.
            self.refuse(error)
            self.fail_all()

    def refuse(self, failure: BaseException) -> None:
        """Take no more tasks. The first reason stands."""
        with self._lock:
            self.failure = self.failure or failure

    def fail_all(self) -> None:
        while self._pending and self.failure:
            for tag in list(self._pending):
                self.fail(tag, self.failure)

    def finish(self) -> None:
        """With every worker gone: deliver the replies that are left, and fail the tasks that have none."""
        self.refuse(pool_task.PoolEnded("the pool has ended"))
        with contextlib.suppress(DomainError):
            self.lines.tasks.command(_core.SHUT_DOWN)
            self.lines.replies.command(_core.SHUT_DOWN)
        if self.collector.ident:
            self.collector.join()
        self.fail_all()
        self.desks.clear()
        self._loopback = self._loopback and _ENDED
        self.lines = Lines(_ENDED, _ENDED, _ENDED)  # Frees the arguments of tasks that never ran.
