"""spawn: one function on several ranks, which succeed or fail together.

The names, attributes and messages are those of torch.multiprocessing, so that code which handles one
handles the other.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from cump._code import namespaces
from cump._compat.processes import flush_streams, set_start_method_of
from cump._errors import Error
from cump._process import output, settings, tree
from cump._process.death import Death
from cump._process.process import SupervisedProcess
from cump._process.remote import as_cause
from cump._transport.broadcast import offering_subscriptions
from cump._transport.children import role_of_target


class ProcessException(Error):
    """A rank failed. Where torch has been imported, what is raised is also torch's class of the same name."""

    def __init__(self, msg: str, error_index: int, error_pid: int) -> None:
        Exception.__init__(self, msg)
        self.msg = msg
        self.error_index = error_index
        self.error_pid = self.pid = error_pid  # The second is its name in older versions of torch.

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_exception, (_own_class(type(self)), *self._arguments())

    def _arguments(self) -> tuple[Any, ...]:
        return self.msg, self.error_index, self.error_pid


class ProcessRaisedException(ProcessException):
    """A rank raised an exception. The message holds its traceback."""


class ProcessExitedException(ProcessException):
    """A rank was killed by a signal, or exited with a code other than 0."""

    def __init__(
        self, msg: str, error_index: int, error_pid: int, exit_code: int, signal_name: str | None = None
    ) -> None:
        ProcessException.__init__(self, msg, error_index, error_pid)
        self.exit_code = exit_code
        self.signal_name = signal_name

    def _arguments(self) -> tuple[Any, ...]:
        return *super()._arguments(), self.exit_code, self.signal_name


def _make_exception(cls: type, *arguments: Any) -> ProcessException:
    torch_class = getattr(sys.modules.get("torch.multiprocessing.spawn"), cls.__name__, None)
    error: ProcessException = (_with_torch_base(cls, torch_class) if torch_class else cls)(*arguments)
    return error


@functools.cache
def _with_torch_base(cls: type, torch_class: type) -> Any:
    return type(cls.__name__, (cls, torch_class), {"__module__": cls.__module__, "_cump_own": cls})


def _own_class(cls: type) -> Any:
    return vars(cls).get("_cump_own", cls)


class ProcessContext:
    """The ranks of one call to `spawn`."""

    def __init__(
        self,
        processes: Sequence[BaseProcess],
        alarms: Sequence[Connection],
        log: logging.Logger | None = None,
    ) -> None:
        self.processes = list(processes)
        self.sentinels = {process.sentinel: index for index, process in enumerate(processes)}
        # A rank sends its traceback at once: its exit could wait for a thread, a child or a collective.
        self._alarms = dict(enumerate(alarms))
        self._raised: dict[int, tuple[float, str]] = {}
        self._log = log

    def pids(self) -> list[int]:
        return [process.pid for process in self.processes if process.pid]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait for a rank to end, or for `timeout` seconds, and return whether they all have.

        If one has failed, end the others with their descendants, and raise a ProcessException. With a
        `grace_period`, they get that many seconds to end by themselves, and as many again after SIGTERM.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        while self.sentinels:
            # A rank gets a new sentinel if the program has closed its last.
            self.sentinels = {self.processes[index].sentinel: index for index in self.sentinels.values()}
            remaining = None if deadline is None else deadline - time.monotonic()
            ready = wait([*self.sentinels, *self._alarms.values()], remaining)
            ended = [self.sentinels.pop(sentinel) for sentinel in list(self.sentinels) if sentinel in ready]
            for index in ended:
                self.processes[index].join()
            self._read_alarms()
            if (culprit := self._culprit(ended)) is not None:
                self._end(grace_period)
                raise self._exception(culprit)
            if ended or not ready:
                break
        if not self.sentinels:
            self._close_alarms()
        return not self.sentinels

    def _read_alarms(self) -> None:
        for index, alarm in list(self._alarms.items()):
            if alarm.poll():
                with self._alarms.pop(index), contextlib.suppress(EOFError, OSError):
                    self._raised[index] = alarm.recv()

    def _culprit(self, ended: list[int]) -> int | None:
        """The rank that failed first. Its peers' errors, such as a broken connection, only follow from it."""
        silent = [index for index in ended if self.processes[index].exitcode and index not in self._raised]
        return silent[0] if silent else min(self._raised, key=self._raised.__getitem__, default=None)

    def _end(self, grace_period: float | None = None) -> None:
        self.sentinels.clear()
        leaving = [self.processes[index] for index in self._raised]
        grace = tree.GRACE if grace_period is None else grace_period
        tree.end(self.processes, grace, patience=grace_period or 0, leaving=leaving, log=self._log)
        self._close_alarms()
        output.drain()

    def _close_alarms(self) -> None:
        while self._alarms:
            self._alarms.popitem()[1].close()

    def _exception(self, index: int) -> ProcessException:
        rank = self.processes[index]
        death = rank.death() if isinstance(rank, SupervisedProcess) else Death(rank.exitcode or 0)
        text = self._raised[index][1] if index in self._raised else death.error and death.error.traceback
        if text:
            message = f"\n\n-- Process {index} terminated with the following error:\n{text}"
            return _make_exception(ProcessRaisedException, message, index, rank.pid)
        how = f"signal {death.signal_name}" if death.signal_name else f"exit code {death.exitcode}"
        message = f"process {index} terminated with {how}"
        error = _make_exception(
            ProcessExitedException, message, index, rank.pid, death.exitcode, death.signal_name
        )
        error.__cause__ = as_cause(f"Process {index} {death}")
        return error


