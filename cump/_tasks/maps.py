"""Maps: a task for each chunk of the input, and multiprocessing.Pool's objects for their results."""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import itertools
import math
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from cump import _core
from cump._errors import DomainError
from cump._latch import Latch, Lock
from cump._tasks.caller import Call, Caller
from cump._tasks.failures import Failure
from cump._tasks.future import Future
from cump._transport.pickling import Chunk

_T = TypeVar("_T")
Callback = Callable[[Any], object] | None

_INPUT_OVER, _POOL_OVER = 0, 1  # Keys of watches. Those of chunks follow.


class Functions:
    """The object in a pool's worker."""

    def __init__(self, start: tuple[tuple[Any, ...], Callable[..., object] | None]) -> None:
        args, initializer = start
        if initializer:
            initializer(*args)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is tuple:
            module, name = function
            function = getattr(sys.modules.get(module) or importlib.import_module(module), name)
        return function(*args, **kwargs)


def name_of(function: Any) -> str:
    """What errors call its task. Never its repr, which for a partial or a module would print tensors."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__qualname__", None)
    return f"task {name if isinstance(name, str) else type(function).__qualname__}"


def _run_chunk(function: Callable[..., Any], chunk: list[Any], is_starred: bool) -> list[Any]:
    return Chunk([function(*item) if is_starred else function(item) for item in chunk])


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def cancel(chunks: Sequence[Future[Any]]) -> None:
    """After Ctrl-C, nobody else could read or cancel the chunks that have yet to start."""
    for chunk in reversed(chunks):
        chunk.cancel()


class AsyncResult(Generic[_T]):
    """As multiprocessing's. With a callback, it is ready once that has run."""

    _called_back: Latch | None = None
    _finished = 0  # The futures before this one are done.

    def __init__(self, futures: list[Future[Any]], callback: Callback, error_callback: Callback) -> None:
        self._futures = futures
        if callback or error_callback:
            self._callback, self._error_callback, self._called_back = callback, error_callback, Latch()
            if futures:  # Never on this thread, which may hold a lock that the callback takes.
                futures[0]._when_done(self._call_back)
            else:
                self._call_back()

    def _first_unfinished(self, timeout: float | None) -> Future[Any] | None:
        deadline = _deadline(timeout)
        while (position := self._finished) < len(self._futures):
            future = self._futures[position]
            if future._await(timeout and deadline - time.monotonic()) <= _core.RUNNING:
                return future
            self._finished = position + 1
        return None

    def _error(self) -> BaseException | None:
        return self._futures[0].exception()

    def _value(self) -> Any:
        return self._futures[0].result()

    def _call_back(self) -> None:
        if future := self._first_unfinished(0):
            return future._when_done(self._call_back)
        assert self._called_back
        try:
            if (error := self._error()) is not None and self._error_callback:
                self._error_callback(error)
            elif error is None and self._callback:
                self._callback(self._value())
        except Exception:
            traceback.print_exc()
        finally:
            self._called_back.set()

    def _is_ready(self, timeout: float | None) -> bool:
        return self._called_back.wait(timeout) if self._called_back else not self._first_unfinished(timeout)

    def ready(self) -> bool:
        return self._is_ready(0)

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._error() is None

    def wait(self, timeout: float | None = None) -> None:
        self._is_ready(timeout)

    def get(self, timeout: float | None = None) -> _T:
        if not self._is_ready(timeout):
            raise multiprocessing.TimeoutError
        if (error := self._error()) is None:
            return self._value()  # type: ignore[no-any-return]
        try:
            raise error
        finally:
            del self, error  # Its traceback has this frame.

    @property
    def _number_left(self) -> int:
        """Programs read it from the standard library's, to show progress."""
        return sum(not future.done() for future in self._futures[self._finished :])

    def __copy__(self) -> AsyncResult[_T]:
        return self


