"""Telling an error that a signal's handler has raised from one that the interrupted code has."""

from __future__ import annotations

import signal
import traceback

_DEEPEST_CAUSE = 8


def is_interruption(error: BaseException | None) -> bool:
    """Whether a signal's handler raised `error`, or the one that it was raised `from`."""
    for _ in range(_DEEPEST_CAUSE):
        if error is None:
            break
        if isinstance(error, KeyboardInterrupt) or _has_handlers_frame(error):
            return True
        error = error.__cause__
    return False


def _has_handlers_frame(error: BaseException) -> bool:
    """A handler that is no longer installed is known by its argument: the frame that it has interrupted."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        values = [item for value in frame.f_locals.values() for item in _items(value)]
        if frame.f_code in handlers or (frame.f_back and any(value is frame.f_back for value in values)):
            return True
    return False


def _items(value: object) -> tuple[object, ...]:
    return value[:4] if type(value) is tuple else (value,)
