"""Pool: multiprocessing.Pool's methods and futures, over workers that fail one task at a time."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import math
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, ClassVar, NoReturn, TypeVar

from cump import _core
from cump._code.pickler import TO_PARENT, TO_WORKER, name_for
from cump._errors import DomainError
from cump._latch import require_real_threads, start_thread
from cump._process import gpu, settings, signals
from cump._process.process import SupervisedProcess, start_supervised
from cump._tasks import life, maps
from cump._tasks.caller import Caller
from cump._tasks.crew import Crew, Face, on_host
from cump._tasks.future import Future
from cump._tasks.maps import AsyncResult, Callback, IMapIterator, MapResult
from cump._tasks.start import Start
from cump._tasks.worker import Method, Role

_T = TypeVar("_T")
_P = TypeVar("_P", bound="Pool")


_FACE = Face("pool", "worker", "task_timeout")


def _arguments(args: Iterable[Any], kwds: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], Any]:
    return args if type(args) is tuple else settings.arguments("args", args), kwds or {}


def _stir(flows: set[weakref.ref[maps.Flow]], *, is_joining: bool) -> None:
    for reference in flows.copy():
        if flow := reference():
            flow.stir(is_joining=is_joining)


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

    _is_drop_in: ClassVar[bool] = False
    _start_method: str | None = "spawn"
    _start_worker = staticmethod(functools.partial(start_supervised, "PoolWorker"))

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
        work = (settings.arguments("initargs", initargs), initializer)
        self._task_timeout = settings.time_limit("task_timeout", task_timeout)
        plan = settings.plan(
            self._processes,
            devices=devices,
            env=env,
            threads=threads,
            preload=preload,
            left_to_owner=signals.INTERRUPT if self._is_drop_in else signals.OF_JOB,
        )
        retries = settings.retries(retries)
        require_real_threads()
        policy = TO_WORKER._replace(is_drop_in=self._is_drop_in, has_same_main=self._start_method == "fork")
        replies = TO_PARENT._replace(is_drop_in=self._is_drop_in)
        role, start_worker = Role([Method("call")], replies, most_tasks=maxtasksperchild), self._start_worker
        start = Start(work, policy, on_host(plan)) if self._start_method in (None, "spawn") else None

        def launch(place: settings.Settings, handle: _core.Worker, version: int) -> SupervisedProcess:
            is_on_host = place.device == settings.HOST
            given = start.for_worker(is_on_host) if start else work
            return start_worker(place, life.serve, (handle, is_on_host, role, maps.Functions, given))

        self._flows: set[weakref.ref[maps.Flow]] = set()  # Unlike a WeakSet, it can be copied in one step.
        self._crew = Crew(_FACE, "Pool", plan, launch, retries=retries, timeout=self._task_timeout)
        self._token = self._crew.pool.new_mailbox(_core.FOR_TOKEN, is_private=True)
        self._crew.when_ended = functools.partial(_stir, self._flows, is_joining=True)
        self._own_caller = Caller(self._crew.roster, policy, "Pool not running", self._is_drop_in or None)

    @property
    def _pool(self) -> list[SupervisedProcess]:
        workers = self._crew.workers.copy()
        return sorted(workers, key=lambda process: workers[process][0])

    def _caller(self) -> Caller:
        if os.getpid() != self._crew.pid:
            raise RuntimeError("a pool works only in the process that made it, not in a forked child")
        return self._own_caller

    def _submit(
        self, function: Any, args: tuple[Any, ...], kwargs: Any, flags: int = 0, index: int | None = None
    ) -> Future[Any]:
        caller = self._caller()
        place = name_for(function, caller.policy)
        name = f"task {place[1]}" if place else maps.name_of(function)
        return caller.submit(name, ((place or function, *args), kwargs), flags, index) or caller.refuse()

    def ready(self, timeout: float | None = None) -> bool:
        """Wait until every worker has run the initializer, and say whether they have. Raises its error."""
        is_ready = self._crew.pool.wait(_core.ALL_READY, timeout)
        if self._crew.pool.has_ended:
            self._caller().check_open()
        return is_ready

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        """Run `fn(*args, **kwargs)` on the first worker that is free."""
        return self._submit(fn, args, kwargs, _core.FUTURE)

    def submit_to(self, index: int, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        """Run it on the worker with that index."""
        if not 0 <= operator.index(index) < self._processes:
            raise IndexError(f"there is no worker {index}: the pool has {self._processes}")
        return self._submit(fn, args, kwargs, _core.FUTURE | _core.ORDERED, operator.index(index))

    def submit_all(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> list[Future[_T]]:
        """Run it once on every worker. The futures are in the workers' order."""
        return [self.submit_to(index, fn, *args, **kwargs) for index in range(self._processes)]

    def apply(
        self, func: Callable[..., _T], args: Iterable[Any] = (), kwds: Mapping[str, Any] | None = None
    ) -> _T:
        """If Ctrl-C ends this before its task has started, it never does."""
        future: Future[_T] = self._submit(func, *_arguments(args, kwds))
        try:
            return future.result()
        except BaseException:
            future._call_off()
            del future  # The traceback has this frame.
            raise

    def apply_async(
        self,
        func: Callable[..., Any],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[Any]:
        return AsyncResult([self._submit(func, *_arguments(args, kwds))], callback, error_callback)

    def _map(
        self,
        func: Callable[..., _T],
        iterable: Iterable[Any],
        is_starred: bool,
        chunksize: int | None,
        progress: bool,
        callbacks: tuple[Callback, Callback] = (None, None),
    ) -> MapResult[_T]:
        feed = maps.Feed(self._caller(), func, is_starred=is_starred)
        futures: list[Future[Any]] = []
        try:
            feed.begin()
            items = list(iterable)
            if chunksize is None or not items:
                # A chunk is one task, and the caller has chosen the timeout with one item in mind.
                chunksize = 1 if self._task_timeout else max(1, math.ceil(len(items) / (4 * self._processes)))
            size, bar = settings.positive("chunksize", chunksize), maps.progress_bar(progress, len(items))
            futures += (feed.send(items[first : first + size]) for first in range(0, len(items), size))
            feed.stop()
            if bar is not None:
                with bar:
                    for future in concurrent.futures.as_completed(futures):
                        bar.update(len(items) % size or size if future is futures[-1] else size)
        except BaseException:  # Not `finally`, which Ctrl-C could cut short.
            feed.stop()
            maps.cancel(() if self._is_drop_in else futures)
            raise
        return MapResult(futures, *callbacks)

    def map(
        self,
        func: Callable[[Any], _T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        *,
        progress: bool = False,
    ) -> list[_T]:
        return self._map(func, iterable, False, chunksize, progress)._await(self._is_drop_in)

    def starmap(
        self,
        func: Callable[..., _T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        *,
        progress: bool = False,
    ) -> list[_T]:
        return self._map(func, iterable, True, chunksize, progress)._await(self._is_drop_in)

    def map_async(
        self,
        func: Callable[[Any], Any],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> MapResult[Any]:
        return self._map(func, iterable, False, chunksize, False, (callback, error_callback))

    def starmap_async(
        self,
        func: Callable[..., Any],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> MapResult[Any]:
        return self._map(func, iterable, True, chunksize, False, (callback, error_callback))

    def _imap(
        self,
        func: Callable[[Any], Any],
        iterable: Iterable[Any],
        chunksize: int,
        progress: bool,
        is_ordered: bool,
    ) -> IMapIterator:
        self._caller().check_open()
        size = settings.positive("chunksize", chunksize)
        bar = maps.progress_bar(progress, len(iterable) if isinstance(iterable, Sized) else None)
        feed = maps.Feed(self._caller(), func)
        try:
            feed.begin()
            window = max(4 * self._processes, 16)
            flow = maps.Flow(feed, window, bar, is_ordered=is_ordered, runs_all=self._is_drop_in)
            self._flows.add(weakref.ref(flow, self._flows.discard))
            work = (iterable, size, gpu.stream_setters())
            start_thread(threading.Thread(target=flow.run, args=work, name="cump-pool-feeder", daemon=True))
            return IMapIterator(flow)
        except BaseException:
            feed.stop()
            raise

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
        self._caller().pool.command(_core.CLOSE)
        _stir(self._flows, is_joining=False)

    def terminate(self) -> None:
        """End the workers now. Each unfinished task fails."""
        self._caller()
        self._terminate(gently=False)

    def _terminate(self, *, gently: bool) -> None:
        notifier = self._own_caller.notifier
        self._crew.terminate(gently=gently, patience=0 if notifier.is_calling else None)
        notifier.join()

    def join(self) -> None:
        """Wait for the workers' end, after `close` or `terminate`."""
        with contextlib.suppress(DomainError):
            if not self._caller().pool.is_closed:
                raise ValueError("Pool is still running")
        _stir(self._flows, is_joining=True)
        if not self._own_caller.notifier.is_calling:
            self._crew.join()
            self._own_caller.notifier.join()

    def __enter__(self: _P) -> _P:
        self._caller().check_open()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """Wait for the futures from `submit` and its kin, unless an exception is leaving; then terminate."""
        is_calm = False
        try:
            if kind is None and os.getpid() == self._crew.pid:
                with contextlib.suppress(DomainError):  # Each future has that error.
                    is_calm = self._crew.pool.wait(_core.FUTURES_FINISHED, None)
        finally:
            if os.getpid() == self._crew.pid:
                self._terminate(gently=is_calm)

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("pool objects cannot be passed between processes or pickled")
