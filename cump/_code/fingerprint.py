"""Digests that tell whether a global has changed in the parent since a worker last received it."""

from __future__ import annotations

import functools
import hashlib
import itertools
import marshal
import sys
import weakref
from types import CellType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from cump._code.namespaces import MAIN_NAMES
from cump._transport.interrupts import is_interruption
from cump._transport.shared import is_shared

IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, ModuleType)


def fingerprint(value: object) -> bytes | None:
    """A digest of `value`'s contents, or None where a worker should simply take the new value."""
    if isinstance(value, IMMUTABLE):
        return None
    sink = _Digest()
    try:
        _ContentPickler(sink, protocol=5).dump(value)
    except Exception as error:
        if is_interruption(error):
            raise
        return None  # Whether it can be sent is for the real pickler to say.
    return sink.state.digest()


def cell_values(function: FunctionType) -> dict[int, object]:
    """The contents of a closure's cells by position, less those that are still empty."""
    cells = enumerate(function.__closure__ or ())
    return {position: cell.cell_contents for position, cell in cells if _is_filled(cell)}


def _is_filled(cell: CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


class _Digest:
    def __init__(self) -> None:
        self.state = hashlib.blake2b(digest_size=16)
        self.write = self.state.update


class _Part:
    """Stands for an object in a pickle that is only ever hashed."""


class _ContentPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles without side effects: it moves no tensor, and makes no ticket for a handle."""

    def reducer_override(self, obj: Any) -> Any:
        if obj is _Part:
            return NotImplemented
        if isinstance(obj, FunctionType) and (obj.__module__ in MAIN_NAMES or "<" in obj.__qualname__):
            # Its globals have fingerprints of their own. Version 2 is the last to ignore reference counts.
            state = (obj.__defaults__, obj.__kwdefaults__, vars(obj), cell_values(obj))
            return _Part, (marshal.dumps(obj.__code__, 2),), state
        if isinstance(obj, type | FunctionType) or type(obj).__module__.partition(".")[0] == "cump":
            return _Part, (_serial(obj),)
        # Two shared buffers differ even when their contents are equal.
        if (torch := sys.modules.get("torch")) and isinstance(obj, torch.Tensor):
            contents = _tensor_place(obj) if is_shared(obj) else _tensor_contents(torch, obj)
            return _Part, (_serial(obj), obj.requires_grad, str(obj.device), *contents)
        if (numpy := sys.modules.get("numpy")) and isinstance(obj, numpy.ndarray) and is_shared(obj):
            return _Part, (_serial(obj),)
        return NotImplemented


def _tensor_place(tensor: Any) -> tuple[object, ...]:
    """A worker sees writes to a shared tensor by itself, but not a move to other memory or a new shape."""
    layout = f"{tensor.dtype}{tensor.shape}{tensor.stride()}"
    return layout, _serial(tensor.untyped_storage()), tensor.data_ptr()


def _tensor_contents(torch: Any, tensor: Any) -> tuple[str, bytes]:
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).cpu().contiguous()
    return f"{tensor.dtype}{tensor.shape}", hashlib.blake2b(flat.view(torch.uint8).numpy()).digest()


_serials: dict[int, tuple[int, weakref.ref[object]]] = {}
_counter = itertools.count()


def _serial(obj: object) -> int:
    """Like id(), but never given to a second object."""
    if (key := id(obj)) not in _serials:
        # weakref.finalize would register its atexit handler now, and so reorder the program's own.
        _serials[key] = (next(_counter), weakref.ref(obj, functools.partial(_serials.pop, key)))
    return _serials[key][0]
