"""torch tensors that the C packer leaves. Each is peeled, a property at a time, down to a plain one."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from cump import _core, _frameworks
from cump._frameworks import torch_storage
from cump._pickling import registered_reducer

_torch: Any = torch  # For its private and untyped parts.

_COMPRESSED_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_COMPRESSED_BY_COLUMN = (torch.sparse_csc, torch.sparse_bsc)
_STANDARD_PICKLES = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
_DLPACK_DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_COPYABLE_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_HAS_NAMES = hasattr(torch.Tensor, "has_names")


def _dress(kind: type[torch.Tensor], plain: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    if kind is torch.Tensor:
        return plain.requires_grad_(requires_grad)
    return torch.Tensor._make_subclass(kind, plain, requires_grad)


def _set_state(tensor: torch.Tensor, state: Any) -> None:
    if type(tensor).__setstate__ is torch.Tensor.__setstate__:
        _torch._utils._set_obj_state(tensor, state)
    else:
        tensor.__setstate__(state)  # type: ignore[no-untyped-call]


def _conjugate(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.conj().detach()


def _negate(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor).detach()


def _name(tensor: Any, names: tuple[str | None, ...]) -> Any:
    return tensor.refine_names(*names)


def _rebuild_coo(indices: torch.Tensor, values: torch.Tensor, size: Any, is_coalesced: bool) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, size, check_invariants=False, is_coalesced=is_coalesced)


def _rebuild_compressed(parts: tuple[torch.Tensor, ...], size: Any, layout: str) -> torch.Tensor:
    compressed, plain, values = parts
    return torch.sparse_compressed_tensor(
        compressed,
        plain,
        values,
        size,
        layout=getattr(torch, layout),
        device=values.device,
        check_invariants=False,
    )


def _rebuild_dense(span: _core.Span, *geometry: Any) -> torch.Tensor:
    return torch_storage.view(torch_storage.from_span(span), *geometry)


def _reduce_sparse(tensor: torch.Tensor) -> Any:
    size = tuple(tensor.shape)
    if tensor.is_sparse:
        return _rebuild_coo, (tensor._indices(), tensor._values(), size, tensor.is_coalesced())
    if tensor.layout in _COMPRESSED_BY_ROW:
        parts = (tensor.crow_indices(), tensor.col_indices(), tensor.values())
    else:
        parts = (tensor.ccol_indices(), tensor.row_indices(), tensor.values())
    return _rebuild_compressed, (parts, size, str(tensor.layout).removeprefix("torch."))


def _reduce_snapshot(tensor: torch.Tensor) -> Any:
    original = tensor  # Kept too, until the stream has made the dense copy.
    item = tensor.element_size()
    nbytes = _core.dense_bytes(tuple(tensor.shape), tuple(stride * item for stride in tensor.stride()), item)
    if nbytes < 0:
        tensor = tensor.view(_COPYABLE_OF_SIZE[item]).clone().view(tensor.dtype)
        nbytes = tensor.nbytes
    if nbytes and not tensor.data_ptr():
        raise ValueError("this tensor has a shape but no memory: its storage was freed")
    span = torch_storage.snapshot((original, tensor), tensor.data_ptr(), nbytes, tensor.get_device())
    return _rebuild_dense, (span, tensor.dtype, 0, tuple(tensor.shape), tensor.stride())


def _reduce_plain(tensor: torch.Tensor, share: bool | None) -> Any:
    if not torch_storage.is_strided(tensor):
        is_sparse = tensor.is_sparse or tensor.layout in _COMPRESSED_BY_ROW + _COMPRESSED_BY_COLUMN
        return _reduce_sparse(tensor) if is_sparse else NotImplemented
    if tensor.is_conj():
        return _conjugate, (_conjugate(tensor),)
    if tensor.is_neg():
        return _negate, (_negate(tensor),)
    if _HAS_NAMES and _torch.Tensor.has_names(tensor):
        return _name, (_torch.Tensor.rename(tensor, None), _torch.Tensor.names.__get__(tensor))
    if tensor._is_zerotensor():
        return _reduce_snapshot(torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device))
    if not torch_storage.goes_by_reference(tensor.untyped_storage(), share):
        return _reduce_snapshot(tensor)
    if tensor.is_cuda and not torch_storage.can_reference_gpu(tensor.untyped_storage(), tensor):
        return _torch_reduce_tensor(tensor)
    geometry = (tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    return torch_storage.view, (tensor.untyped_storage(), *geometry)


def _own_reducer(subclass: type) -> Any:
    """One that is registered for a subclass, unless it only asks for a plain tensor's treatment."""
    reducer = None if subclass is torch.nn.Parameter else registered_reducer(subclass)
    return None if reducer in (_torch_reduce_tensor, _reduce_for_other_queues) else reducer


