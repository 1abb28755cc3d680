"""multiprocessing.Pool's result objects, on top of futures."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import multiprocessing
import threading
import traceback
from collections.abc import Callable, Iterator
from time import monotonic
from types import GenericAlias
from typing import Any

from cump import _core
from cump._errors import Error
from cump._latch import Latch, start_thread
from cump._pool.crew import Crew
from cump._pool.futures import TaskFuture, failure_of
from cump._process import gpu

Callback = Callable[[Any], object] | None

_RECHECK = 0.1  # Seconds between a blocked imap's looks at whether the pool has closed or failed.


class AsyncResult:
    def __init__(self, futures: list[TaskFuture[Any]], callback: Callback, error_callback: Callback) -> None:
        self._futures = futures
        self._finished = 0  # The futures before this one are done.
        self._called_back = Latch() if callback or error_callback else None
        if self._called_back:
            # Never on this thread, which may hold a lock that the callback takes.
            start = functools.partial(self._call_back, self._called_back, callback, error_callback)
            futures[0]._when_done(start) if futures else start()

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def _await(self, timeout: float | None) -> bool:
        deadline = math.inf if timeout is None else monotonic() + timeout
        while (position := self._finished) < len(self._futures):
            if self._futures[position]._await(deadline - monotonic()) <= _core.RUNNING:
                return False
            self._finished = position + 1
        return True

    def _call_back(self, done: Latch, callback: Callback, error_callback: Callback) -> None:
        if not self._await(0):
            waiting = self._futures[min(self._finished, len(self._futures) - 1)]
            return waiting._when_done(lambda: self._call_back(done, callback, error_callback))
        try:
            if (error := self._error()) is not None and error_callback:
                error_callback(error)
            elif error is None and callback:
                callback(self._value())
        except Exception:
            traceback.print_exc()
        finally:
            done.set()

    def _error(self) -> BaseException | None:
        failed = [future for future in self._futures if future.exception() is not None]
        return min(failed, key=lambda future: future.order).exception() if failed else None

    def _value(self) -> Any:
        return self._futures[0].result()

    def _is_ready(self, timeout: float | None) -> bool:
        return self._called_back.wait(timeout) if self._called_back else self._await(timeout)

    def ready(self) -> bool:
        return self._is_ready(0)

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._error() is None

    def wait(self, timeout: float | None = None) -> None:
        self._is_ready(timeout)

    def get(self, timeout: float | None = None) -> Any:
        if not self._is_ready(timeout):
            raise multiprocessing.TimeoutError
        if self._error() is not None:
            raise self._error()  # type: ignore[misc]
        return self._value()


class MapResult(AsyncResult):
    """Ready once every chunk has ended, with the error of the first that failed, if any."""

    @property
    def _number_left(self) -> int:
        return sum(not future.done() for future in self._futures[self._finished :])

    def _value(self) -> Any:
        if "_values" not in vars(self):
            self._values = [value for future in self._futures for value in future.result()]
        return self._values


class Feed:
    """Sends an imap's input from a thread of its own, a window ahead of whoever sets the pace."""

    def __init__(self, crew: Crew, window: int, is_ordered: bool) -> None:
        self.crew, self._window, self._is_ordered = crew, window, is_ordered
        self.outcomes: collections.deque[TaskFuture[Any]] = collections.deque()  # In order of delivery.
        self.awaited: set[TaskFuture[Any]] = set()  # Those that will join them as they finish.
        self.news, self.room = Latch(), Latch()  # For the reader, and for the feeder.
        self.is_read = self.is_abandoned = self.is_over = False

    def _arrive(self, future: TaskFuture[Any]) -> None:
        self.outcomes.append(future)
        self.awaited.discard(future)
        self.news.set()

    def _await_reader(self) -> bool:
        """False if the workers set the pace: a closed pool's join() waits for all the input, read or not."""
        while len(self.outcomes) + len(self.awaited) >= self._window:
            is_closed, has_ended, *_ = self.crew.pool.read(False)
            if has_ended or self.is_abandoned or (is_closed and (self.crew.is_joining or not self.is_read)):
                return False
            self.room.wait(_RECHECK)
            self.room.clear()
        return True

    def run(self, futures: Iterator[TaskFuture[Any]], feeder: _core.Mailbox, setters: list[Any]) -> None:
        unpaced: collections.deque[TaskFuture[Any]] = collections.deque()
        try:
            for setter in setters:  # The input's tensors are being computed on the caller's streams.
                setter()
            for future in futures:
                if self._is_ordered:
                    self._arrive(future)
                else:
                    self.awaited.add(future)
                    future._when_done(functools.partial(self._arrive, future))
                if not self._await_reader():
                    unpaced.append(future)
                if len(unpaced) >= self._window:
                    unpaced.popleft()._await(None)
                if self.is_abandoned:
                    break
                del future
        except BaseException as error:
            self.fail(error)
        finally:
            self.is_over = True
            self.news.set()
            with contextlib.suppress(Error):
                feeder.command(_core.STOP_FEEDING)

    def fail(self, error: BaseException) -> None:
        if not self.is_over:
            self._arrive(self.crew.caller.failed("the input", error))
            self.is_over = True

    def first(self, deadline: float) -> TaskFuture[Any] | None:
        """The next chunk's future, or None at the end."""
        while True:
            self.news.clear()
            is_over, is_quiet = self.is_over and not self.awaited, not self.awaited
            if self.outcomes or is_over:
                return self.outcomes[0] if self.outcomes else None
            if not self.news.wait(min(_RECHECK, deadline - monotonic())):
                # The feeder can't report this while it waits for an input, such as a queue, that has stalled.
                if is_quiet and self.crew.pool.read(False)[1]:
                    self.fail(failure_of(self.crew.pool, _core.ENDED, "the rest of the input"))
                elif monotonic() >= deadline:
                    raise multiprocessing.TimeoutError from None


