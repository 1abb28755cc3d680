"""The sender's side of one version."""

from __future__ import annotations

import array
import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from cump import _core
from cump._errors import DeviceError, Error
from cump._transport import memory
from cump._transport.broadcast import Broadcast
from cump._weights import buckets
from cump._weights.buckets import ALIGNMENT, Contents, Deadline

_BUCKETS = 2


def _await_receipt(receipt: int, deadline: Deadline, what: str) -> None:
    if not _core.await_end(receipt, deadline.left):
        raise TimeoutError(
            f"after {deadline.timeout} s, some receiver had not {what}; close a receiver that is no longer used"
        )


class _Version:
    def __init__(self, channel: _core.Handle, device: int, bucket_bytes: int, deadline: Deadline) -> None:
        self._channel, self._device, self._size, self._deadline = channel, device, bucket_bytes, deadline
        self._sent: collections.deque[tuple[_core.Span, int]] = collections.deque()  # With their receipts.
        self._bucket: _core.Span | None = None
        self._used = self._copied = 0  # Bytes of the bucket that are given out, and words of `_pieces` done.
        self._pieces = array.array("q")
        self.tensors: list[Any] = []
        self.news = Contents([], [], [])  # What the receivers have yet to be told of.

    def _take_bucket(self) -> _core.Span:
        if len(self._sent) == _BUCKETS:
            _await_receipt(self._sent[0][1], self._deadline, "taken the weights so far")
            return self._sent.popleft()[0]
        try:
            return memory.allocate(self._size, self._device)
        except DeviceError:
            if self._device == _core.HOST:
                raise
        self._device = _core.HOST  # This platform can't share GPU memory.
        return self._take_bucket()

    def add(self, first: int, sizes: Iterable[int]) -> None:
        """Lay out tensors that are in `tensors` already, and send each bucket that they fill."""
        for number, size in enumerate(sizes, first):
            start = 0
            while start < size:
                if self._used == self._size:
                    self._pass_on(is_last=False)
                nbytes = min(size - start, self._size - self._used)
                self._pieces.extend((number, size, start, nbytes, self._used))
                self._used += -(-nbytes // ALIGNMENT) * ALIGNMENT
                start += nbytes

    def copy(self) -> None:
        if self._copied < len(self._pieces):
            self._bucket = self._bucket or self._take_bucket()
            buckets.copy(self._bucket, self._pieces[self._copied :], self.tensors, None, {})
            self._copied = len(self._pieces)

    def _pass_on(self, *, is_last: bool) -> None:
        self.copy()
        bucket, receipt = self._bucket, _core.new_flag().keep_private()
        if bucket:
            bucket.stream = buckets.stream_of(bucket.device)
            self._sent.append((bucket, receipt.id))
        self._channel[None, None, None, None] = (
            receipt,
            bucket,
            self._pieces.tobytes(),
            tuple(self.news),
            is_last,
        )
        self._last_receipt = receipt.id
        self._bucket, self._used, self._copied = None, 0, 0
        self._pieces, self.news = array.array("q"), Contents([], [], [])

    def finish(self) -> None:
        self._pass_on(is_last=True)
        _await_receipt(self._last_receipt, self._deadline, "taken all the weights")

    def settle(self) -> None:
        """The sources may change once no copy of them is still queued."""
        buckets.await_stream(self._device)


def _pairs(source: Any) -> Iterator[tuple[Any, torch.Tensor]]:
    if isinstance(source, torch.Tensor) or not isinstance(source, Iterable):
        raise TypeError(
            f"send takes a module, a dict or an iterable of (name, tensor), not {type(source).__name__}"
        )
    for pair in source:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"send's iterable must yield (name, tensor), as named_parameters() does, not {type(pair).__name__}"
            )
        yield pair[0], buckets.plain(*pair)
        del pair


def _aliases(names: list[Any], tensors: list[torch.Tensor]) -> list[list[Any]]:
    """The groups of names that are one tensor."""
    if len(set(map(torch.Tensor.data_ptr, tensors))) == len(tensors):
        return []
    groups = collections.defaultdict(list)
    for name, tensor in zip(names, tensors, strict=True):
        groups[tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device].append(name)
    return [group for key, group in groups.items() if len(group) > 1 and key[0]]


def _announce(
    announcements: Broadcast, channel: _core.Handle, alive: int, device: int, whole: Any, deadline: Deadline
) -> int:
    """Wait until every receiver has come, and return the device that they can all read from."""
    receipt, wants_host = _core.new_flag().keep_private(), _core.new_flag()
    announcements.put((receipt, channel, alive, wants_host, buckets.gpu_name(device), whole))
    number = receipt.id
    del receipt
    _await_receipt(number, deadline, "begun to load")
    return _core.HOST if wants_host.read()[0] else device


def send(
    announcements: Broadcast, source: Any, bucket_bytes: int, device: int | None, timeout: float | None
) -> None:
    deadline, whole = Deadline(timeout), None
    if (named := buckets.named_tensors(source)) is not None:
        names = list(named)
        tensors = list(map(buckets.plain, names, named.values()))
        sizes = [tensor.nbytes for tensor in tensors]
        dtypes = [buckets.dtype_name(tensor.dtype) for tensor in tensors]
        whole = (names, [tuple(tensor.shape) for tensor in tensors], dtypes), _aliases(names, tensors)
        bucket_bytes = min(bucket_bytes, (sum(sizes) // ALIGNMENT + len(sizes) + 1) * ALIGNMENT)
        first = max(tensors[:64], key=torch.Tensor.numel).get_device() if tensors else _core.HOST
    else:
        pairs = _pairs(source)
        head = list(itertools.islice(pairs, 1))
        first = head[0][1].get_device() if head else _core.HOST

    channel = _core.new_queue(0, 0, 0, _core.BROADCAST, b"", b"", "").keep_private()
    alive, version = _core.new_flag().keep_private(), None
    try:
        device = _announce(
            announcements, channel, alive.id, first if device is None else device, whole, deadline
        )
        version = _Version(channel, device, bucket_bytes, deadline)
        for gpu in buckets.gpus_in_use():
            buckets.stream_of(gpu)
        if whole:
            version.tensors = tensors
            version.add(0, sizes)
        else:
            while pair := head.pop() if head else next(pairs, None):
                _send_one(version, *pair)
                del pair
        version.finish()
    finally:
        with contextlib.suppress(Error):
            channel.command(_core.SHUT_DOWN)
        if version:
            version.settle()
        del alive, version


def _send_one(version: _Version, name: Any, tensor: torch.Tensor) -> None:
    """Its copy is queued before the iterable runs again, and may free or change it."""
    buckets.stream_of(tensor.get_device())
    for column, value in zip(
        version.news, (name, tuple(tensor.shape), buckets.dtype_name(tensor.dtype)), strict=True
    ):
        column.append(value)
    version.tensors.append(tensor)
    version.add(len(version.tensors) - 1, [tensor.nbytes])
    version.copy()
    version.tensors[-1] = None
