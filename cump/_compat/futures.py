"""The private state of concurrent.futures.Future, which `wait` and `as_completed` read directly."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, _base
from typing import Any, TypeVar

_T = TypeVar("_T")


class _Shown:
    """What the standard library sees of a future. It changes only under `condition`."""

    def __init__(self) -> None:
        self.condition = threading.Condition()
        self.state = _base.PENDING
        self.waiters: list[Any] = []
        self.callbacks: list[Callable[[Any], object]] = []
        self.is_watched = False


class LazyFuture(Future[_T]):
    """A future whose truth lies elsewhere. It has no lock or list until somebody asks to hear of it."""

    _shown: _Shown | None = None

    def __init__(self) -> None:
        pass

    def _has_raised(self) -> bool:
        raise NotImplementedError

    def _watch(self) -> None:
        """Have `_finish` called once it is done."""
        raise NotImplementedError

    def _show(self) -> _Shown:
        shown: _Shown = self._shown or vars(self).setdefault("_shown", _Shown())
        if not shown.is_watched:
            if self.done():
                self._announce()
            else:
                self._watch()
            shown.is_watched = True
        return shown

    _condition = property(lambda self: self._show().condition)
    _state = property(lambda self: self._show().state)
    _waiters = property(lambda self: self._show().waiters)

    def _get_snapshot(self) -> tuple[bool, bool, _T | None, BaseException | None]:
        if not self.done() or self.cancelled():
            return self.done(), self.cancelled(), None, None
        error = self.exception()
        return True, False, self.result() if error is None else None, error

    def _announce(self) -> None:
        """Tell `wait` and `as_completed` that it is done."""
        if (shown := self._shown) is None or shown.state != _base.PENDING:
            return
        is_cancelled = self.cancelled()
        how = "add_cancelled" if is_cancelled else "add_exception" if self._has_raised() else "add_result"
        with shown.condition:
            if shown.state == _base.PENDING:
                shown.state = _base.CANCELLED_AND_NOTIFIED if is_cancelled else _base.FINISHED
                for waiter in shown.waiters:
                    getattr(waiter, how)(self)

    def _finish(self) -> None:
        self._announce()
        if shown := self._shown:
            with shown.condition:
                callbacks, shown.callbacks = shown.callbacks, []
            for callback in callbacks:
                self._call(callback)

    def _call(self, callback: Callable[[Any], object]) -> None:
        try:
            callback(self)
        except Exception:
            logging.getLogger("concurrent.futures").exception("a callback of %r raised", self)

    def add_done_callback(self, fn: Callable[[Future[_T]], object]) -> None:
        if not self.done():
            shown = self._show()
            with shown.condition:
                if shown.state == _base.PENDING:
                    shown.callbacks.append(fn)
                    return
        self._call(fn)
