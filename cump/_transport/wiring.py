"""Gives the C extension the Python objects that it calls and raises."""

from __future__ import annotations

import queue
import signal
import traceback
import warnings

from cump import _core, _errors
from cump._transport import captures, children, domain, frameworks, handles, lifecycle, pickling

_has_warned_of_fallback = False


def _warn_of_losses(count: int) -> None:
    warnings.warn(
        f"cump dropped {count} message(s) whose CUDA tensors were lost: the sender was killed, or its CUDA "
        "context failed, before they were safe in shared memory",
        RuntimeWarning,
        stacklevel=3,
    )


def _warn_of_fallback(is_forced: bool) -> None:
    global _has_warned_of_fallback
    if not _has_warned_of_fallback:
        _has_warned_of_fallback = True
        cause = "CUMP_CUDA_TRANSPORT=host" if is_forced else "this platform can't share GPU memory"
        warnings.warn(
            f"cump sends CUDA tensors through pinned host memory, which is slower, because {cause}",
            RuntimeWarning,
            stacklevel=3,
        )


def _need_torch(with_cuda: bool) -> None:
    frameworks.load("torch")
    if with_cuda:
        from cump._transport.frameworks import torch_cuda

        torch_cuda.start()


def _is_interruption(error: BaseException) -> bool:
    """Whether a signal's handler raised `error`. A handler is passed the frame that it has interrupted."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        values = [item for value in frame.f_locals.values() for item in _items(value)]
        if frame.f_code in handlers or (frame.f_back and any(value is frame.f_back for value in values)):
            return True
    return isinstance(error, KeyboardInterrupt)


def _items(value: object) -> tuple[object, ...]:
    return value[:4] if type(value) is tuple else (value,)


def install() -> None:
    _core.configure(
        Empty=queue.Empty,
        Full=queue.Full,
        ShutDown=_errors.ShutDown,
        ProducerDied=_errors.ProducerDied,
        OutOfMemoryError=_errors.OutOfMemoryError,
        DeviceError=_errors.DeviceError,
        DomainError=_errors.DomainError,
        encode=pickling.encode,
        decode=pickling.decode,
        is_interruption=_is_interruption,
        warn_of_losses=_warn_of_losses,
        warn_of_fallback=_warn_of_fallback,
        start_sweeper=lifecycle.start_sweeper,
        load_torch=frameworks.load_torch_if_imported,
        need_torch=_need_torch,
    )
    domain.choose_address()
    handles.install()
    lifecycle.install()
    children.install()
    captures.install()
    frameworks.watch_streams()
