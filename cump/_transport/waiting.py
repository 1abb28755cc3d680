"""Waiting for several things at once."""

from __future__ import annotations

import itertools
import math
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from cump import _core
from cump._errors import DomainError

_T = TypeVar("_T")

_LINGER = 1.0  # Seconds for which a notifier's thread waits for more to do.


class Waitable:
    """Something that a wait set can watch."""

    __slots__ = ()

    def _watch_as(self) -> tuple[Any, int] | None:
        """Its handle and the flags for a watch, or None if it is ready for good."""
        raise NotImplementedError


def _descriptor_of(thing: Any) -> int:
    if isinstance(thing, BaseProcess):
        return thing.sentinel
    if isinstance(thing, int) or hasattr(thing, "fileno"):
        return thing if isinstance(thing, int) else int(thing.fileno())
    raise TypeError(
        f"wait takes queues, subscriptions, events, processes, cump's futures and anything with fileno(), "
        f"not {thing!r}"
    )


def wait(objects: Iterable[_T], timeout: float | None = None) -> list[_T]:
    """Wait until some of `objects` are ready, and return those, in their order; none if the time runs out.

    A queue or subscription is ready when `get` would return or raise at once, an event when it is set, a
    process when it has ended, a future when it is done, and anything else when its `fileno()` is readable.
    Nothing is taken.
    """
    if isinstance(objects, Waitable):
        raise TypeError("wait takes a list of things to wait for: call wait([queue])")
    if timeout is not None and math.isnan(timeout):
        raise ValueError("timeout must not be NaN")
    things = list(objects)
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    ready: set[int] = set()
    descriptors: dict[int, list[int]] = {}
    watches: _core.WaitSet | None = None
    for position, thing in enumerate(things):
        if not isinstance(thing, Waitable):
            descriptors.setdefault(_descriptor_of(thing), []).append(position)
        elif watch := thing._watch_as():
            watches = watches or _core.WaitSet()
            watches.add(watch[0], watch[1] | _core.ONCE, position)
        else:
            ready.add(position)

    while True:
        left = 0.0 if ready else max(deadline - time.monotonic(), 0.0)
        if descriptors or not watches:
            numbers = [*descriptors, watches.fileno()] if watches else [*descriptors]
            for number in connection.wait(numbers, min(left, 86400)):
                ready.update(descriptors.get(number, ()))  # type: ignore[arg-type]
            left = 0.0
        while watches and (keys := watches.poll(left)):
            ready.update(keys)
            left = 0.0
        if ready or time.monotonic() >= deadline:
            return [things[position] for position in sorted(ready)]


_descriptors: weakref.WeakKeyDictionary[_core.Handle, _core.WaitSet] = weakref.WeakKeyDictionary()


def descriptor(handle: _core.Handle, flags: int) -> int:
    """A descriptor that is readable while the handle is ready, and is closed with it."""
    watches = _descriptors.get(handle)
    if watches is None:
        watches = _core.WaitSet()
        watches.add(handle, flags, 0)
        watches = _descriptors.setdefault(handle, watches)
    return watches.fileno()


os.register_at_fork(after_in_child=_descriptors.clear)


class Notifier:
    """Calls functions when handles are ready, on a thread that exists only while it is needed.

    Once `last` is ready, no more work is expected.
    """

    def __init__(self, name: str, last: _core.Pool) -> None:
        self._name = name
        self._last = last
        self._lock = threading.RLock()
        self._keys = itertools.count(1)
        self._functions: dict[int, Callable[[], object]] = {}
        self._watches: _core.WaitSet | None = None
        self._thread: threading.Thread | None = None

    def add(self, handle: _core.Task, function: Callable[[], object]) -> None:
        with self._lock:
            if not self._watches or not self._thread or not self._thread.is_alive():
                self._watches = self._watches or _core.WaitSet()
                self._watches.add(self._last, _core.ONCE, 0)
                self._thread = threading.Thread(
                    target=self._run, args=(self._watches,), name=self._name, daemon=True
                )
                self._thread.start()
            key = next(self._keys)
            try:
                self._functions[key] = function
                self._watches.add(handle, _core.ONCE, key)
            except BaseException:
                self._functions.pop(key, None)
                raise

    def _run(self, watches: _core.WaitSet) -> None:
        linger = _LINGER
        while True:
            try:
                keys = watches.poll(_LINGER if self._functions else linger)
            except DomainError:  # Each function meets the same error.
                keys, linger = list(self._functions), 0
            for key in keys:
                linger = linger if key else 0
                try:
                    self._functions.pop(key, int)()
                except BaseException:
                    traceback.print_exc()
            with self._lock:
                if not keys and not self._functions:
                    self._watches = None
                    return

    def join(self) -> None:
        """Wait for every function, after `last` is ready."""
        if (thread := self._thread) and thread.is_alive() and not self.is_calling:
            thread.join()

    @property
    def is_calling(self) -> bool:
        return threading.current_thread() is self._thread
