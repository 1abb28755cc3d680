"""torch's sharing strategy. It governs the memory that torch shares itself; cump's queues need none."""

from __future__ import annotations

import sys

from cump._imports import after_import

_TORCH = "torch.multiprocessing"

_until_torch = "file_descriptor"


def get_all_sharing_strategies() -> set[str]:
    return {"file_descriptor", "file_system"}


def get_sharing_strategy() -> str:
    return str(sys.modules[_TORCH].get_sharing_strategy()) if _TORCH in sys.modules else _until_torch


def set_sharing_strategy(new_strategy: str) -> None:
    """Set torch's strategy, now or when torch is imported."""
    global _until_torch
    if new_strategy not in (known := get_all_sharing_strategies()):
        # The type is torch's.
        raise AssertionError(f"invalid sharing strategy {new_strategy!r}, expected one of {sorted(known)}")
    _until_torch = new_strategy
    after_import(_TORCH, lambda module: module.set_sharing_strategy(new_strategy))
