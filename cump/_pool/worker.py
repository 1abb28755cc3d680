"""What runs in a worker."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from cump import _core
from cump._code.pickler import ReplyPickler
from cump._errors import DeviceError, ShutDown
from cump._pool.futures import Inputs
from cump._process import gpu, remote, tree
from cump._transport.memory import with_room


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 (this is on every task's path)
            stream.flush()
        except (AttributeError, OSError, ValueError):
            pass


@contextlib.contextmanager
def until_dismissed() -> Iterator[None]:
    try:
        yield
    except ShutDown:
        pass
    except SystemExit as leaving:  # Its task fails only once the process has ended.
        tree.exit_soon(leaving.code or 0 if isinstance(leaving.code, int | None) else 1)
        raise


class Worker:
    def __init__(self, handle: _core.Worker, is_on_host: bool, pickler: type[ReplyPickler]) -> None:
        self.handle, self.pickler = handle, pickler
        self.device = _core.HOST if is_on_host else None
        self._poison: str | None = None

    def become_ready(self) -> None:
        Inputs.device = self.device
        flush_output()
        self.handle.command(_core.BECOME_READY)

    def reply(
        self, tasks: list[_core.Task], values: list[Any], error: BaseException | None, note: str = ""
    ) -> None:
        """Finish tasks that ran together, each with its value or all with the error."""
        flush_output()
        check = (self._check_gpu,) if self.device is None and gpu.may_have_kernels() else ()
        for position, task in enumerate(tasks):
            try:
                if error is None:
                    with_room(task.send, values[position], _core.RETURNED, self.pickler, *check)
                else:
                    self._fail(task, error, note)
            except Exception as raised:
                self._fail(task, raised if error is not None or not self._find_poison() else self._ruin(), "")
            check = check if self._poison else ()
        if self._poison:
            os._exit(1)  # The frameworks' own clean-up would abort.

    def _fail(self, task: _core.Task, error: BaseException, note: str) -> None:
        self._find_poison()
        with_room(task.send, remote.pack(error).noting(note), _core.RAISED, self.pickler)

    def _find_poison(self) -> str | None:
        """A faulty kernel shows only once it has run, and must be blamed on this task and not on the next."""
        self._poison = self._poison or (gpu.poison(wait=True) if self.device is None else None)
        return self._poison

    def _ruin(self) -> DeviceError:
        return DeviceError(
            f"the task ruined its worker's CUDA context ({self._poison}); the worker is replaced"
        )

    def _check_gpu(self) -> None:
        """It runs once the result's copy is queued, so that one wait serves both."""
        if self._find_poison():
            raise self._ruin()


def _find(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None) or getattr(importlib.import_module(module), name)


def _run_one(worker: Worker) -> None:
    task = worker.handle.take(None, 0)
    assert task
    try:
        call = task.open_call(worker.device)
        function = call[0] if len(call) == 3 else _find(call[0], call[1])
        values = [function(*call[-2], **call[-1])]
        del call, function
    except Exception as error:
        worker.reply([task], [], error)
    else:
        worker.reply([task], values, None)


def serve(
    worker: Worker,
    initargs: tuple[Any, ...],
    initializer: Callable[..., object] | None,
    max_tasks: int | None,
) -> None:
    if initializer:
        initializer(*initargs)
    worker.become_ready()
    done = 0
    with until_dismissed():
        while done != max_tasks:
            _run_one(worker)
            done += 1
