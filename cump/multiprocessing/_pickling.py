"""torch shares tensors, but never a NumPy array: each arrives as an ordinary one that owns its memory."""

from __future__ import annotations

import sys
from typing import Any

from cump._pickling import MessagePickling
from cump._workers import pickler


class QueuePickler(MessagePickling):
    leaves_arrays = True

    def reducer_override(self, obj: Any) -> Any:
        if not issubclass(type(obj), getattr(sys.modules.get("numpy"), "ndarray", ())):
            return super().reducer_override(obj)
        from cump._frameworks.numpy import reduce_to_ordinary

        return reduce_to_ordinary(obj)


class TaskPickler(QueuePickler, pickler.TaskPickler):
    pass


class ForkedTaskPickler(TaskPickler):
    """A forked worker has a notebook's globals already, and they may be huge or unpicklable."""

    has_same_main = True


class ReplyPickler(QueuePickler, pickler.ReplyPickler):
    pass
