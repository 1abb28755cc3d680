"""Descriptors that become readable when a process ends: a pidfd, or on older kernels a pipe."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time

from cump import _core, _forks
from cump._process.descriptor import Descriptor

# Write ends of pipes, which must close when this process ends. So no child may keep a copy.
_held: set[Descriptor] = set()


def hold(fd: int) -> Descriptor:
    """Keep `fd` open until this process ends."""
    os.set_inheritable(fd, False)
    _held.add(held := Descriptor(fd))
    return held


def open_own() -> int:
    """A new descriptor that becomes readable when this process ends."""
    fd = _core.open_pidfd(os.getpid())
    if fd >= 0:
        return fd
    if not all(end.is_ours() for end in _own_pipe()):
        _own_pipe.cache_clear()
    return os.dup(_own_pipe()[0].number)


def start_time(pid: int) -> bytes | None:
    """What tells a process from a later one with its pid, or None if it has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return fields[19] if fields and fields[0] not in (b"Z", b"X") else None


def open_polled(pid: int, started: bytes | None) -> int:
    """A new descriptor that becomes readable soon after any process ends, on any kernel."""
    read_end, write_end = os.pipe()
    arguments = (hold(write_end), pid, started)
    threading.Thread(target=_close_after, args=arguments, name="cump-sentinel", daemon=True).start()
    return read_end


def _close_after(write_end: Descriptor, pid: int, started: bytes | None) -> None:
    while started and write_end.is_ours():
        with contextlib.suppress(OSError):  # No descriptor is free just now.
            if start_time(pid) != started:
                break
        time.sleep(0.02)
    write_end.close()
    _held.discard(write_end)


def replace_with_pidfd(sentinel: int, pid: int) -> None:
    """Where none can be had, the pipe stays."""
    with contextlib.suppress(OSError):
        if (fd := _core.open_pidfd(pid)) >= 0:
            try:
                os.dup2(fd, sentinel, inheritable=False)
            finally:
                os.close(fd)


@functools.cache
def has_pidfd() -> bool:
    if (fd := _core.open_pidfd(os.getpid())) >= 0:
        os.close(fd)
    return fd >= 0


@functools.cache
def _own_pipe() -> tuple[Descriptor, Descriptor]:
    read_end, write_end = os.pipe()
    return Descriptor(read_end), hold(write_end)


def _let_go() -> None:
    _own_pipe.cache_clear()
    while _held:
        _held.pop().close()


_forks.in_child(_let_go)
if not has_pidfd():
    _own_pipe()  # It lasts as long as the process, so it shouldn't look like a leak of the first worker's.
