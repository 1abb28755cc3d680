"""The start method that the program has chosen.

It is kept apart from the standard library's, which turns into "fork" as soon as any library makes a lock.
"""

from __future__ import annotations

DEFAULT = "spawn"
ALL = (DEFAULT, "fork", "forkserver")
NAME = "cump"  # What cump's spawn context is called among the standard library's.

chosen: str | None = None


def current() -> str:
    return chosen or DEFAULT
