"""Tensor queues and worker pools for CUDA and host memory, beside torch.multiprocessing."""

from importlib.util import find_spec as _find_spec

if _find_spec("cump._core") is None:
    raise ImportError(
        f"cump's C extension is not built in {__path__[0]}. Run `pip install -e .` in the checkout, "
        "or import an installed cump from another folder."
    )

from cump import _wiring
from cump._broadcast import Broadcast, Subscription
from cump._domain import connect
from cump._errors import (
    DeviceError,
    DomainError,
    Error,
    OutOfMemoryError,
    ProducerDied,
    ShutDown,
    WorkerDied,
)
from cump._event import Event
from cump._memory import empty_cache, stats
from cump._queue import Queue
from cump._shared import empty, is_shared, record_stream, share_
from cump._workers.info import worker_info
from cump._workers.pool import Pool
from cump._workers.process import Process
from cump._workers.spawn import spawn

__version__ = "0.1.0"

__all__ = [
    "Broadcast",
    "DeviceError",
    "DomainError",
    "Error",
    "Event",
    "OutOfMemoryError",
    "Pool",
    "Process",
    "ProducerDied",
    "Queue",
    "ShutDown",
    "Subscription",
    "WorkerDied",
    "connect",
    "empty",
    "empty_cache",
    "is_shared",
    "record_stream",
    "share_",
    "spawn",
    "stats",
    "worker_info",
]

_wiring.install()
