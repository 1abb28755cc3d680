"""Arrow's buffers, of which its arrays and tables are made. A large one arrives with no copy."""

from __future__ import annotations

from typing import Any

import pyarrow

from cump import _core
from cump._transport import frameworks

_WORTH_A_SPAN = 32 * 1024  # Bytes.


def _rebuild(span: _core.Span) -> Any:
    return pyarrow.py_buffer(bytearray(span) if span.wants_copy else span)


def _reduce(buffer: Any, packer: _core.Packer) -> Any:
    if not buffer.is_cpu or buffer.size < _WORTH_A_SPAN:
        return NotImplemented
    span = _core.Span(buffer, buffer.address, buffer.size, _core.HOST)
    span.movable = False
    span.readonly = not buffer.is_mutable
    return _rebuild, (span,)


frameworks.register(frameworks.Adapter((pyarrow.Buffer,), _reduce, lambda buffer: None))