class SpawnProcess(SupervisedProcess):
    """A rank. Logs show the name of its class, which is the one that torch's ranks have."""

    def start(self) -> None:
        # As under torch; but the standard library's spawn couldn't find a notebook's functions.
        set_start_method_of(self, "spawn" if namespaces.main().script else None)
        super().start()


def spawn(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    *,
    devices: Iterable[object] | None = None,
) -> ProcessContext | None:
    """Call `fn(rank, *args)` in `nprocs` new processes. `devices` cycles over them.

    With `join`, wait for them all and return None; otherwise return a ProcessContext. The first rank to
    fail ends the others and all their descendants, and raises ProcessRaisedException or
    ProcessExitedException.
    """
    plans = settings.plan(settings.positive("nprocs", nprocs), devices=devices)

    def make_rank(index: int, target: Callable[..., object], arguments: tuple[Any, ...]) -> BaseProcess:
        return SpawnProcess(plans[index], target, arguments, daemon=daemon)

    return start_ranks(make_rank, fn, args, nprocs, join)


def start_ranks(
    make_rank: Callable[[int, Callable[..., object], tuple[Any, ...]], BaseProcess],
    fn: Callable[..., object],
    args: Iterable[Any],
    nprocs: int,
    join: bool,
    log: logging.Logger | None = None,
) -> ProcessContext | None:
    """`spawn`, for any kind of process: `make_rank(index, target, args)` returns one that isn't started."""
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {fn!r}: pass the function without calling it")
    args = settings.arguments("args", args)
    ranks: list[BaseProcess] = []
    with contextlib.ExitStack() as on_error:
        on_error.callback(tree.end, ranks)
        alarms = []
        with offering_subscriptions() if nprocs > 1 else contextlib.nullcontext():
            for index in range(nprocs):
                alarm, theirs = Pipe(duplex=False)
                alarms.append(on_error.enter_context(alarm))
                with theirs:
                    rank = make_rank(index, _run_rank, (args, fn, index, theirs))
                    vars(rank)["_cump_role"] = role_of_target(fn)
                    rank.start()
                ranks.append(rank)
        context = ProcessContext(ranks, alarms, log)
        while join and not context.join():
            pass
        on_error.pop_all()
    return None if join else context


def _run_rank(args: tuple[Any, ...], fn: Callable[..., object], index: int, alarm: Connection) -> None:
    try:
        fn(index, *args)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception:
        failed_at, text = time.monotonic(), traceback.format_exc()
        flush_streams()
        with contextlib.suppress(OSError):
            alarm.send((failed_at, text))
        sys.exit(1)
