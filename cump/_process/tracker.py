"""The descriptor of multiprocessing's resource tracker, which a parent passes to each worker."""

from __future__ import annotations

from multiprocessing import resource_tracker
from typing import Any

from cump._process.descriptor import Descriptor

_tracker: Any = resource_tracker._resource_tracker
_known: tuple[Descriptor, int | None] | None = None  # With the tracker's pid, which only its parent has.


def adopt(fd: int) -> None:
    global _known
    _tracker._fd = fd
    _known = (Descriptor(fd), _tracker._pid)


def descriptor() -> int:
    """The tracker's descriptor. multiprocessing tests its number by writing to it, whoever has it now."""
    with _tracker._lock:
        known, pid = _known or (None, None)
        if known and (known.number, pid) == (_tracker._fd, _tracker._pid) and not known.is_ours():
            _tracker._fd = None
    fd: int = _tracker.getfd()
    with _tracker._lock:
        adopt(fd)
    return fd
