"""A receiver's side of one version."""

from __future__ import annotations

import array
import contextlib
import queue
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from cump import _core
from cump._compat import torch_tensors
from cump._errors import ProducerDied, ShutDown
from cump._transport import targets
from cump._transport.broadcast import Subscription
from cump._transport.frameworks import torch_storage
from cump._weights import buckets
from cump._weights.buckets import Contents, Deadline

_RECHECK = 0.1  # Seconds between looks at whether the sender is still there.


class _Abandoned(Exception):
    """The sender has given the version up, or has died."""


class _Version:
    """`gpus` are those that this receiver is ready to read from. Leaving it never holds up the sender."""

    def __init__(self, announcements: Subscription, gpus: Callable[[], set[int]], deadline: Deadline) -> None:
        self._deadline = deadline
        try:
            receipt, channel, self._alive, wants_host, gpu, self.whole = announcements.get(
                True, deadline.left
            )
        except ProducerDied:
            raise
        except queue.Empty:
            raise TimeoutError(f"no version of the weights was sent within {deadline.timeout} s") from None
        try:
            self.device = next((own for own in gpus() if buckets.gpu_name(own) == gpu), _core.HOST)
            if gpu and self.device == _core.HOST:
                wants_host.command(_core.SET)
            self._buckets: _core.Handle | None = channel.subscribe().keep_private()
        finally:
            del receipt
        self._receipt: _core.Handle | None = None
        self._kept: dict[int, _core.Span] = {}  # Letting go of one between its turns would set a fence.
        self._streams: dict[int, Any] = {}  # Those that may be reading the bucket.
        self._is_over = False

    @property
    def is_stale(self) -> bool:
        return not _core.exists(self._alive)

    def next(self) -> tuple[_core.Span | None, bytes, Contents] | None:
        """Give the last bucket back, and wait for another. None after the last."""
        self._give_back()
        while not self._is_over:
            assert self._buckets
            was_stale = self.is_stale
            try:
                message = self._buckets[min(_RECHECK, self._deadline.left), None, False, False, None]
            except (queue.Empty, ShutDown) as error:
                if was_stale or isinstance(error, ShutDown):
                    raise _Abandoned from None
                if self._deadline.left <= 0:
                    raise TimeoutError(
                        f"the weights had not all come after {self._deadline.timeout} s"
                    ) from None
                continue
            if self._buckets.read()[1]:  # A bucket was lost with its sender's GPU work.
                raise _Abandoned
            receipt, bucket, pieces, news, self._is_over = message
            self._receipt = receipt.keep_private()
            if bucket:
                self.note_stream(bucket.device)
                self._kept[bucket.id] = bucket
            return bucket, pieces, Contents(*news)
        return None

    def note_stream(self, device: int) -> None:
        if device != _core.HOST and (key := buckets.stream_of(device)) not in self._streams:
            self._streams[key] = torch.cuda.current_stream(device)

    def _give_back(self) -> None:
        try:
            while self._streams:
                self._streams.popitem()[1].synchronize()
        finally:
            self._receipt = None

    def close(self) -> None:
        try:
            self._give_back()
        finally:
            handle, self._buckets, self._kept = self._buckets, None, {}
            if handle:
                handle.command(_core.UNSUBSCRIBE)


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.device, tensor.shape, tensor.stride(), tensor.dtype


class _Loading:
    """Matches a version's tensors to a target's, and fills those."""

    def __init__(self, target: Mapping[Any, Any]) -> None:
        self._target = target
        self._seen: set[Any] = set()
        self._dtypes: list[str] = []
        self._tensors: list[Any] = []  # None where `_converted` has it.
        self._converted: dict[int, torch.Tensor | None] = {}
        self.has_written = False

    def match(self, contents: Contents, aliases: list[list[Any]]) -> None:
        covered = {name for group in aliases if any(name in self._target for name in group) for name in group}
        problems = []
        for name, shape, dtype in zip(*contents, strict=True):
            tensor = self._target.get(name)
            if tensor is None:
                problems += [] if name in covered else [f"{name!r} is not in the target"]
            elif tensor.shape != shape or not tensor.is_contiguous():
                problems += [f"{name!r} {fault}"] if (fault := targets.fault_in(tensor, shape)) else []
            if tensor is None or tensor.dtype is not buckets.dtype_named(dtype):
                self._converted[len(self._tensors)], tensor = tensor, None
            self._tensors.append(tensor)
        self._seen.update(contents.names)
        self._dtypes += contents.dtypes
        self._complain(problems)

    def check_whole(self) -> None:
        if absent := self._target.keys() - self._seen:
            filled = {_place(tensor) for name, tensor in self._target.items() if name in self._seen}
            names = [
                name for name in self._target if name in absent and _place(self._target[name]) not in filled
            ]
            self._complain([f"{name!r} was not sent" for name in names])

    def _complain(self, problems: list[str]) -> None:
        if problems:
            raise ValueError(
                f"the weights don't match the target: {targets.list_some(problems)}. {self.state}"
            )

    @property
    def state(self) -> str:
        return "The target now mixes two versions" if self.has_written else "The target is unchanged"

    def run(self, version: _Version) -> None:
        if version.whole:
            self.match(Contents(*version.whole[0]), version.whole[1])
            self.check_whole()
        while turn := version.next():
            bucket, pieces, news = turn
            self.match(news, [])
            if bucket:
                self.has_written = True
                buckets.copy(bucket, pieces, self._tensors, self._dtypes, self._converted)
        self.check_whole()


