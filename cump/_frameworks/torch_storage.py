"""Where a torch storage lives, and how it is shared.

A storage is in cump's memory, in torch's own shared memory, or private. A private one that must be shared is
moved into a block if it is on the host, and lent in place if it is on a GPU.
"""

from __future__ import annotations

import ctypes
import functools
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from cump import _core, _devices, _domain, _frameworks, _memory
from cump._errors import DeviceError

_torch: Any = torch  # For its private and untyped parts.
Storage = Any  # torch.UntypedStorage, most of whose methods are untyped.

_ALIGNMENT = 256
_LIBRARIES = os.path.join(os.path.dirname(torch.__file__), "lib")

is_shared_by_torch = _torch._C.StorageBase.is_shared
_torch_share_memory = torch.UntypedStorage.share_memory_
_torch_reduce_storage: Any = reductions.reduce_storage


@functools.cache
def start_cuda() -> None:
    """Get torch ready to wrap GPU memory, and let C ask it for the current stream."""
    if torch.version.cuda is None:
        raise DeviceError("this build of torch has no CUDA; make the queue with device='cpu'")
    _torch.cuda.init()
    library = ctypes.CDLL(os.path.join(_LIBRARIES, "libtorch_cuda.so"))
    _core.use_torch_streams(
        ctypes.cast(library.aoti_torch_get_current_cuda_stream, ctypes.c_void_p).value or 0
    )


def _stream(device: int) -> int:
    if device == _core.HOST:
        return 0
    start_cuda()
    return _core.torch_stream(device)


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary window on one storage that cump can reach."""
    is_reachable = tensor.is_cpu or tensor.is_cuda
    return (
        is_reachable and tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested
    )


def _device_of(storage: Storage) -> int:
    device = storage.device
    return int(device.index) if device.type == "cuda" else _core.HOST


def locate(storage: Storage) -> _core.Span | None:
    nbytes = storage.nbytes()
    return _core.locate(storage.data_ptr(), nbytes) if nbytes else None


def snapshot(owner: object, pointer: int, nbytes: int, device: int) -> _core.Span:
    return _core.Span(owner, pointer, nbytes, device, _stream(device))


@functools.cache
def _load_adapter() -> None:
    """A reader imports this module by unpickling, and needs the rest before it passes a tensor on."""
    _frameworks.load("torch")


def from_span(span: _core.Span) -> Storage:
    _load_adapter()
    if span.device != _core.HOST:
        span.record_stream(_stream(span.device))
    return _torch._C._from_dlpack(span.dlpack()).untyped_storage()


def view(storage: Storage, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: int) -> torch.Tensor:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch or NumPy dtype, not {dtype!r}")
    span = _memory.allocate(math.prod(shape) * dtype.itemsize, device)
    return view(from_span(span), dtype, 0, shape, [math.prod(shape[i + 1 :]) for i in range(len(shape))])


def _can_move(storage: Storage, tensors: Sequence[torch.Tensor]) -> bool:
    """A newer torch can repoint a storage with all its views. An older one can repoint only tensors."""
    if _frameworks.is_lent(storage.data_ptr(), storage.nbytes()):
        return False
    if hasattr(storage, "_swap_data_ptr_"):
        return True
    is_plain = not any(t.is_conj() or t.is_neg() or t.is_inference() for t in tensors)
    return is_plain and _torch._C._storage_Use_Count(storage._cdata) == len(tensors) + 1


def _repoint(storage: Storage, tensors: Sequence[torch.Tensor], new: Storage) -> None:
    if hasattr(storage, "_swap_data_ptr_"):
        has_outside_users = not storage.resizable()
        storage._swap_data_ptr_(new)
        _core.keep_for_snapshots(new, new.data_ptr(), new.nbytes())
        if has_outside_users:  # An array from numpy() still points to the old memory.
            storage._cump_former = new
        return
    _core.keep_for_snapshots(storage, storage.data_ptr(), storage.nbytes())
    for tensor in tensors:
        with torch.inference_mode(False):
            tensor.data = view(new, tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())


def _move(groups: Sequence[tuple[Storage, Sequence[torch.Tensor]]], device: int) -> None:
    """Move storages of one device, each with the tensors known to use it, into one new block."""
    sizes = [-(-storage.nbytes() // _ALIGNMENT) * _ALIGNMENT for storage, _ in groups]
    block = _memory.allocate(sum(sizes), device)
    pointer = block.pointer
    copies = []
    if device != _core.HOST:  # Any stream may be writing the old memory, or be given it next.
        torch.cuda.synchronize(device)
    for (storage, _), size in zip(groups, sizes, strict=True):
        span = _core.locate(pointer, storage.nbytes())
        assert span is not None
        copies.append(from_span(span).copy_(storage))
        pointer += size
    if device != _core.HOST:
        torch.cuda.synchronize(device)
    for (storage, tensors), new in zip(groups, copies, strict=True):
        _repoint(storage, tensors, new)


def _move_by_torch(storage: Storage) -> None:
    """This takes the views along, but frees the old memory at once."""
    if _core.keep_for_snapshots(None, storage.data_ptr(), storage.nbytes()):
        raise RuntimeError(
            f"torch {torch.__version__} can't share a tensor while a put is waiting to copy it"
        )
    storage._share_fd_cpu_()


def is_shared_in_place(storage: Storage) -> bool:
    """Whether a storage outside cump's memory is shared all the same: by torch, or by always being lent."""
    return hasattr(storage, "_cump_lends") if storage.is_cuda else bool(is_shared_by_torch(storage))


