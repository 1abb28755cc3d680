"""The private parts of torch's storages."""

from __future__ import annotations

import ctypes
import functools
import warnings
from typing import Any

import torch

from cump import _core

_torch: Any = torch
Storage = Any  # torch.UntypedStorage, most of whose methods are untyped.

_PROBE_BYTES = 1234
_PROBE_WORDS = 10

is_mapped = _torch._C.StorageBase.is_shared
"""Whether a host storage is a mapping of torch's own: shared memory, or a file."""


def address_of(storage: Storage) -> int:
    """Tells a storage from all others that exist."""
    return int(storage._cdata)


class WeakStorage:
    """Finds a storage while it has a tensor or an object, and doesn't keep its memory."""

    __slots__ = ("__del__", "_address")

    def __init__(self, storage: Storage) -> None:
        self._address = storage._weak_ref()
        # A finalizer written in Python could swallow a KeyboardInterrupt.
        self.__del__ = functools.partial(storage._free_weak_ref, self._address)

    def get(self) -> Storage | None:
        return _torch.UntypedStorage._new_with_weak_ptr(self._address)


def shared_descriptor(storage: Storage) -> int | None:
    """Of a mapped storage: its descriptor, -1 for a file from torch.from_file, and None for a named one."""
    try:
        return int(storage._get_shared_fd())
    except RuntimeError:
        return None


def alias(pointer: int, nbytes: int, device: torch.device) -> Storage:
    """A storage that doesn't own its memory."""
    return _torch._C._construct_storage_from_data_pointer(pointer, device, nbytes)


def swap_memory(storage: Storage, other: Storage) -> None:
    """Exchange the memory of two storages, so that every view follows."""
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(other)
    else:
        _core.swap_memory(storage, other)


def _fields_offset() -> int:
    """Where a StorageImpl has the fields that csrc/python/storage.c lists, or 0 if it doesn't."""
    tensor = torch.empty(_PROBE_BYTES, dtype=torch.uint8, device="cpu")
    storage = tensor.untyped_storage()
    words = (ctypes.c_uint64 * _PROBE_WORDS).from_address(address_of(storage))
    for index in range(1, _PROBE_WORDS - 5):
        data, _, context, _, nbytes, flags = words[index : index + 6]
        if data == context == storage.data_ptr() and nbytes == _PROBE_BYTES and flags & 0xFFFF == 0x100:
            return 8 * index
    return 0


def find_layout() -> bool:
    """Tell C where a storage keeps its memory, and say whether that is known."""
    with _torch._C._DisableTorchDispatch(), _torch._C.DisableTorchFunction():
        offset = _fields_offset()
    _core.use_storage_layout(offset)
    if not offset:
        warnings.warn(
            f"cump doesn't know how torch {torch.__version__} lays out a storage. Until you upgrade cump, "
            "don't resize or share a tensor while it is being sent or is lent",
            RuntimeWarning,
            stacklevel=2,
        )
    return bool(offset)
