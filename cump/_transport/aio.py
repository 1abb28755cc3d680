"""Waits for a queue on behalf of an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Any

_SLICE = 0.1  # Seconds that the thread may outlast a cancelled wait.


async def until(is_ready: Callable[[float, Any], bool], argument: object) -> None:
    """Return once `is_ready(timeout, argument)`, which must take nothing, is true or raises.

    Each wait has its own thread, because many long ones would use up the loop's default executor.
    """
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    abandoned = threading.Event()

    def watch() -> None:
        with contextlib.suppress(Exception):  # The caller's next attempt meets the same error.
            while not abandoned.is_set() and not is_ready(_SLICE, argument):
                pass
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(ready.set)

    threading.Thread(target=watch, name="cump-await", daemon=True).start()
    try:
        await ready.wait()
    finally:
        abandoned.set()
