"""The private parts of CPython's multiprocessing."""

from __future__ import annotations

import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import Any

Reducer = Callable[[Any], Any]


class _Reducers(dict[type, Reducer]):
    """multiprocessing's table of reducers, in which cump has a say whenever one is registered."""

    adjust: Callable[[type, Reducer], Reducer] | None = None

    def __setitem__(self, kind: type, reducer: Reducer) -> None:
        super().__setitem__(kind, self.adjust(kind, reducer) if self.adjust else reducer)


reducers = _Reducers(vars(ForkingPickler)["_extra_reducers"])
ForkingPickler._extra_reducers = reducers  # type: ignore[attr-defined]


def adjust_reducers(adjust: Callable[[type, Reducer], Reducer]) -> None:
    """Pass each reducer through `adjust`, both those registered so far and those to come."""
    reducers.adjust = adjust
    for kind, reducer in list(reducers.items()):
        reducers[kind] = reducer


def starting_process(depth: int = sys.maxsize) -> BaseProcess | None:
    """The process that this thread is starting, if its `start` is among the nearest callers."""
    frame: FrameType | None = sys._getframe(1)
    while frame and depth > 0:
        if frame.f_code is BaseProcess.start.__code__:
            process: BaseProcess = frame.f_locals["self"]
            return process
        frame, depth = frame.f_back, depth - 1
    return None


def target_of(process: BaseProcess) -> Any:
    return getattr(process, "_target", None)


def arguments_of(process: BaseProcess) -> tuple[Any, ...]:
    return *getattr(process, "_args", ()), *getattr(process, "_kwargs", {}).values()
