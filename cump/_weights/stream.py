"""WeightStream: new versions of a model's weights, through two buckets of memory.

A version has a broadcast of its own, which is announced on the stream's. Each announcement and bucket carries
a *token*: a flag that exists until every receiver has dropped it, or has died. That is all that the sender
waits for, so nothing that a receiver does or suffers can wedge it. In turn the sender keeps a flag whose end
tells the receivers that no more will come.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from cump._process import settings
from cump._transport import devices
from cump._transport.broadcast import Broadcast, Subscription

_LEAST_BUCKET = 256  # Bytes. A bucket is a multiple of this, so that no element is split.


class WeightStream:
    """Sends versions of a model's weights to any number of receivers, in `2 * bucket_bytes` of memory.

    The buckets are on `device`, by default where the weights are, or on the host if some receiver has no use
    for that GPU. Processes of one domain that give the same `name` get the same stream.
    """

    __module__ = "cump"

    def __init__(
        self, bucket_bytes: int = 512 * 2**20, *, device: Any = None, name: str | None = None
    ) -> None:
        if (bucket_bytes := settings.positive("bucket_bytes", bucket_bytes)) < _LEAST_BUCKET:
            raise ValueError(f"bucket_bytes must be at least {_LEAST_BUCKET}, not {bucket_bytes}")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"a name must be a str, not {type(name).__name__}")
        self._bucket_bytes = bucket_bytes // _LEAST_BUCKET * _LEAST_BUCKET
        self._place = None if device is None else devices.Place.of(device)
        self._announcements = Broadcast(0, name=None if name is None else f"weights: {name}")
        self._recent: list[int] = []

    def send(self, source: Any, timeout: float | None = None) -> None:
        """Send a module, a dict, or any iterable of (name, tensor), and return once every receiver has it.

        Tensors are read as the current stream leaves them. An iterable is asked for each tensor only once
        the one before has been copied, so it may use one buffer for all.
        """
        from cump._weights import sending

        device = self._place and self._place.here()
        sending.send(self._announcements, source, self._bucket_bytes, device, timeout, self._recent)

    def subscribe(self) -> WeightReceiver:
        """Receive every version that is sent from now on. A sender waits for it until it is closed."""
        return WeightReceiver(self._announcements.subscribe())


class _Tensors(itertools.chain):  # type: ignore[type-arg]
    """One version's pairs. Its `next` runs no Python code, whose frame a traceback could keep half read."""

    close: Callable[[], None]


def _check_whole(ended: list[bool]) -> None:
    """Follows the pairs, so that a part never passes for the whole."""
    if not ended:
        raise ValueError("the rest of this version was given up; call tensors() for the next one")


class WeightReceiver:
    """One receiver's view of a WeightStream. Sending it to another process hands it over."""

    def __init__(self, announcements: Subscription) -> None:
        self._announcements = announcements
        self._unfinished: weakref.WeakSet[_Tensors] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightReceiver, (self._announcements,)

    def _give_up_unfinished(self) -> None:
        for pairs in list(self._unfinished):
            pairs.close()

    def load(self, target: Any, timeout: float | None = None) -> None:
        """Copy the next version into a module's or a dict's own tensors, converting as `copy_` does."""
        from cump._weights import receiving

        self._give_up_unfinished()
        receiving.load(self._announcements, target, timeout)

    def tensors(self, timeout: float | None = None) -> Iterator[tuple[str, Any]]:
        """The next version as (name, tensor) pairs. Each tensor is the caller's own."""
        from cump._weights import receiving

        self._give_up_unfinished()
        ended: list[bool] = []
        generator = receiving.tensors(self._announcements, timeout, ended)
        pairs = _Tensors(generator, iter(functools.partial(_check_whole, ended), None))
        pairs.close = generator.close
        self._unfinished.add(pairs)
        return pairs

    def close(self) -> None:
        """Leave the stream."""
        self._announcements.close()
        with contextlib.suppress(ValueError):  # Another thread is in one, and will end it.
            self._give_up_unfinished()

    def __enter__(self) -> WeightReceiver:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
