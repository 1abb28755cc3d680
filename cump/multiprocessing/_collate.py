"""A DataLoader's collate function that builds each batch in cump's memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cump


def collate(batch: Sequence[Any]) -> Any:
    """As torch's `default_collate`, which in a worker would stack into a new file under /dev/shm."""
    import torch
    from torch.utils.data._utils import collate as standard

    if torch.utils.data.get_worker_info() is None:
        return torch.utils.data.default_collate(batch)  # type: ignore[arg-type]
    rules = dict(standard.default_collate_fn_map)
    if rules.get(torch.Tensor) is standard.collate_tensor_fn:
        rules[torch.Tensor] = _stack
    return standard.collate(batch, collate_fn_map=rules)


def _stack(batch: Any, *, collate_fn_map: Any) -> Any:
    import torch
    from torch.utils.data._utils import collate as standard

    from cump._transport.frameworks import torch_storage

    first = batch[0]
    if not torch_storage.is_strided(first):
        return standard.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    if type(first) is not torch.Tensor:  # A subclass decides what its stack is. The queue will move that.
        return torch.stack(batch)
    return torch.stack(batch, out=cump.empty((len(batch), *first.shape), first.dtype, first.device))