def _needs_moving(storage: Storage) -> bool:
    if span := locate(storage):
        span.mark_shared()
        return False
    return storage.nbytes() > 0 and not is_shared_in_place(storage)


def share(tensors: Sequence[torch.Tensor]) -> None:
    """Put tensors in shared memory, in place and with their views."""
    groups: dict[int, tuple[Storage, list[torch.Tensor]]] = {}
    for tensor in tensors:
        if not is_strided(tensor):
            raise TypeError(f"only dense CPU and CUDA tensors can be shared, not {tensor.type()}")
        storage: Storage = tensor.untyped_storage()
        groups.setdefault(storage._cdata, (storage, []))[1].append(tensor)

    movable = defaultdict(list)
    for storage, users in groups.values():
        if not _needs_moving(storage):
            continue
        if _can_move(storage, users):
            movable[_device_of(storage)].append((storage, users))
        elif storage.is_cuda:
            storage._cump_lends = (
                True  # Its views or borrowers can't follow it, so it stays and is always lent.
            )
            _core.configure(is_gpu_shared=is_shared_in_place)
        else:
            _move_by_torch(storage)
    for device, group in movable.items():
        _move(group, device)


def goes_by_reference(storage: Storage, rule: bool | None) -> bool:
    if rule is not None:
        return rule and storage.nbytes() > 0
    if span := locate(storage):
        return span.is_shared
    return storage.nbytes() > 0 and is_shared_in_place(storage)


def _lend(storage: Storage) -> _core.Span | None:
    return _frameworks.lend(storage, storage.data_ptr(), storage.nbytes(), _device_of(storage))


@functools.cache
def _allocator_lends() -> bool:
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") + os.environ.get("PYTORCH_ALLOC_CONF", "")
    return "expandable_segments" not in settings and "cudaMallocAsync" not in settings


def can_reference_gpu(storage: Storage, tensor: torch.Tensor) -> bool:
    """Expandable segments and the async allocator have no handle to lend, so their tensors are moved."""
    if _allocator_lends() or not storage.nbytes() or locate(storage) or _lend(storage):
        return True
    if not storage.resizable() or not _can_move(storage, [tensor]):
        return False
    _move([(storage, [tensor])], _device_of(storage))
    return True


def _adopt(storage: Storage) -> _core.Span | None:
    """torch's shared file as a block, which outlives its sender and costs a reader no descriptor."""
    pointer, span = getattr(storage, "_cump_adopted", (0, None))
    if span is not None and pointer == storage.data_ptr():
        return span  # type: ignore[no-any-return]
    try:
        fd = storage._get_shared_fd()
    except RuntimeError:
        return None
    if fd < 0:
        return None
    _domain.ensure()
    adopted = _core.adopt(fd, storage.nbytes())
    storage._cump_adopted = (storage.data_ptr(), adopted)
    return adopted


def _reference(storage: Storage) -> _core.Span | None:
    return _frameworks.as_reference(locate(storage), True) or (_lend if storage.is_cuda else _adopt)(storage)


def share_whole(tensor: torch.Tensor) -> _core.Span | None:
    """The usual case, which C can send with no pickling: a tensor that is all of its storage."""
    if not is_strided(tensor) or not tensor.is_contiguous():
        return None
    storage: Storage = tensor.untyped_storage()
    if not 0 < tensor.nbytes == storage.nbytes() or not storage.data_ptr():
        return None
    if tensor.is_cuda:
        start_cuda()
    elif _needs_moving(storage):
        share([tensor])
        storage = tensor.untyped_storage()
    return _reference(storage)


def reduce(storage: Storage, rule: bool | None) -> Any:
    if storage.device.type not in ("cpu", "cuda"):
        return NotImplemented
    device = _device_of(storage)
    if not goes_by_reference(storage, rule):
        return from_span, (snapshot(storage, storage.data_ptr(), storage.nbytes(), device),)
    if device == _core.HOST and _needs_moving(storage):
        if hasattr(storage, "_swap_data_ptr_"):
            _move([(storage, [])], device)
        else:
            _move_by_torch(storage)
    span = _reference(storage)
    if span is None and device == _core.HOST:
        return _torch_reduce_storage(storage)  # A named file, of the file_system strategy.
    if span is None:
        raise DeviceError(
            f"the driver can't lend this memory on {_devices.name(device)}; use cump.share_, "
            "or send a snapshot with share=False"
        )
    span.stream = _stream(device)
    return from_span, (span,)


def _reduce_for_other_queues(storage: Storage) -> Any:
    return reduce(storage, True) if locate(storage) else _torch_reduce_storage(storage)


@functools.wraps(_torch_share_memory)
def _share_memory(storage: Storage, *args: Any, **kwargs: Any) -> Any:
    if span := locate(storage):
        span.mark_shared()
        return storage
    return _torch_share_memory(storage, *args, **kwargs)


def _is_shared(storage: Storage) -> bool:
    span = locate(storage) if storage.device.type == "cpu" else None
    return span.is_shared if span else bool(is_shared_by_torch(storage))


def install() -> None:
    """Teach torch that cump's memory is shared already, or it would quietly move a tensor off its block."""
    _core.use_team(os.fsencode(os.path.join(_LIBRARIES, "libtorch_cpu.so")))
    _torch.UntypedStorage.share_memory_ = _share_memory
    _torch.UntypedStorage.is_shared = _is_shared
    ForkingPickler.register(torch.UntypedStorage, _reduce_for_other_queues)
