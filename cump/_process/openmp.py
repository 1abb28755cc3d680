"""After a fork, GNU OpenMP would wait forever for the threads of an earlier parallel region."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import signal
import warnings
from pathlib import Path

_PAUSE = "omp_pause_resource_all"  # From GCC 9. Some wheels, such as torch 2.4's, bundle an older library.
_PAUSE_HARD = 2
_PATIENCE = 5  # Seconds.


def prepare_for_fork() -> bool:
    """Stop OpenMP's threads, and say whether a forked child can then use it."""
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    for path in {line.split(maxsplit=5)[-1] for line in lines if "/libgomp" in line}:
        try:
            library = ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
        except OSError:
            continue
        if hasattr(library, _PAUSE):
            library[_PAUSE](_PAUSE_HARD)
        elif _hangs_in_a_child(library):
            return False
    return True


def _hangs_in_a_child(library: ctypes.CDLL) -> bool:
    """Nothing else tells whether it has threads."""
    has_finished = mmap.mmap(-1, 1)  # An exit status would be lost where SIGCHLD is ignored.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
            signal.alarm(_PATIENCE)
            library.GOMP_parallel_start(library.omp_get_thread_num, None, 2)
            library.GOMP_parallel_end()
            has_finished[0] = True
        finally:
            os._exit(0)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
    return not has_finished[0]
