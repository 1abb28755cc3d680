"""torch shares tensors, but never a NumPy array: each arrives as an ordinary one that owns its memory."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from cump._code import pickler
from cump._transport.pickling import MessagePickling


@functools.cache
def _array_reducer() -> Callable[[Any], Any]:
    from cump._transport.frameworks.numpy import reduce_to_ordinary

    return reduce_to_ordinary


class QueuePickler(MessagePickling):
    is_drop_in = True

    def reducer_override(self, obj: Any) -> Any:
        if not issubclass(type(obj), getattr(sys.modules.get("numpy"), "ndarray", ())):
            return super().reducer_override(obj)
        return _array_reducer()(obj)


class TaskPickler(QueuePickler, pickler.TaskPickler):
    pass


class HostArgumentsPickler(QueuePickler, pickler.HostArgumentsPickler):
    pass


class ForkedTaskPickler(TaskPickler):
    """A forked worker has a notebook's globals already, and they may be huge or unpicklable."""

    has_same_main = True


class ReplyPickler(QueuePickler, pickler.ReplyPickler):
    pass
