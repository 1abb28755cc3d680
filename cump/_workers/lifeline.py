"""Descriptors that become readable when a process ends: a pidfd, or on older kernels a pipe."""

from __future__ import annotations

import functools
import os

from cump import _core

# Write ends of pipes, which must close when this process ends. So no child may keep a copy.
_held: list[int] = []


def hold(fd: int) -> None:
    """Keep `fd` open until this process ends."""
    os.set_inheritable(fd, False)
    _held.append(fd)


def open_own() -> int:
    """A new descriptor that becomes readable when this process ends."""
    fd = _core.open_pidfd(os.getpid())
    return fd if fd >= 0 else os.dup(_own_pipe())


@functools.cache
def has_pidfd() -> bool:
    if (fd := _core.open_pidfd(os.getpid())) >= 0:
        os.close(fd)
    return fd >= 0


@functools.cache
def _own_pipe() -> int:
    read_end, write_end = os.pipe()
    hold(write_end)
    return read_end


def _let_go() -> None:
    _own_pipe.cache_clear()
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_let_go)
if not has_pidfd():
    _own_pipe()  # It lasts as long as the process, so it shouldn't look like a leak of the first worker's.
