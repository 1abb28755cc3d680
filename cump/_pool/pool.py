"""Pool: multiprocessing.Pool's methods and futures, over workers that fail one task at a time."""

from __future__ import annotations

import concurrent.futures
import functools
import math
import numbers
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sized
from concurrent.futures import Future
from multiprocessing import util
from time import monotonic
from typing import Any, ClassVar, NoReturn, TypeVar

from cump._code.pickler import ReplyPickler
from cump._pool import pool_results
from cump._pool.pool_dispatch import Dispatcher
from cump._pool.pool_results import AsyncResult, Callback, IMapIterator, MapResult
from cump._pool.pool_supervisor import Supervisor
from cump._pool.pool_worker import Rules
from cump._process import settings
from cump._process.process import SupervisedProcess

_T = TypeVar("_T")
_P = TypeVar("_P", bound="Pool")


def _checked_timeout(seconds: Any) -> float | None:
    if seconds is None or seconds == math.inf:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ValueError(f"task_timeout must be a positive number of seconds or None, not {seconds!r}")
    return float(seconds)


def _call(func: Callable[..., Any], args: Iterable[Any], kwds: Mapping[str, Any] | None) -> tuple[Any, ...]:
    return func, args if type(args) is tuple else settings.arguments("args", args), kwds or {}


