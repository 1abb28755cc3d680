"""Carries what workers print to the notebook cell that is running.

A kernel shows only what is written to its own sys.stdout and sys.stderr. So its workers write to two pipes,
which one thread copies to those streams.
"""

from __future__ import annotations

import _thread
import codecs
import contextlib
import os
import sys
import threading
from multiprocessing.connection import wait

_READ_SIZE = 1 << 20  # More than a pipe holds, so that one read takes everything.


class _Relay:
    def __init__(self) -> None:
        pipes = {"stdout": os.pipe(), "stderr": os.pipe()}
        self.write_ends = (pipes["stdout"][1], pipes["stderr"][1])
        decoder = codecs.getincrementaldecoder("utf-8")
        self._sources = {fd: (name, decoder("replace")) for name, (fd, _) in pipes.items()}
        self._copying = threading.RLock()
        for fd in self._sources:
            os.set_blocking(fd, False)
        # ipykernel 6 sends the output of a threading.Thread to the cell that started it, for good.
        _thread.start_new_thread(self._run, ())

    def _run(self) -> None:
        while wait(list(self._sources)):
            self.drain()

    def drain(self) -> None:
        with self._copying:
            for fd, (name, decoder) in self._sources.items():
                # The pipe may be empty, and the stream closed or None.
                with contextlib.suppress(OSError, ValueError, AttributeError):
                    text = decoder.decode(os.read(fd, _READ_SIZE))
                    getattr(sys, name).write(text)


_relay: _Relay | None = None
_starting = threading.Lock()


def _forget_relay() -> None:
    global _relay, _starting
    _relay, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_relay)


def notebook_streams() -> tuple[int, int] | None:
    """The descriptors that a worker should print to, or None outside a notebook."""
    global _relay
    ipython = sys.modules.get("IPython")
    if not ipython or not hasattr(ipython.get_ipython(), "kernel"):
        return None
    with _starting:
        _relay = _relay or _Relay()
    return _relay.write_ends


def drain() -> None:
    """Show everything that workers have printed so far."""
    if _relay:
        _relay.drain()
