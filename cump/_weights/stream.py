"""WeightStream: new versions of a model's weights, through two buckets of memory.

A version has a broadcast of its own, which is announced on the stream's. Each announcement and bucket carries
a *receipt*: a flag that exists until every receiver has dropped it, or has died. That is all that the sender
waits for, so nothing that a receiver does or suffers can wedge it. In turn the sender keeps a flag whose end
tells the receivers that no more will come.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Generator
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


class _Tensors:
    """One version's pairs. Its receiver can end it, since a traceback may keep it half read."""

    def __init__(self, pairs: Generator[tuple[str, Any], None, None]) -> None:
        self._pairs, self._is_cut_short, self._has_ended = pairs, False, False

    def __iter__(self) -> _Tensors:
        return self

    def __next__(self) -> tuple[str, Any]:
        if self._is_cut_short and not self._has_ended:  # A part must never pass for the whole.
            raise ValueError("the rest of this version was given up; call tensors() for the next one")
        try:
            return next(self._pairs)
        except StopIteration:
            self._has_ended = True
            raise
        except BaseException:
            self._is_cut_short = True
            self._pairs.close()
            raise

    def close(self) -> None:
        """Give up the rest of this version."""
        self._is_cut_short = True
        self._pairs.close()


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

    def tensors(self, timeout: float | None = None) -> _Tensors:
        """The next version as (name, tensor) pairs. Each tensor is the caller's own."""
        from cump._weights import receiving

        self._give_up_unfinished()
        pairs = _Tensors(receiving.tensors(self._announcements, timeout))
        self._unfinished.add(pairs)
        return pairs

    def close(self) -> None:
        """Leave the stream."""
        self._announcements.close()
        with contextlib.suppress(ValueError):  # Another thread is waiting in one, and the close wakes it.
            self._give_up_unfinished()

    def __enter__(self) -> WeightReceiver:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