def _reduce_tensor(tensor: torch.Tensor, share: bool | None) -> Any:
    kind = type(tensor)
    if kind is not torch.Tensor and (reducer := _own_reducer(kind)):
        return reducer(tensor)
    if tensor.requires_grad and not tensor.is_leaf:
        raise RuntimeError(
            "can't send a non-leaf tensor that requires_grad, because autograd does not cross processes; "
            "call detach() on it first"
        )
    if kind is not torch.Tensor and (
        kind.__reduce_ex__ not in _STANDARD_PICKLES
        or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        return NotImplemented  # It knows best. The tensors and storages inside it come back here.
    with _torch._C.DisableTorchFunctionSubclass():
        if share and tensor.is_cpu and torch_storage.is_strided(tensor):
            torch_storage.share([tensor])  # Before detach() makes a second user of the storage.
        state = _torch._utils._get_obj_state(tensor) if kind is not torch.Tensor or vars(tensor) else None
        if kind is torch.Tensor and not state and not tensor.requires_grad:
            return _reduce_plain(tensor, share)
        if share and tensor.is_cuda and torch_storage.is_strided(tensor):
            torch_storage.can_reference_gpu(tensor.untyped_storage(), tensor)
        return _dress, (kind, tensor.detach(), tensor.requires_grad), state or None, None, None, _set_state


def _reduce(value: Any, packer: _core.Packer) -> Any:
    if isinstance(value, torch.UntypedStorage):
        return torch_storage.reduce(value, packer.share)
    return _reduce_tensor(value, packer.share)


def _locate(value: Any) -> _core.Span | None:
    if isinstance(value, torch.Tensor):
        return torch_storage.locate(value.untyped_storage()) if torch_storage.is_strided(value) else None
    return torch_storage.locate(value)


def _is_shared_in_place(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return torch_storage.is_shared_in_place(value)
    return torch_storage.is_strided(value) and torch_storage.is_shared_in_place(value.untyped_storage())


def _empty_cache() -> None:
    if _torch.cuda.is_initialized():
        torch.cuda.empty_cache()


_torch_reduce_tensor: Any = reductions.reduce_tensor


def _reduce_for_other_queues(tensor: torch.Tensor) -> Any:
    """torch's own reducer would move a CPU tensor off its block, and can't send a CUDA one at all."""
    return _reduce_tensor(tensor, True) if _locate(tensor) else _torch_reduce_tensor(tensor)


def _install() -> None:
    base = _torch._C.TensorBase
    _core.configure(
        to_dlpack=_torch._C._to_dlpack,
        from_dlpack=_torch._C._from_dlpack,
        is_torch_shared=torch_storage.is_shared_by_torch,
        tensor_checks=(base.is_conj, base.is_neg, *([base.has_names] if _HAS_NAMES else [])),
        share_whole=torch_storage.share_whole,
        exact_dtypes=frozenset(getattr(torch, name) for name in _DLPACK_DTYPES.split()),
        Tensor=torch.Tensor,
    )
    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, _reduce_for_other_queues)
    torch_storage.install()
    types = (torch.Tensor, torch.UntypedStorage)
    _frameworks.register(
        _frameworks.Adapter(types, _reduce, _locate, None, _empty_cache, _is_shared_in_place)
    )


_install()