class IMapIterator:
    """Reads its input only a window ahead of its own reader, so the input may be endless."""

    def __init__(
        self, feed: Feed, futures: Iterator[TaskFuture[Any]], feeder: _core.Mailbox, bar: Any
    ) -> None:
        self._feed, self._bar = feed, bar
        self._values: collections.deque[Any] = collections.deque()
        self._lock = threading.RLock()
        arguments = (futures, feeder, gpu.stream_setters())
        start_thread(threading.Thread(target=feed.run, args=arguments, name="cump-pool-feeder", daemon=True))

    def __iter__(self) -> IMapIterator:
        return self

    def __del__(self) -> None:
        """An iterator that was read and then dropped was broken out of; one never read is run for effect."""
        self._feed.is_abandoned |= self._feed.is_read

    def next(self, timeout: float | None = None) -> Any:
        self._feed.is_read = True
        deadline = math.inf if timeout is None else monotonic() + timeout
        taken = []
        try:
            with self._lock:
                while not self._values:
                    self._refill(deadline)
                taken += [self._values[0]]
                del self._values[0]
                if self._bar is not None:
                    self._bar.update()
        except BaseException:
            self._values.extendleft(taken)  # After Ctrl-C, the loop can go on where it was.
            raise
        return taken[0]

    def _refill(self, deadline: float) -> None:
        feed = self._feed
        if (future := feed.first(deadline)) is None:
            if self._bar is not None:
                self._bar.close()
            raise StopIteration
        if future._await(deadline - monotonic()) <= _core.RUNNING:
            raise multiprocessing.TimeoutError
        values, error = future._open(None)
        self._values += values or ()
        del feed.outcomes[0]  # No call, and so no signal's handler, comes between these two.
        feed.room.set()
        if isinstance(error, StopIteration):
            raise RuntimeError("a task raised StopIteration") from error
        if error is not None:
            raise error

    __next__ = next


def run_chunk(function: Callable[..., Any], chunk: list[Any], is_starred: bool) -> list[Any]:
    return [function(*item) if is_starred else function(item) for item in chunk]


def chunks_of(items: Any, size: int) -> Iterator[list[Any]]:
    """If `items` raises, the items before that still come."""
    source = iter(items)
    while True:
        chunk: list[Any] = []
        try:
            chunk.extend(itertools.islice(source, size))
        finally:
            if chunk:
                yield chunk
        if len(chunk) < size:
            return


def progress_bar(is_wanted: bool, total: int | None) -> Any:
    if not is_wanted:
        return None
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError("progress=True needs tqdm: pip install tqdm") from None
    return tqdm(total=total)
