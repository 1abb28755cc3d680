from __future__ import annotations

import contextlib
from typing import Any, NoReturn, cast

from cump import _core
from cump._endpoint import Reader, Writer, _Closed
from cump._errors import DomainError
from cump._pickling import Departing


class Subscription(Reader, Departing):
    """One reader's view of a Broadcast. It reads like a Queue.

    Sending it to another process hands it over: it is closed here, and ends with that process.
    """

    __module__ = "cump"

    def __init__(self, handle: _core.Handle) -> None:
        self._attach(handle)

    def close(self) -> None:
        """Leave the broadcast, and release the messages not yet read."""
        if not self._closed:
            with contextlib.suppress(DomainError):
                self._handle.command(_core.UNSUBSCRIBE)
            super().close()

    def __enter__(self) -> Subscription:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pack(self) -> tuple[Any, ...]:
        if self._closed:
            raise ValueError(
                "this subscription is closed, or was sent to another process; subscribe() for each reader"
            )
        self._handle.command(_core.HAND_OVER)
        return super().__reduce__()

    def _depart(self) -> None:
        self._handle = cast(_core.Handle, _Closed("this subscription was sent to another process, so it"))

    def _reduce_for(self, packer: _core.Packer) -> tuple[Any, ...]:
        packer.when_sent(self._depart)
        return self._pack()

    def __reduce__(self) -> tuple[Any, ...]:
        reduced = self._pack()
        self._depart()
        return reduced


def _refuse_to_read(broadcast: object) -> NoReturn:
    raise AttributeError("a Broadcast only sends; call subscribe() before the first put, and read from that")


class Broadcast(Writer):
    """Sends each message to every subscriber, all of whom read the same memory.

    The options are Queue's; the bounds apply to each subscription.
    """

    __module__ = "cump"

    def __init__(
        self,
        maxsize: int = 2,
        *,
        max_bytes: int | None = None,
        overflow: str = "block",
        device: Any = None,
        share: bool | None = False,
        name: str | None = None,
    ) -> None:
        self._open(_core.BROADCAST, maxsize, max_bytes, overflow, device, share, name)

    def subscribe(self) -> Subscription:
        """Receive what is put from now on; with overflow="drop_oldest", from the newest message on."""
        self._become_reader()
        return Subscription(self._handle.subscribe())

    get = get_nowait = get_many = aget = property(_refuse_to_read)
