"""Waits on behalf of event loops. Each loop has one wait set, and watches its descriptor."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import itertools
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from cump import _core
from cump._errors import DomainError, OutOfMemoryError, ProducerDied
from cump._transport.memory import retry_with_room

_T = TypeVar("_T")

_TURN = 0.001  # Seconds for which calls that need not wait may keep the loop to themselves.
_RECHECK = 0.1  # Seconds after which a sender looks for room that nobody has announced.


class _Watcher:
    """Only its loop's reader keeps it, so it ends when the loop is closed."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.watches = _core.WaitSet()
        self.turn_ends = time.monotonic() + _TURN
        self._keys = itertools.count()
        self._waiters: dict[int, asyncio.Future[None]] = {}
        self._lines: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()
        self._descriptor = self.watches.fileno()
        loop.add_reader(self._descriptor, self._wake)

    def _wake(self) -> None:
        try:
            keys = self.watches.poll(0)
        except DomainError:  # Each waiter's next call meets the same error.
            keys = list(self._waiters)
            asyncio.get_running_loop().remove_reader(self._descriptor)
        for key in keys:
            self._resolve(key)

    def _resolve(self, key: int) -> None:
        if (waiter := self._waiters.get(key)) and not waiter.done():
            waiter.set_result(None)

    def line_for(self, purpose: object) -> asyncio.Lock:
        """Coroutines that want the same thing queue here, so that only the first is woken for it."""
        return self._lines.get(purpose) or self._lines.setdefault(purpose, asyncio.Lock())

    async def take_turns(self) -> None:
        await asyncio.sleep(0)
        self.turn_ends = time.monotonic() + _TURN

    async def until(self, handle: Any, flags: int, patience: float | None = None) -> None:
        loop = asyncio.get_running_loop()
        key = next(self._keys)
        watch = self.watches.add(handle, flags | _core.ONCE, key)
        waiter = self._waiters[key] = loop.create_future()
        timer = None if patience is None else loop.call_later(patience, self._resolve, key)
        try:
            await waiter
        finally:
            del self._waiters[key]
            self.turn_ends = time.monotonic() + _TURN
            if timer:
                timer.cancel()
            if timer or waiter.cancelled() or not waiter.done():
                with contextlib.suppress(DomainError):
                    self.watches.remove(watch)


_watchers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[_Watcher]]
_watchers = weakref.WeakKeyDictionary()


def _watcher() -> _Watcher:
    loop = asyncio.get_running_loop()
    watcher = reference() if (reference := _watchers.get(loop)) else None
    if watcher is None or watcher.watches.is_inherited:
        watcher = _Watcher(loop)
        _watchers[loop] = weakref.ref(watcher)
    return watcher


async def until(handle: Any, flags: int = 0) -> None:
    """Return once the handle is ready, or the domain is lost."""
    await _watcher().until(handle, flags)


async def get(handle: _core.Handle, flags: int, try_to_get: Callable[[], _T]) -> _T:
    watcher = _watcher()
    async with watcher.line_for(handle.id):
        if time.monotonic() > watcher.turn_ends:
            await watcher.take_turns()
        while True:
            try:
                return try_to_get()
            except ProducerDied:
                raise
            except queue.Empty:
                pass
            await watcher.until(handle, flags)


def _fill(parcel: _core.Parcel) -> bool | None:
    try:
        return parcel.fill()
    except OutOfMemoryError:
        return retry_with_room(parcel.fill)


def _fill_aside(parcel: _core.Parcel) -> asyncio.Future[bool | None]:
    """Not on the loop's executor, all of whose threads may be waiting for this very message."""
    filled: concurrent.futures.Future[bool | None] = concurrent.futures.Future()

    def fill() -> None:
        if filled.set_running_or_notify_cancel():
            try:
                filled.set_result(_fill(parcel))
            except BaseException as error:
                filled.set_exception(error)

    threading.Thread(target=fill, name="cump-aput").start()
    return asyncio.wrap_future(filled)


async def put(handle: _core.Handle, pack: Callable[[], _core.Parcel | None]) -> None:
    """A message is published here on the loop, with no await after that, so a cancelled put sends nothing."""
    watcher = _watcher()
    async with watcher.line_for(-handle.id):
        if time.monotonic() > watcher.turn_ends:
            await watcher.take_turns()
        parcel = pack()
        try:
            while parcel:
                is_filled = await _fill_aside(parcel) if parcel.is_slow else _fill(parcel)
                if is_filled:
                    return parcel.publish()
                if is_filled is None:
                    parcel = pack()
                else:
                    await watcher.until(parcel, 0, _RECHECK)
        finally:
            if parcel:
                parcel.abandon()
