"""multiprocessing.Pool's constructor, on cump's pool."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import BaseContext
from typing import Any

from cump import _pool
from cump._code import namespaces, pickler
from cump._compat.processes import set_start_method_of, start_method_of
from cump._process import lifeline
from cump._process.death import Death
from cump._process.process import SupervisedProcess
from cump._process.settings import Settings
from cump._tasks.maps import IMapIterator
from cump.multiprocessing import _method, _process

__all__ = ["Pool"]


class Pool(_pool.Pool):
    """As multiprocessing.Pool. Tensors among a task's arguments become shared, as under torch."""

    _is_drop_in = True

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: BaseContext | None = None,
    ) -> None:
        method = self._start_method = context.get_start_method() if context else _method.chosen
        self._start_worker = functools.partial(start_worker, method)
        super().__init__(processes, initializer, initargs, maxtasksperchild)

    def _imap(
        self,
        func: Callable[[Any], Any],
        iterable: Iterable[Any],
        chunksize: int,
        progress: bool,
        is_ordered: bool,
    ) -> IMapIterator:
        if chunksize > 1:
            iterable = _in_whole_chunks(iterable, chunksize)
        return super()._imap(func, iterable, chunksize, progress, is_ordered)


def _in_whole_chunks(iterable: Iterable[Any], size: int) -> Iterator[Any]:
    """When the input raises, the standard library runs none of the chunk that it was filling."""
    source = iter(iterable)
    while chunk := list(itertools.islice(source, size)):
        yield from chunk


class _Worker(_process.InheritsMethod, SupervisedProcess):
    pass


class _ForkedWorker(_Worker):
    def _cump_launch(self) -> Any:
        namespaces.main()  # Made before the fork, so that both sides know it by one token.
        popen = _process.start_forked(self, method := start_method_of(self) or "fork")
        if method == "fork":  # Another thread's fork, or the worker's own, would keep its pipe open.
            lifeline.replace_with_pidfd(popen.sentinel, popen.pid)
        return popen

    def run(self) -> None:
        _process.die_with_parent()
        pickler.is_fork_of_parent = start_method_of(self) == "fork"
        super().run()

    def death(self) -> Death:
        """It has no report: its traceback went to standard error."""
        self.join()
        return Death(self.exitcode or 0)


def start_worker(
    method: str | None, placement: Settings, target: Callable[..., None], args: tuple[Any, ...]
) -> SupervisedProcess:
    kind = _Worker if method in (None, "spawn") else _ForkedWorker
    worker = kind(placement, target, args, daemon=True)
    set_start_method_of(worker, method)
    # Programs read a worker's number from its name.
    prefix = _process.BY_METHOD[method or _method.DEFAULT].__name__.removesuffix("Process")
    worker.name = worker.name.replace(kind.__name__, f"{prefix}PoolWorker")
    worker.start()
    return worker
