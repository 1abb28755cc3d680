"""Starting a fresh interpreter that runs one of cump's entry points."""

from __future__ import annotations

import marshal
import os
import pickle
import sys
from typing import Any

from cump import _core
from cump._compat import cpython, processes

# Ctrl-C is held back until the entry point is ready for it, and cump may only be on the parent's sys.path.
_PROGRAM = (
    cpython.BLOCK_INTERRUPTS + "; import marshal, sys; "
    "sys.path[:] = marshal.load(open({fds[0]}, 'rb', closefd=False)); "
    "from cump._process.{entry} import main; main({fds})"
)


def search_path() -> list[str]:
    here = processes.original_folder()
    return [str(entry) or here for entry in sys.path if isinstance(entry, str)]


def command() -> list[bytes]:
    return [os.fsencode(word) for word in (processes.get_executable(), *processes.interpreter_flags())]


def write_launch_file(instructions: object) -> int:
    """Return a memory file that holds `instructions`. Unlike a pipe, it never makes its writer wait."""
    data = marshal.dumps(search_path()) + pickle.dumps(instructions)
    fd = _core.new_launch_file()
    try:
        with open(fd, "wb", closefd=False) as file:
            file.write(data)
        os.lseek(fd, 0, os.SEEK_SET)
    except BaseException:
        os.close(fd)
        raise
    return fd


def read_launch_file(fd: int) -> Any:
    """Return the instructions, and leave the file's position at its end."""
    with open(fd, "rb", closefd=False) as file:
        file.seek(0)
        marshal.load(file)
        return pickle.loads(file.read())


def start(entry: str, fds: list[int], environment: list[bytes]) -> int:
    """Call `main(fds)` of the module `entry` in a new process, and return its pid.

    The first descriptor is the launch file.
    """
    program = _PROGRAM.format(entry=entry, fds=fds).encode()
    return _core.launch([*command(), b"-c", program], environment, sorted(set(fds)))