class MapResult(AsyncResult[list[_T]]):
    """Ready once every chunk has ended, with the error of the first that failed, if any."""

    def _await(self, runs_all: bool) -> list[_T]:
        try:
            return self.get()
        except BaseException:
            cancel(() if runs_all else self._futures)
            raise
        finally:
            del self  # An error's traceback has this frame.

    def _error(self) -> BaseException | None:
        failed = [future for future in self._futures if future.exception() is not None]
        return min(failed, key=lambda future: future._place).exception() if failed else None

    def _value(self) -> Any:
        """The same list each time."""
        if "_values" not in vars(self):
            vars(self).setdefault("_values", [value for future in self._futures for value in future.result()])
        return vars(self)["_values"]


class Feed:
    """Sends a map's input in chunks, and keeps the pool open from `begin` to `stop`."""

    def __init__(self, caller: Caller, function: Callable[..., Any], *, is_starred: bool = False) -> None:
        self.caller, self.name, self._work = caller, name_of(function), (function, is_starred)
        self._mailbox: _core.Mailbox | None = None

    def begin(self) -> None:
        self._mailbox = self.caller.new_feeder()

    def send(self, items: list[Any]) -> Future[Any]:
        call: Call = ((_run_chunk, self._work[0], Chunk(items), self._work[1]), {})
        return self.caller.submit(self.name, call, feeder=self._mailbox) or self.caller.refuse()

    def stop(self) -> None:
        with contextlib.suppress(DomainError):
            if self._mailbox:
                self._mailbox.command(_core.STOP_FEEDING)


