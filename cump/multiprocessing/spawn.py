"""torch.multiprocessing.spawn's names, on cump's ranks."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import cump
from cump._process import settings
from cump._process import spawn as _ranks
from cump._process.spawn import (
    ProcessContext,
    ProcessException,
    ProcessExitedException,
    ProcessRaisedException,
    start_ranks,
)
from cump.multiprocessing import _context, _process

__all__ = [
    "ProcessContext",
    "ProcessException",
    "ProcessExitedException",
    "ProcessRaisedException",
    "SpawnContext",
    "spawn",
    "start_processes",
]

ENV_VAR_PARALLEL_START = "TORCH_MP_PARALLEL_START"  # Spawned ranks start side by side without it.

SpawnContext = ProcessContext  # Its name before torch 1.4.

_log = logging.getLogger("torch.multiprocessing.spawn")  # A program's settings for it still apply.


class SpawnProcess(_process.CopiesArrays, _ranks.SpawnProcess):
    pass


def start_processes(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str | None = "spawn",
) -> ProcessContext | None:
    """As `spawn`, by any start method."""
    context = _context.default.get_context(start_method)
    is_spawned = context.get_start_method() == "spawn" and nprocs > 0
    plans = settings.plan(settings.positive("nprocs", nprocs)) if is_spawned else None

    def make_rank(index: int, target: Callable[..., object], arguments: tuple[Any, ...]) -> cump.Process:
        if plans:
            return SpawnProcess(plans[index], target, arguments, daemon=daemon)
        bound = functools.partial(_run_while_parent_lives, target)
        return context.Process(target=bound, args=arguments, daemon=daemon)

    return start_ranks(make_rank, fn, args, nprocs, join, _log)


def spawn(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Call `fn(rank, *args)` in `nprocs` new processes, as `cump.spawn` does."""
    if start_method != "spawn":
        message = f"spawn ignores start_method={start_method!r}; call start_processes to choose one"
        warnings.warn(message, FutureWarning, stacklevel=2)
    return start_processes(fn, args, nprocs, join, daemon)


def _run_while_parent_lives(target: Callable[..., object], *arguments: Any) -> None:
    _process.die_with_parent()
    target(*arguments)
