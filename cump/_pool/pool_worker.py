"""What runs in a pool's worker."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from cump import _core
from cump._code.pickler import ReplyPickler
from cump._errors import DeviceError, ShutDown
from cump._process import gpu, remote
from cump._transport.memory import with_room

AWAITED = 1
"""Set in the tag of a task whose caller is waiting for the reply itself, on the lane of that tag."""


class Lines(NamedTuple):
    """The queues that a pool and all its workers share."""

    tasks: _core.Handle
    replies: _core.Handle
    awaited_replies: _core.Handle


class Post(NamedTuple):
    """One worker's place in the pool."""

    lane: int
    is_on_host: bool
    desk: _core.Handle  # The ledger keeps the tag of its task here, from the get until the reply's put.
    ready: _core.Handle


class Rules(NamedTuple):
    initializer: Callable[..., object] | None
    max_tasks: int | None
    task_timeout: float | None
    pickler: type[ReplyPickler]


def _may_have_kernels() -> bool:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return (cuda is not None and cuda.is_initialized()) or "cupy" in sys.modules


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 (this is on every task's path)
            stream.flush()
        except (AttributeError, OSError, ValueError):
            pass


def _reply(lines: Lines, post: Post, rules: Rules, tag: int, reply: tuple[Any, ...]) -> None:
    queue, lane = (lines.awaited_replies, tag) if tag & AWAITED else (lines.replies, 0)
    with_room(queue.put, reply, None, None, None, rules.pickler, lane, tag, post.desk)


def _run_one(lines: Lines, post: Post, rules: Rules) -> bool:
    """Take a task and reply `(value,)` or `(None, packed error)`. Say whether to take another."""
    tag, task, error = lines.tasks.get(
        None, _core.HOST if post.is_on_host else None, False, post.lane, post.desk
    )
    task_timeout = rules.task_timeout
    started = post.desk.read()[1] if task_timeout else 0
    value = None
    if task is not None:
        try:
            value = task[0](*task[1], **task[2])
        except Exception as raised:
            error = raised
        del task
    elif error is None:
        error = DeviceError("the task's CUDA arguments were lost: the pool's own CUDA context has failed")

    # A faulty kernel shows only once it has run, and must be blamed on this task and not on the next.
    poison = gpu.poison(wait=True) if not post.is_on_host and (error or _may_have_kernels()) else None
    if poison and error is None:
        error = DeviceError(f"the task ruined its worker's CUDA context ({poison}); the worker is replaced")
    _flush_output()
    if error is None:
        try:
            _reply(lines, post, rules, tag, (value,))
        except Exception as raised:
            error = raised
    if error is not None:
        _reply(lines, post, rules, tag, (None, remote.pack(error)))
        error = None  # Its traceback holds this frame, and so the task's tensors.
    if poison:
        os._exit(1)  # The frameworks' own clean-up would abort.
    # Past the timeout the pool may already have decided to kill this worker, so it takes nothing more.
    return not task_timeout or time.monotonic_ns() - started < task_timeout * 1e9


def serve(lines: Lines, post: Post, initargs: tuple[Any, ...], rules: Rules) -> None:
    if rules.initializer:
        rules.initializer(*initargs)
    _flush_output()
    post.ready.command(_core.SET)
    done = 0
    with contextlib.suppress(ShutDown):
        while done != rules.max_tasks and _run_one(lines, post, rules):
            done += 1
