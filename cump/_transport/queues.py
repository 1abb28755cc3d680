from __future__ import annotations

from types import GenericAlias
from typing import Any

from cump._transport.endpoint import Reader, Writer


class Queue(Writer, Reader):
    """A first-in, first-out queue between processes, for any picklable object with tensors in it.

    `maxsize` and `max_bytes` bound the undelivered messages; at the bound, `overflow` says whether `put`
    blocks or evicts the oldest. With `device`, senders copy tensors to that device. `share` is the default
    for `put`. Processes of one domain that give the same `name` get the same queue. Up to `reserve` bytes of
    the memory that its messages use stay mapped and ready for as long as it lives.
    """

    __module__ = "cump"

    def __init__(
        self,
        maxsize: int = 0,
        *,
        max_bytes: int | None = None,
        overflow: str = "block",
        device: Any = None,
        share: bool | None = None,
        name: str | None = None,
        reserve: int = 0,
    ) -> None:
        self._open(0, maxsize, max_bytes, overflow, device, share, name, reserve)

    def __class_getitem__(cls, item: Any) -> GenericAlias:
        return GenericAlias(cls, item)