class Pool:
    """Worker processes that run functions, with tensors as arguments and results.

    The first arguments are those of `multiprocessing.Pool`. A task's tensors are snapshots unless they are
    shared; those in `initargs` are shared.

    Args:
        devices: A device for each worker in turn. `processes` defaults to their number.
        env: Environment variables to set in the workers.
        threads: OpenMP and BLAS threads in each worker. By default the workers divide the cores.
        preload: Modules that a warm process imports once, and from which the workers are forked.
        task_timeout: Seconds from a task's start after which its worker is killed and replaced.
        retries: How many more times to run a task whose worker has died.
    """

    __module__ = "cump"

    _share: ClassVar[bool | None] = None
    _reply_pickler: ClassVar[type[ReplyPickler]] = ReplyPickler

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        *,
        devices: Any = None,
        env: Mapping[str, str | None] | None = None,
        threads: int | None = None,
        preload: Iterable[str] = (),
        task_timeout: float | None = None,
        retries: int = 0,
    ) -> None:
        devices = None if devices is None else settings.device_list(devices)
        if processes is None:
            processes = len(devices) if devices else settings.allowed_cores()
        self._processes = settings.positive("processes", processes)
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if maxtasksperchild is not None and (not isinstance(maxtasksperchild, int) or maxtasksperchild <= 0):
            raise ValueError("maxtasksperchild must be a positive int or None")
        if not isinstance(retries, int) or retries < 0:
            raise ValueError(f"retries must be a whole number, not {retries!r}")
        initargs = settings.arguments("initargs", initargs)
        self._task_timeout = _checked_timeout(task_timeout)
        rules = Rules(initializer, maxtasksperchild, self._task_timeout, self._reply_pickler)
        plan = settings.plan(
            self._processes,
            devices=devices,
            env=env,
            threads=threads,
            preload=preload,
            ignore_interrupts=True,
        )

        self._pid = os.getpid()
        self._submitted: set[Future[Any]] = set()
        self._dispatcher = Dispatcher(
            [worker.device == settings.HOST for worker in plan], self._share, retries
        )
        self._supervisor = Supervisor(self._dispatcher, rules, initargs, self._start_worker)
        self._supervisor.start(plan, util.Finalize(self, self._supervisor.terminate, exitpriority=15).cancel)

    @staticmethod
    def _start_worker(
        placement: settings.Settings, target: Callable[..., None], args: tuple[Any, ...]
    ) -> SupervisedProcess:
        worker = SupervisedProcess(placement, target, args, name=f"PoolWorker-{placement.index}", daemon=True)
        worker.start()
        return worker

    @property
    def _pool(self) -> list[SupervisedProcess]:
        return [worker.process for worker in list(self._supervisor.workers)]

    def _own_dispatcher(self) -> Dispatcher:
        if os.getpid() != self._pid:
            raise RuntimeError("a pool works only in the process that made it, not in a forked child")
        return self._dispatcher

    def ready(self, timeout: float | None = None) -> bool:
        """Wait until every worker has run the initializer, and say whether they have. Raises its error."""
        deadline = math.inf if timeout is None else monotonic() + timeout
        while True:
            is_ready = self._supervisor.is_ready(min(0.05, deadline - monotonic()))
            if self._dispatcher.failure:
                self._dispatcher.check_open()
            if is_ready or monotonic() >= deadline:
                return is_ready

    def _submit(self, lane: int, call: tuple[Any, ...]) -> Future[Any]:
        future = self._own_dispatcher().submit(self, call, lane=lane)
        self._submitted.add(future)
        future.add_done_callback(self._submitted.discard)
        return future

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        """Run `fn(*args, **kwargs)` on the first worker that is free."""
        return self._submit(0, (fn, args, kwargs))

    def submit_to(self, index: int, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        """Run it on the worker with that index."""
        if not 0 <= operator.index(index) < self._processes:
            raise IndexError(f"there is no worker {index}: the pool has {self._processes}")
        return self._submit(operator.index(index) + 1, (fn, args, kwargs))

    def submit_all(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> list[Future[_T]]:
        """Run it once on every worker. The futures are in the workers' order."""
        return [self._submit(index + 1, (fn, args, kwargs)) for index in range(self._processes)]

    def apply(
        self, func: Callable[..., _T], args: Iterable[Any] = (), kwds: Mapping[str, Any] | None = None
    ) -> _T:
        result: _T = self._own_dispatcher().call(self, _call(func, args, kwds))
        return result

    def apply_async(
        self,
        func: Callable[..., Any],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        result = AsyncResult(callback, error_callback)
        self._own_dispatcher().submit(self, _call(func, args, kwds)).add_done_callback(result._follow)
        return result

    def _submit_chunk(self, func: Callable[..., Any], is_starred: bool, chunk: list[Any]) -> Future[Any]:
        call = (pool_results.run_chunk, (func, chunk, is_starred), dict[str, Any]())
        return self._dispatcher.submit(self, call, named=func, is_fed=True)

    def _map(
        self,
        func: Callable[..., Any],
        iterable: Iterable[Any],
        is_starred: bool,
        chunksize: int | None,
        progress: bool,
        callbacks: tuple[Callback, Callback] = (None, None),
    ) -> MapResult:
        with self._own_dispatcher().feeding():
            items = list(iterable)
            if chunksize is None or not items:
                # A chunk is one task, and the caller has chosen the timeout with one item in mind.
                chunksize = 1 if self._task_timeout else max(1, math.ceil(len(items) / (4 * self._processes)))
            chunks = list(pool_results.chunks_of(items, settings.positive("chunksize", chunksize)))
            result = MapResult(len(chunks), pool_results.progress_bar(progress, len(items)), *callbacks)
            for index, chunk in enumerate(chunks):
                follow = functools.partial(result._follow_chunk, index, len(chunk))
                self._submit_chunk(func, is_starred, chunk).add_done_callback(follow)
        return result

    def map(
        self,
        func: Callable[[Any], _T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        *,
        progress: bool = False,
    ) -> list[_T]:
        results: list[_T] = self._map(func, iterable, False, chunksize, progress).get()
        return results

    def starmap(
        self,
        func: Callable[..., _T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        *,
        progress: bool = False,
    ) -> list[_T]:
        results: list[_T] = self._map(func, iterable, True, chunksize, progress).get()
        return results

    def map_async(
        self,
        func: Callable[[Any], Any],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> MapResult:
        return self._map(func, iterable, False, chunksize, False, (callback, error_callback))

    def starmap_async(
        self,
        func: Callable[..., Any],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> MapResult:
        return self._map(func, iterable, True, chunksize, False, (callback, error_callback))

    def _imap(
        self,
        func: Callable[[Any], Any],
        iterable: Iterable[Any],
        chunksize: int,
        progress: bool,
        is_ordered: bool,
    ) -> IMapIterator:
        self._own_dispatcher().check_open()
        return IMapIterator(
            self._dispatcher,
            pool_results.chunks_of(iterable, settings.positive("chunksize", chunksize)),
            functools.partial(self._submit_chunk, func, False),
            window=max(4 * self._processes, 16),
            is_ordered=is_ordered,
            bar=pool_results.progress_bar(progress, len(iterable) if isinstance(iterable, Sized) else None),
        )

    def imap(
        self,
        func: Callable[[Any], Any],
        iterable: Iterable[Any],
        chunksize: int = 1,
        *,
        progress: bool = False,
    ) -> IMapIterator:
        return self._imap(func, iterable, chunksize, progress, True)

    def imap_unordered(
        self,
        func: Callable[[Any], Any],
        iterable: Iterable[Any],
        chunksize: int = 1,
        *,
        progress: bool = False,
    ) -> IMapIterator:
        return self._imap(func, iterable, chunksize, progress, False)

    def close(self) -> None:
        """Take no more tasks. The workers exit once they have finished those that were given."""
        self._own_dispatcher().close()

    def terminate(self) -> None:
        """End the workers now. Each unfinished task fails."""
        self._own_dispatcher()
        self._supervisor.terminate()

    def join(self) -> None:
        """Wait for the workers' end, after `close` or `terminate`."""
        if not self._own_dispatcher().is_closed and not self._dispatcher.failure:
            raise ValueError("Pool is still running")
        self._supervisor.join()

    def __enter__(self: _P) -> _P:
        self._own_dispatcher().check_open()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """Wait for the futures from `submit` and its kin, unless an exception is leaving; then terminate."""
        is_calm = False
        try:
            while kind is None and (
                waiting := [future for future in list(self._submitted) if not future.done()]
            ):
                concurrent.futures.wait(waiting)
            is_calm = kind is None
        finally:
            self._supervisor.terminate(gently=is_calm)

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("pool objects cannot be passed between processes or pickled")
