"""One process's way of sending tasks to a crew of workers."""

from __future__ import annotations

import os
import queue
from collections.abc import Sequence
from typing import Any

from cump import _core
from cump._code.pickler import TaskPickler
from cump._errors import ShutDown
from cump._pool.futures import Inputs, TaskFuture, failure_of
from cump._transport.interrupts import is_interruption
from cump._transport.memory import with_room
from cump._transport.waiting import Notifier


class Caller:
    """`on_host` says of each worker whether it sees no GPU."""

    share: bool | None = None
    pickler = TaskPickler
    keeps_order = True  # Whether a call that waits for a future holds up later ones that any worker may take.
    refusal = "Pool not running"
    future_type: type[TaskFuture[Any]] = TaskFuture

    def __init__(self, pool: _core.Pool, mailboxes: Sequence[_core.Mailbox], on_host: Sequence[bool]) -> None:
        self.pool, self.mailboxes, self.on_host = pool, mailboxes, on_host
        self.pid = os.getpid()
        self.notifier = Notifier("cump-pool-callbacks", pool)
        self._own = self._unordered = pool.new_mailbox(_core.FOR_CALLER)
        self._inputs_seen = -1
        # A task that either kind of worker may take waits on the host, where both can reach it.
        self._device = _core.HOST if all(on_host) else _core.STAGED if any(on_host) else None

    def check_open(self) -> None:
        is_closed, has_ended, has_failed, *_ = self.pool.read(False)
        if has_failed:
            raise failure_of(self.pool, _core.ENDED, "the call") from None
        if is_closed or has_ended:
            raise ValueError(self.refusal) from None

    def new_feeder(self) -> _core.Mailbox:
        """Something to send tasks through, which keeps the pool open until it is told to STOP_FEEDING."""
        try:
            return self.pool.new_mailbox(_core.FOR_FEEDER)
        except ShutDown:
            self.check_open()
            raise

    def send(
        self,
        call: object,
        method: int = 0,
        flags: int = 0,
        index: int | None = None,
        feeder: _core.Mailbox | None = None,
        stream: _core.Handle | None = None,
    ) -> _core.Task:
        mailbox, device = None, self._device
        if index is not None:
            mailbox, device = self.mailboxes[index], _core.HOST if self.on_host[index] else None
        elif not (feeder or self.keeps_order):
            if (sent := Inputs.sent) != self._inputs_seen:  # A task may be held in the last mailbox.
                self._unordered, self._inputs_seen = self.pool.new_mailbox(_core.FOR_CALLER), sent
            feeder = self._unordered
        submit = (feeder or self._own).submit
        try:
            return with_room(submit, call, self.share, device, self.pickler, method, flags, mailbox, stream)
        except ShutDown:
            self.check_open()
            raise

    def submit(self, name: str, call: object, *route: Any) -> TaskFuture[Any]:
        """As `send`. It raises only if the workers take no task; any other error is the future's."""
        try:
            return self.future_type(self.send(call, *route), name, self.notifier)
        except Exception as error:
            if (
                isinstance(error, queue.Full)
                or isinstance(error.__context__, ShutDown)
                or is_interruption(error)
            ):
                raise
            return self.failed(name, error)

    def failed(self, name: str, error: BaseException) -> TaskFuture[Any]:
        future = self.future_type(None, name, self.notifier)
        future._fail(error)
        return future
