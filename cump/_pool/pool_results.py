"""multiprocessing.Pool's result objects, on top of futures."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import multiprocessing
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from time import monotonic
from types import GenericAlias
from typing import Any

from cump._pool.pool_dispatch import Dispatcher
from cump._process import gpu

Callback = Callable[[Any], object] | None

_RECHECK = 0.1  # Seconds between a blocked imap's looks at whether the pool has closed or failed.


def run_chunk(function: Callable[..., Any], chunk: Iterable[Any], is_starred: bool) -> list[Any]:
    return [function(*item) if is_starred else function(item) for item in chunk]


def chunks_of(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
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


class AsyncResult:
    def __init__(self, callback: Callback, error_callback: Callback) -> None:
        self._callbacks = (callback, error_callback)
        self._done = threading.Event()
        self._value: Any = None
        self._error: BaseException | None = None

    def __class_getitem__(cls, item: Any) -> GenericAlias:
        return GenericAlias(cls, item)

    def _resolve(self, value: Any, error: BaseException | None) -> None:
        self._value, self._error = value, error
        try:
            if callback := self._callbacks[error is not None]:
                callback(value if error is None else error)
        except Exception:
            traceback.print_exc()
        finally:
            self._callbacks = (None, None)
            self._done.set()

    def _follow(self, future: Future[Any]) -> None:
        error = future.exception()
        self._resolve(future.result() if error is None else None, error)

    def ready(self) -> bool:
        return self._done.is_set()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._error is None

    def wait(self, timeout: float | None = None) -> None:
        self._done.wait(timeout)

    def get(self, timeout: float | None = None) -> Any:
        if not self._done.wait(timeout):
            raise multiprocessing.TimeoutError
        if self._error is not None:
            raise self._error
        return self._value


class MapResult(AsyncResult):
    """Ready once every chunk has ended, with the error of the first that failed, if any."""

    def __init__(self, chunk_count: int, bar: Any, callback: Callback, error_callback: Callback) -> None:
        super().__init__(callback, error_callback)
        self._chunks: list[list[Any]] = [[]] * chunk_count
        self._number_left = chunk_count
        self._first_error: BaseException | None = None
        self._bar = bar
        self._lock = threading.Lock()
        if chunk_count == 0:
            self._conclude()

    def _follow_chunk(self, index: int, size: int, future: Future[Any]) -> None:
        with self._lock:
            if (error := future.exception()) is None:
                self._chunks[index] = future.result()
            elif self._first_error is None:
                self._first_error = error
            if self._bar is not None:
                self._bar.update(size)
            self._number_left -= 1
            is_last = self._number_left == 0
        if is_last:
            self._conclude()

    def _conclude(self) -> None:
        if self._bar is not None:
            self._bar.close()
        values = list(itertools.chain.from_iterable(self._chunks)) if self._first_error is None else None
        self._chunks = []
        self._resolve(values, self._first_error)


class _Stream:
    """What an imap's feeder thread and its iterator share."""

    def __init__(self, window: int, is_ordered: bool) -> None:
        self.changed = threading.Condition()
        self.outcomes: collections.deque[Future[Any]] = collections.deque()  # In the order of delivery.
        self.undelivered = 0
        self.is_fed = False
        self.is_abandoned = False
        self._window = window
        self._is_ordered = is_ordered

    def _add(self, future: Future[Any]) -> None:
        with self.changed:
            self.undelivered += 1
            if self._is_ordered:
                self.outcomes.append(future)
        future.add_done_callback(self._announce)

    def _announce(self, future: Future[Any]) -> None:
        with self.changed:
            if not self._is_ordered:
                self.outcomes.append(future)
            self.changed.notify_all()

    def abandon(self) -> None:
        self.is_abandoned = True

    def _await_room(self, dispatcher: Dispatcher) -> None:
        # Once the pool is closed, its join() waits for the whole input, whether or not anyone is reading.
        with self.changed:
            while self.undelivered >= self._window and not (
                dispatcher.is_closed or dispatcher.failure or self.is_abandoned
            ):
                self.changed.wait(_RECHECK)

    def feed(
        self, dispatcher: Dispatcher, chunks: Iterator[list[Any]], submit: Callable[[list[Any]], Future[Any]]
    ) -> None:
        try:
            for chunk in chunks:
                self._add(submit(chunk))
                self._await_room(dispatcher)
                if self.is_abandoned:
                    break
        except BaseException as error:
            self._end(dispatcher.failure or error)
        else:
            self._end(None)

    def _end(self, error: BaseException | None) -> None:
        with self.changed:
            if error is not None and not self.is_fed:
                failed: Future[Any] = Future()
                failed.set_exception(error)
                self._add(failed)
            self.is_fed = True
            self.changed.notify_all()

    def take(self, dispatcher: Dispatcher, timeout: float | None) -> Future[Any] | None:
        """The next chunk's finished future, or None at the end."""
        deadline = math.inf if timeout is None else monotonic() + timeout
        with self.changed:
            while not self.changed.wait_for(self._has_news, min(_RECHECK, deadline - monotonic())):
                # The feeder can't report this while it waits for an input, such as a queue, that has stalled.
                if dispatcher.failure and not self.undelivered:
                    self._end(dispatcher.failure)
                elif monotonic() >= deadline:
                    raise multiprocessing.TimeoutError
            if not self.outcomes:
                return None
            self.undelivered -= 1
            self.changed.notify_all()
            return self.outcomes.popleft()

    def _has_news(self) -> bool:
        return self.outcomes[0].done() if self.outcomes else self.is_fed and not self.undelivered


def _on_streams(setters: list[Callable[[], object]], chunks: Iterator[list[Any]]) -> Iterator[list[Any]]:
    """The feeder must copy the input's tensors on the caller's streams, where they are being computed."""
    for setter in setters:
        setter()
    yield from chunks


class IMapIterator:
    """Reads its input only a window ahead of its own reader, so the input may be endless."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        chunks: Iterator[list[Any]],
        submit: Callable[[list[Any]], Future[Any]],
        *,
        window: int,
        is_ordered: bool,
        bar: Any,
    ) -> None:
        stream = self._stream = _Stream(window, is_ordered)
        self._values: collections.deque[Any] = collections.deque()
        self._dispatcher = dispatcher
        self._bar = bar
        self._on_drop: weakref.finalize[[], IMapIterator] | None = None
        chunks = _on_streams(gpu.stream_setters(), chunks)
        feeding = contextlib.ExitStack()
        feeding.enter_context(dispatcher.feeding())

        def feed() -> None:
            with feeding:
                stream.feed(dispatcher, chunks, submit)

        threading.Thread(target=feed, name="cump-pool-feeder", daemon=True).start()

    def __iter__(self) -> IMapIterator:
        return self

    def next(self, timeout: float | None = None) -> Any:
        # An iterator that is read and then dropped was broken out of; one never read is run for its effects.
        self._on_drop = self._on_drop or weakref.finalize(self, self._stream.abandon)
        while not self._values:
            future = self._stream.take(self._dispatcher, timeout)
            if future is None:
                if self._bar is not None:
                    self._bar.close()
                raise StopIteration
            if isinstance(error := future.exception(), StopIteration):
                raise RuntimeError("a task raised StopIteration") from error
            self._values.extend(future.result())
        if self._bar is not None:
            self._bar.update()
        return self._values.popleft()

    __next__ = next
