"""A *slot* is a name in the domain with at most one value. Whoever has claimed it may give it that."""

from __future__ import annotations

from cump import _core
from cump._transport import domain


def open_slot(kind: int, name: str) -> _core.Handle:
    """A handle of its own, whose claim ends with it. Each kind has its own names, as queues have."""
    digest = bytes([kind >> 9]) + domain.digest_of(name)[::-1][1:]
    domain.ensure()
    label = name.replace("\0", "?").encode(errors="replace")
    return _core.new_queue(0, 0, 0, kind, digest, label, "").keep_private()