class Flow:
    """An imap. A thread of its own feeds it, a window ahead of its reader or else of the workers."""

    def __init__(self, feed: Feed, window: int, bar: Any, *, is_ordered: bool, runs_all: bool) -> None:
        self._feed, self._window, self._bar, self._is_ordered = feed, window, bar, is_ordered
        self._runs_all = runs_all  # Whatever its reader does.
        self._is_read = self._is_dropped = self._is_over = self._has_lost_pool = False
        self._pool = feed.caller.pool
        self._room = Latch()
        self._chunks: dict[int, Future[Any]] = {}  # Those that are unread, by their keys.
        self._sent = _POOL_OVER  # The last key.
        self._news = _core.WaitSet()
        self._news.add(self._pool, _core.ONCE, _POOL_OVER)
        self._reading = Lock()  # For the three below.
        self._ready: dict[int, None] = {}  # Keys of watches, in the order of their reports.
        self._next = _POOL_OVER + 1
        self._values: collections.deque[Any] = collections.deque()

    def stir(self, *, is_joining: bool = False) -> None:
        """The pool has closed or ended. `join` waits for all the input, read or not."""
        if not self._is_dropped and (is_joining or not self._is_read):
            self._runs_all = True
        self._room.set()

    def lose_reader(self) -> None:
        """One that was read and then dropped was broken out of. One that was never read is run for effect."""
        if not self._is_read:
            self._runs_all = True
        self._is_dropped = True
        self._chunks.clear()  # An error's traceback may keep this until a collection.
        self._values.clear()
        del self._news
        self._room.set()

    def _report(self, task: _core.Task | None, key: int) -> None:
        """To the reader, once the task is done."""
        with contextlib.suppress(DomainError, AttributeError):  # With no reader, there is no wait set.
            self._news.add(task or self._pool, _core.ONCE | (0 if task else _core.ALWAYS), key)

    def _deliver(self, future: Future[Any]) -> None:
        if not self._is_dropped:
            self._sent += 1
            self._chunks[self._sent] = future
            self._report(future._task, self._sent)
        if self._is_dropped:
            self._chunks.clear()

    def _chunks_of(self, iterable: Iterable[Any], size: int) -> Iterator[list[Any]]:
        """If the input raises, the items before that still come."""
        source = iter(iterable)
        while not self._is_dropped or self._runs_all:
            chunk: list[Any] = []
            try:
                chunk.extend(itertools.islice(source, min(size, sys.maxsize)))
            except BaseException:
                if chunk:
                    yield chunk
                raise
            if chunk:
                yield chunk
            if len(chunk) < size:
                return

    def run(self, iterable: Iterable[Any], size: int, setters: list[Callable[[], object]]) -> None:
        """`setters` give this thread the streams on which the input is being computed."""
        try:
            for setter in setters:
                setter()
            unfinished, count = _core.WaitSet(), 0
            for chunk in self._chunks_of(iterable, size):
                self._deliver(future := self._feed.send(chunk))
                if self._runs_all and (task := future._task):
                    unfinished.add(task, _core.ONCE, 0)
                    count += 1
                future = task = chunk = None  # type: ignore[assignment]
                if count >= self._window:
                    count -= len(unfinished.poll(None))
                while len(self._chunks) >= self._window and not (self._runs_all or self._is_dropped):
                    self._room.wait()
                    self._room.clear()
        except BaseException as error:
            self._deliver(self._feed.caller.failed(self._feed.name, error))
        finally:
            self._is_over = True
            self._feed.stop()
            self._report(None, _INPUT_OVER)

    def _find_chunk(self, deadline: float) -> int | None:
        """The key of the next to be read, once it has finished. None at the end."""
        while not self._has_lost_pool:
            if self._is_ordered and self._next in self._ready:
                return self._next
            if not self._is_ordered and (key := next((key for key in self._ready if key > _POOL_OVER), 0)):
                return key
            if self._is_over and not self._chunks:
                break
            # The feeding thread can't report this while its input, such as a queue, has stalled.
            if _POOL_OVER in self._ready and not self._chunks and not self._is_over:
                self._has_lost_pool = True
                raise Failure.of(self._pool, _core.ENDED, "the rest of the input").unpack()
            known = len(self._ready)
            try:  # In one step of C's, so that Ctrl-C loses no report.
                self._ready.update(zip(*_reports(self._news, deadline), strict=False))
            except DomainError:  # Each future has that error.
                if not self._chunks:
                    raise
                self._ready.update(dict.fromkeys(self._chunks.copy()))
            if len(self._ready) == known:
                raise multiprocessing.TimeoutError
        return None

    def _turn_to(self, key: int) -> None:
        error = self._chunks[key].exception()
        values = () if error is not None else self._chunks[key].result()
        # No call comes between these, so no signal's handler does.
        self._values += values
        self._next += 1
        del self._chunks[key], self._ready[key]
        self._room.set()
        if isinstance(error, StopIteration):  # It would end the reader's loop.
            raise RuntimeError("a task raised StopIteration") from error
        if error is not None:
            try:
                raise error
            finally:
                del error

    def fill(self, timeout: float | None) -> collections.deque[Any]:
        """The values that are left of a chunk: at least one, unless another thread is quicker."""
        self._is_read = True
        if not self._values:
            deadline, taken = _deadline(timeout), list[bool]()
            try:
                taken += map(self._reading.acquire, [True], [-1 if timeout is None else max(timeout, 0)])
                if taken != [True]:
                    raise multiprocessing.TimeoutError
                while not self._values:
                    if (key := self._find_chunk(deadline)) is None:
                        if self._bar is not None:
                            self._bar.close()
                        raise StopIteration
                    self._turn_to(key)
            finally:
                if taken == [True]:
                    self._reading.release()
        if self._bar is not None:
            self._bar.update()
        return self._values


def _reports(watches: _core.WaitSet, deadline: float) -> tuple[Iterator[int], Iterator[None]]:
    """Keys and values for a dict. The wait happens only as they are read."""
    polled = map(watches.poll, [deadline - time.monotonic()])
    return itertools.chain.from_iterable(polled), itertools.repeat(None)


class IMapIterator:
    """Reads its input only a window ahead of its own reader, so the input may be endless."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow

    def __iter__(self) -> IMapIterator:
        return self

    def __del__(self) -> None:
        self._flow.lose_reader()

    def next(self, timeout: float | None = None) -> Any:
        try:
            while True:
                values = self._flow.fill(timeout)
                try:
                    for value in map(
                        collections.deque.popleft, [values]
                    ):  # A call's result could be lost to Ctrl-C.
                        return value
                except IndexError:
                    pass
        finally:
            del self  # A traceback would keep it, and the input would go on being read.

    __next__ = next


def progress_bar(is_wanted: bool, total: int | None) -> Any:
    if not is_wanted:
        return None
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError("progress=True needs tqdm: pip install tqdm") from None
    return tqdm(total=total)
