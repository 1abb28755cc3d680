"""Names of devices. Nothing here makes a CUDA context."""

from __future__ import annotations

import operator
import os
import re
import sys
from typing import Any, NamedTuple

from cump import _core
from cump._errors import DeviceError

HOST = _core.HOST

_default: int | None = None


def set_default(ordinal: int) -> None:
    global _default
    _default = None if ordinal == HOST else ordinal


def current() -> int | None:
    """This process's current GPU, if it has chosen one."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is not None and cuda.is_initialized():
        return int(cuda.current_device())
    return _default


def parse(device: Any) -> int:
    """HOST or a GPU's ordinal, for "cpu", "cuda", "cuda:1", 1 or a torch.device."""
    if hasattr(device, "__index__") and not isinstance(device, bool):
        device = f"cuda:{operator.index(device)}"
    elif not isinstance(device, str) and type(device).__module__ != "torch":
        raise TypeError(f"a device is a str, an int or a torch.device, not {device!r}")
    match = re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,4}))?", str(device))
    if not match:
        raise ValueError(f"unknown device {device!r}: use 'cpu', 'cuda' or 'cuda:N'")
    if match[1] == "cpu":
        return HOST
    return int(match[2]) if match[2] else current() or 0


def name(ordinal: int) -> str:
    return "cpu" if ordinal == HOST else f"cuda:{ordinal}"


def _visible() -> list[str] | None:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if listed is None else [entry.strip() for entry in listed.split(",") if entry.strip()]


class Place(NamedTuple):
    """A device as one process numbers it, in a form that means the same GPU to another.

    Asking the driver for a UUID would start CUDA in a process that has only made a queue, so this keeps the
    numbering instead.
    """

    ordinal: int
    visible: list[str] | None

    @classmethod
    def of(cls, device: Any) -> Place:
        return cls(parse(device), _visible())

    def here(self) -> int:
        mine = _visible()
        if self.ordinal == HOST or mine == self.visible:
            return self.ordinal
        entries = [str(self.ordinal)] if self.visible is None else self.visible[self.ordinal :]
        entry = entries[0] if entries else "?"
        if mine is None and entry.isdecimal():
            return int(entry)
        if mine is not None and entry in mine:
            return mine.index(entry)
        for gpu in _core.driver_info()["gpus"] if entry.startswith("GPU-") else ():
            if gpu["uuid"].startswith(entry):
                return int(gpu["ordinal"])
        raise DeviceError(
            f"the queue's device, {name(self.ordinal)} where the queue was made, is not among this process's "
            f"GPUs; add {entry} to its CUDA_VISIBLE_DEVICES"
        )