def _own_tensors(target: Any) -> dict[Any, torch.Tensor]:
    if (named := buckets.named_tensors(target)) is None:
        raise TypeError(f"load takes a module or a dict of tensors, not {type(target).__name__}")
    tensors = dict(zip(named, map(buckets.plain, named, named.values()), strict=True))
    for name in list(tensors)[:: len(tensors) // 16 + 1]:
        if (
            (span := torch_storage.locate(tensors[name].untyped_storage()))
            and span.is_sealed
            and tensors[name].is_cuda
        ):
            raise ValueError(
                f"{name!r} is a resident model's, which is read-only; load into a copy of the model"
            )
    return tensors


def load(announcements: Subscription, target: Any, timeout: float | None) -> None:
    deadline, own = Deadline(timeout), _own_tensors(target)
    gpus = set(map(torch.Tensor.get_device, own.values())) - {_core.HOST}
    for gpu in gpus:
        buckets.stream_of(gpu)
    while True:
        loading = _Loading(own)
        with contextlib.closing(_Version(announcements, lambda: gpus, deadline)) as version:
            try:
                if not version.is_stale:
                    return loading.run(version)
            except _Abandoned:
                if loading.has_written:
                    raise ProducerDied(
                        f"the sender of the weights died or gave up part-way. {loading.state}"
                    ) from None
            except TimeoutError as error:
                if type(error) is TimeoutError and deadline.left <= 0:
                    raise TimeoutError(f"{error}. {loading.state}") from None
                raise
            finally:
                if loading.has_written:
                    torch_tensors.note_writes(list(own.values()))


def _assemble(version: _Version) -> Iterator[tuple[Any, torch.Tensor]]:
    contents = Contents(*version.whole[0]) if version.whole else Contents([], [], [])
    made: list[Any] = []  # Only the one that is being filled is kept.
    device = torch.device("cpu" if version.device == _core.HOST else f"cuda:{version.device}")

    def make_next() -> torch.Tensor:
        number = len(made)
        made.append(None)
        return torch.empty(
            contents.shapes[number], dtype=buckets.dtype_named(contents.dtypes[number]), device=device
        )

    while turn := version.next():
        bucket, pieces, news = turn
        for column, more in zip(contents, news, strict=True):
            column.extend(more)
        table = array.array("q", pieces)
        for at in range(0, len(table), 5):
            number, size, start, nbytes, _ = piece = table[at : at + 5]
            while len(made) < number:  # It is empty, so it has no piece.
                yield contents.names[len(made)], make_next()
            if start == 0:
                tensor = make_next()
                made[number] = tensor
                del tensor
            assert bucket
            buckets.copy(bucket, piece, made, contents.dtypes, {})
            version.note_stream(bucket.device)  # The caller may change it between two tensors.
            if start + nbytes == size:
                done, made[number] = [made[number]], None
                yield contents.names[number], done.pop()
    while len(made) < len(contents.names):
        yield contents.names[len(made)], make_next()


def tensors(announcements: Subscription, timeout: float | None) -> Iterator[tuple[Any, torch.Tensor]]:
    deadline, has_yielded = Deadline(timeout), False
    while True:
        with contextlib.closing(_Version(announcements, buckets.gpus_in_use, deadline)) as version:
            try:
                if not version.is_stale:
                    for pair in _assemble(version):
                        has_yielded = True
                        yield pair
                        del pair
                    return
            except _Abandoned:
                if has_yielded:
                    raise ProducerDied(
                        "the sender of the weights died or gave up part-way. Whatever took the tensors so far "
                        "now mixes two versions"
                    ) from None
