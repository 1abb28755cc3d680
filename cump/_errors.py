"""cump's exceptions. Each is also the built-in one that a caller would already catch."""

from __future__ import annotations

import queue
import sys
from concurrent.futures import BrokenExecutor
from multiprocessing import ProcessError


class Error(Exception):
    """The base of every exception that cump defines."""

    __module__ = "cump"


if sys.version_info >= (3, 13):

    class _QueueEnded(queue.ShutDown, EOFError):
        pass
else:
    _QueueEnded = EOFError


class ShutDown(Error, _QueueEnded):
    """The queue takes no more messages or, for a reader, has none left."""

    __module__ = "cump"


class ProducerDied(Error, queue.Empty):
    """The queue is empty, a producer was killed or failed, and no other is left."""

    __module__ = "cump"


class WorkerDied(Error, BrokenExecutor, ProcessError):
    """A pool's worker ended while it had a task, or could not start."""

    __module__ = "cump"
    exitcode: int | None = None
    """As `Process.exitcode`: negative for a signal."""


class OutOfMemoryError(Error, MemoryError, RuntimeError):
    """The host or a GPU has no room for a message. Nothing was sent, and the queue still works."""

    __module__ = "cump"


class DeviceError(Error, RuntimeError):
    """A GPU can't be used here, or a tensor can't go where it was asked to."""

    __module__ = "cump"


class DomainError(Error, RuntimeError):
    """The processes that share queues can't be joined, have lost their keeper, or have reached a limit."""

    __module__ = "cump"
