"""What all the ends of a WeightStream have in common."""

from __future__ import annotations

import queue
import secrets
from typing import Any

from cump import _core
from cump._errors import ShutDown
from cump._transport.broadcast import Broadcast, Subscription
from cump._transport.lifecycle import KEPT
from cump._transport.queues import Queue


class Route:
    def __init__(self, name: str | None) -> None:
        self.name = f"weights: {secrets.token_hex(16) if name is None else name}"
        self.announcements = Broadcast(0, share=None, name=None if name is None else self.name)
        self.kept = Queue(1, overflow="drop_oldest", name=None if name is None else KEPT + self.name)

    @property
    def identity(self) -> object:
        """The same in each process that has this stream, and in no other on any node."""
        return tuple(_core.joined() or ()), self.announcements._handle.id

    def count(self, number: int | None) -> int:
        """The number of a new version. Only the sender whose turn it is may ask."""
        last = self.kept._handle.tally(_core.LENGTH, 0)
        number = last + 1 if number is None else number
        self.kept._handle.tally(_core.LENGTH, number - last)
        return number


class Inbox:
    """A receiver's end, and what it remembers of the last version that it took."""

    def __init__(self, announcements: Subscription, kept: Queue) -> None:
        self.announcements = announcements
        self.kept: Queue | None = kept  # None once closed.
        self.serial = 0  # Unlike a number, which is the sender's choice, it is never used twice.
        self.number: int | None = None
        self.layout: Any = None

    def is_quiet(self) -> bool:
        """It has no announcement, and has not ended."""
        watches = _core.WaitSet()
        watches.add(self.announcements._handle, 0, 0)
        return not watches.poll(0)

    def find_kept(self) -> Any:
        """The kept version, unless it has been taken here: its serial, number, description and loads."""
        self.announcements._watch_as()  # Raises if closed.
        try:
            kept = (holder := self.kept) and holder._handle.peek(0)
        except (queue.Empty, ShutDown):
            return None
        return kept if kept and kept[0] != self.serial else None
