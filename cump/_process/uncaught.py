"""Whether the program is exiting because of an exception that nothing caught."""

from __future__ import annotations

import dis
import sys
from types import FrameType, TracebackType

from cump._compat import cpython


def exception() -> BaseException | None:
    """At exit, the exception that ended the main program, if one did.

    The interpreter stores it in sys.last_value, whatever sys.excepthook is. Consoles, debuggers and test
    runners store exceptions there too, but those never left the program's outermost frame.
    """
    entry: TracebackType | None = getattr(sys, "last_traceback", None)
    if entry and _is_outermost(entry.tb_frame) and _left_its_frame(entry) and not _had_prompt(entry.tb_frame):
        return getattr(sys, "last_value", None)
    return None


def _is_outermost(frame: FrameType) -> bool:
    # A finished coroutine has no caller either.
    return frame.f_back is None and frame.f_code.co_name in cpython.OUTERMOST_CODE


def _left_its_frame(entry: TracebackType) -> bool:
    """Whether the frame stopped where the exception reached it, or where a handler raised it again."""
    frame = entry.tb_frame
    operation, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    name = dis.opname[operation]
    return frame.f_lasti == entry.tb_lasti or name == "RERAISE" or (name, argument) == ("RAISE_VARARGS", 0)


def _had_prompt(frame: FrameType) -> bool:
    """Whether the interpreter went on to its own prompt. Other consoles also set sys.ps1."""
    return hasattr(sys, "ps1") and (bool(sys.flags.inspect) or frame.f_code.co_filename.startswith("<stdin"))
