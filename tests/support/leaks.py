"""Counts of what a test might leave behind: child processes, descriptors and blocks."""

import contextlib
import functools
import gc
import os
import sys
import time
from multiprocessing import forkserver, resource_tracker

import psutil

# These live as long as the test session, whichever test starts them.
SESSION_PROCESSES = ("multiprocessing.resource_tracker", "multiprocessing.forkserver", "cump-keeper")


def child_processes():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            zombie = child.status() == psutil.STATUS_ZOMBIE
            description = f"{child.pid} {child.name()} {'(zombie)' if zombie else ' '.join(child.cmdline())}"
            if not any(name in description for name in SESSION_PROCESSES):
                found.append(description)
    return found


def descriptors():
    """What each open descriptor points to, less those that the standard library keeps for good."""
    kept = {resource_tracker._resource_tracker._fd, forkserver._forkserver._forkserver_alive_fd}
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(FileNotFoundError):
            target = os.readlink(f"/proc/self/fd/{fd}")
            if fd not in kept and "/pym-" not in target:
                found.append(f"{fd} -> {target}")
    return found


@functools.cache
def _join_domain(cump):
    """Open the descriptors that a member keeps for life."""
    queue = cump.Queue()
    queue.put(None)
    queue.get()
    queue.close()


class Census:
    """What exists now, to compare with what exists after a test."""

    def __init__(self, uses_gpu):
        # The CUDA driver opens descriptors of its own whenever it likes.
        self._counts_descriptors = not uses_gpu
        self._cump = sys.modules.get("cump")
        if self._cump:
            _join_domain(self._cump)
        self._before = self._take()

    def _take(self):
        found = {"processes": child_processes()}
        if self._cump:
            self._cump.empty_cache()
            found["blocks"] = range(self._cump.stats()["blocks"])
        # A test that is the first to import cump opens the descriptors of a member.
        if self._counts_descriptors and self._cump is sys.modules.get("cump"):
            found["descriptors"] = descriptors()
        return found

    def _leaks(self):
        found = self._take()
        opened = set(found.get("descriptors", ())) - set(self._before.get("descriptors", ()))
        if any("/dev/nvidia" in each for each in opened):
            del found["descriptors"]  # A library has looked for GPUs, and the driver keeps pipes too.
        return [
            f"{len(now) - len(self._before[kind])} more {kind}: "
            f"{self._cump.stats() if kind == 'blocks' else sorted(set(now) - set(self._before[kind]))}"
            for kind, now in found.items()
            if len(now) > len(self._before[kind])
        ]

    def assert_nothing_leaked(self, timeout=10):
        """A dead process's memory comes back a little after its death, so this polls."""
        deadline = time.monotonic() + timeout
        while leaks := self._leaks():
            assert time.monotonic() < deadline, "the test leaked\n" + "\n".join(leaks)
            gc.collect()
            time.sleep(0.01)
