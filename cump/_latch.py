"""An event between threads. Unlike threading.Event and Thread.join, Ctrl-C can't leave it broken."""

from __future__ import annotations

import contextlib
import math
import queue
import time

_RECHECK = 1.0  # Seconds. A waiter may be interrupted before it has woken the next.


class Latch:
    def __init__(self) -> None:
        self._is_set = False
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self._is_set = True
        self._wake_one()

    def clear(self) -> None:
        self._is_set = False

    def _wake_one(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def wait(self, timeout: float | None = None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self._is_set:
            if not (left := deadline - time.monotonic()) > 0:
                return False
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=min(left, _RECHECK))
        self._wake_one()
        return True
