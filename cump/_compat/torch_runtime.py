"""The private parts of torch's CUDA start-up, collation and process groups. Importing this loads no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

THREAD_NAMING = ("_get_thread_name", "_set_thread_name")
"""Functions of torch.multiprocessing that loaders in other libraries call."""


def when_cuda_starts(torch: Any, action: Callable[[], object]) -> None:
    """Call `action` once torch has initialised CUDA for a reason of its own."""
    torch.cuda._lazy_call(action)


def collate(batch: Sequence[Any], stack: Callable[[Any], Any]) -> Any:
    """As `default_collate`, with `stack` for each list of tensors. Where that gives None, torch stacks."""
    import torch
    from torch.utils.data._utils import collate as standard

    def rule(tensors: Any, *, collate_fn_map: Any) -> Any:
        stacked = stack(tensors)
        return (
            standard.collate_tensor_fn(tensors, collate_fn_map=collate_fn_map) if stacked is None else stacked
        )

    rules = dict(standard.default_collate_fn_map)
    if rules.get(torch.Tensor) is standard.collate_tensor_fn:  # The program may have a rule of its own.
        rules[torch.Tensor] = rule
    return standard.collate(batch, collate_fn_map=rules)


def store_of(group: Any) -> Any:
    from torch.distributed import distributed_c10d

    return distributed_c10d._get_process_group_store(group)


def timeouts_of(group: Any) -> list[timedelta]:
    """Those of a process group's backends that have one."""
    backends = [group._get_backend(device) for device in group._device_types]
    options = [getattr(getattr(backend, "wrapped_pg", backend), "options", None) for backend in backends]
    return [option._timeout for option in options if option is not None]


def set_timeout(options: Any, timeout: timedelta) -> None:
    """For the options of a backend that is about to be made."""
    options._timeout = timeout


def abort(nccl: Any) -> None:
    """End an NCCL backend without waiting for its peers."""
    (getattr(nccl, "abort", None) or nccl._shutdown)()
