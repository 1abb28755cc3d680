"""One rank's part in a broadcast, from its start to the rank's departure."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
import weakref
from pathlib import Path
from typing import Any

import numpy as np

import cump
from cump import _core
from cump._compat import processes
from cump._process import uncaught
from cump._transport import memory
from cump.distributed._link import Pace
from cump.distributed._node import Node
from cump.distributed._relay import Relay

_LEFT = float("inf")
_BEAT = np.dtype(np.float64)


def _has_ended(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in (b"Z", b"X")
    except (FileNotFoundError, ProcessLookupError):
        return True
    except OSError:
        return False


class Roll:
    """The ranks of one node, each of which notes the time in shared memory to show that it still runs."""

    def __init__(self, pids: dict[int, int]) -> None:
        self._pids = pids
        self._memory: Any = memory.allocate(len(pids) * _BEAT.itemsize, _core.HOST)
        for rank in pids:
            self.note(rank, 0)

    def _beats(self) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
        return np.ndarray((len(self._pids),), _BEAT, self._memory)

    def note(self, rank: int, when: float) -> None:
        self._beats()[list(self._pids).index(rank)] = when

    def find_absent(self, patience: float) -> str | None:
        beats = self._beats()
        for index, (rank, pid) in enumerate(self._pids.items()):
            if _has_ended(pid) and beats[index] != _LEFT:  # In this order: a rank notes, and then exits.
                return f"rank {rank} (pid {pid}) has died; see its exit code, and restart the job"
            if 0 < beats[index] < time.monotonic() - patience:
                return f"rank {rank} (pid {pid}) has been stuck for {patience:g} s; restart the job"
        return None


class Member:
    """Watches the node's other ranks and runs the relay, if it has one, until the broadcast ends."""

    def __init__(self, rank: int, src: int, node: Node, roll: Roll, relay: Relay | None, pace: Pace) -> None:
        self.rank, self.src, self.node, self.pid = rank, src, node, os.getpid()
        self._roll, self._relay, self._pace = roll, relay, pace
        self.subscriptions: weakref.WeakSet[cump.Subscription] = weakref.WeakSet()
        self._has_closed = False
        self._has_left = threading.Event()
        self._has_relayed = threading.Event()  # Thread.join, if interrupted, may mark a live thread as ended.
        if relay or rank == src:  # Its readers then learn of its death even if no other rank is there to see.
            node.channel._handle.command(_core.PRESUME_PRODUCER)
        roll.note(rank, time.monotonic())
        self._relaying = threading.Thread(target=self._run_relay, name="cump-relay", daemon=True)
        self._watching = threading.Thread(target=self._watch, name="cump-watch", daemon=True)
        _members.add(self)
        _leave_at_exit()
        self._relaying.start()
        self._watching.start()

    def _run_relay(self) -> None:
        try:
            if self._relay:
                self._relay.run()
        finally:
            self._has_relayed.set()

    def _watch(self) -> None:
        with contextlib.suppress(cump.DomainError):
            while not self._has_left.wait(self._pace.tick) and not self.node.ended.is_set():
                self._roll.note(self.rank, time.monotonic())
                if reason := self._roll.find_absent(self._pace.patience):
                    self.node.fail(reason)
        self._roll.note(self.rank, _LEFT)
        self._relaying.join()
        _members.discard(self)

    def _fail(self, reason: str) -> None:
        """A reader learns of a death before the watcher does, so that may be the true reason."""
        with contextlib.suppress(cump.DomainError):  # With the keeper gone, every reader knows.
            self.node.fail(self._roll.find_absent(self._pace.patience) or reason)

    def _unread(self) -> list[cump.Subscription]:
        """This rank's own subscriptions that may be what its relay is waiting for."""
        unread = []
        for subscription in list(self.subscriptions) if self._relay and self._relay.is_held_up else ():
            with contextlib.suppress(ValueError, cump.DomainError):  # It is closed, or the keeper has gone.
                if not subscription.empty():
                    unread.append(subscription)
        return unread

    def leave(self, cause: BaseException | None) -> None:
        """`cause` is what cut this rank's work short: SystemExit for a plain exit, and None for close()."""
        try:
            if cause is None:
                if self.rank == self.src:
                    self.node.end()
            elif not isinstance(cause, SystemExit):
                self._fail(f"rank {self.rank} failed with {type(cause).__name__}: {cause}")
            elif (self._relay or self.rank == self.src) and not self._has_closed:
                self._fail(
                    f"rank {self.rank} exited while the broadcast needed it; call close() on every rank"
                )
            while not self._has_relayed.wait(self._pace.tick):
                if self._has_closed:  # This is the exit, and nobody will read them now.
                    for subscription in self._unread():
                        subscription.close()
                elif cause is None and self._unread():  # The caller may read next, while the relay goes on.
                    self._has_closed = True
                    return
        finally:
            if self._has_relayed.is_set():
                self._has_left.set()
                self._watching.join()
        if cause is None and self._relay and self._relay.undelivered:
            raise cump.DomainError(
                f"{self._relay.undelivered} message(s) did not reach every node: {self._relay.failure}"
            )


_members: set[Member] = set()
_exiting_pid = 0


def is_open(name: str) -> bool:
    """Whether this rank is part of a broadcast of that name that has yet to end."""
    return any(member.node.name == name and not member.node.ended.is_set() for member in list(_members))


def _leave_all() -> None:
    """A thread that is still inside a collective when the interpreter ends would abort the process."""
    error = uncaught.exception()
    for member in list(_members):
        if member.pid == os.getpid():
            member.leave(SystemExit() if error is None else error)


def _leave_at_exit() -> None:
    global _exiting_pid
    if _exiting_pid != os.getpid():
        _exiting_pid = os.getpid()
        atexit.register(_leave_all)
        # A multiprocessing child waits for its own children first, and they may be waiting for this.
        processes.Finalize(None, _leave_all, exitpriority=20)
