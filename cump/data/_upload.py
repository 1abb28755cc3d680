"""Takes batches to where the loop wants them: into its own memory, or to a GPU."""

from __future__ import annotations

import array
import collections
import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from cump import _core
from cump._errors import DeviceError
from cump._torch import torch_cuda, torch_storage, torch_tensors
from cump._transport import devices

_cuda: Any = torch.cuda  # For its untyped parts.

Mover = Callable[[list[torch.Tensor]], list[torch.Tensor]]

_MOST_STEPS_AHEAD = 2
_ALIGNMENT = 16
_WORTH_A_STREAM = 256 << 10  # Bytes. Less goes up in less time than it takes to order two streams.

_streams: dict[int, Any] = {}  # One for each GPU, since torch keeps a pool of memory for each stream.


def keep_on_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Small ones share a block, which any of them would keep."""
    least, copy = torch_storage.WORTH_A_BLOCK, torch_storage.own_copy
    return [
        tensor if tensor.nbytes >= least and 0 not in tensor.stride() else copy(tensor) for tensor in tensors
    ]


def keep_pinned(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A batch's own pin_memory method then finds nothing large to copy."""
    return list(map(torch_storage.pin_in_place, keep_on_host(tensors)))


class Upload:
    """One batch's tensors on their way. Their memory is the loop's stream's, so freeing it needs no event."""

    def __init__(self, index: int, side: Any, stream: Any) -> None:
        self._index, self._side, self._stream = index, side, stream
        self._targets: list[torch.Tensor] = []
        self._is_aside: bool | None = None  # The first tensors decide: a batch is made on one stream.

    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """It leaves their stream current, for whatever else is made of them as the batch is unpickled."""
        if self._is_aside is None:
            self._is_aside = sum(tensor.nbytes for tensor in tensors) >= _WORTH_A_STREAM
        elif self._is_aside:
            _cuda.set_stream(self._stream)
        device = self._side.device
        targets = [
            torch.empty_like(tensor, device=device) if tensor.is_contiguous() else self._empty_as(tensor)
            for tensor in tensors
        ]
        # A target that is then tied to another gives up its memory, which the side stream has yet to write.
        self._targets += map(torch.Tensor.detach, targets) if self._is_aside else targets
        if self._is_aside:
            _cuda.set_stream(self._side)
            self._side.wait_stream(self._stream)  # Its work may still be using that memory.
        self._copy(list(map(_in_order, tensors)), list(map(_in_order, targets)))
        return targets

    def _empty_as(self, tensor: torch.Tensor) -> torch.Tensor:
        """It is dense, but may be permuted or expanded."""
        return torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self._side.device
        )

    def _copy(self, tensors: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
        """Small tensors go up together, as do large ones in one block. One kernel then parts them."""
        pieces, used = list[int](), 0
        blocks: dict[int, list[int]] = collections.defaultdict(list)
        for number, tensor in enumerate(tensors):
            nbytes = tensor.nbytes
            if nbytes < torch_storage.WORTH_PAGE_LOCKING and tensor.is_cpu:
                pieces += number, nbytes, 0, nbytes, used
                used += (nbytes + _ALIGNMENT - 1) & -_ALIGNMENT
            elif torch_storage.page_lock(tensor, self._index) and (
                span := _core.locate(tensor.data_ptr(), nbytes)
            ):
                blocks[span.id].append(number)
            else:
                targets[number].copy_(tensor.pin_memory() if tensor.is_cpu else tensor, non_blocking=True)
        runs = []
        if used:
            runs.append((0, torch.empty(used, dtype=torch.uint8, device="cpu", pin_memory=True)))
            _copy_pieces(runs[0][1], tensors, pieces, is_filling=True)
        for numbers in blocks.values():
            if len(numbers) == 1:
                targets[numbers[0]].copy_(tensors[numbers[0]], non_blocking=True)
                continue
            places = [(number, tensors[number].data_ptr(), tensors[number].nbytes) for number in numbers]
            start, end = min(place[1] for place in places), max(place[1] + place[2] for place in places)
            run = _core.locate(start, end - start)
            assert run
            runs.append((used, torch_tensors.from_dlpack(run.dlpack())))
            for number, pointer, nbytes in places:
                pieces += number, nbytes, 0, nbytes, used + pointer - start
            used += (end - start + _ALIGNMENT - 1) & -_ALIGNMENT
        if runs:
            staged = torch.empty(used, dtype=torch.uint8, device=self._side.device)
            for offset, source in runs:
                (staged[offset : offset + source.numel()] if source.numel() < used else staged).copy_(
                    source, non_blocking=True
                )
            _copy_pieces(staged, targets, pieces, is_filling=False)

    def close(self) -> None:
        """Nothing more is queued for it."""
        if self._is_aside:
            _cuda.set_stream(self._stream)
            self._event = self._side.record_event()

    def hand_to(self, stream: Any) -> None:
        if self._is_aside:
            stream.wait_event(self._event)
        if stream != self._stream:
            if not self._is_aside:
                stream.wait_stream(self._stream)
            for target in self._targets:
                target.record_stream(stream)
        self._targets = []

    def __del__(self) -> None:
        """If it was never yielded, its memory is about to be freed."""
        if self._is_aside and self._targets and not _cuda_is_gone():
            self._stream.wait_stream(self._side)


def _cuda_is_gone(is_finalizing: Callable[[], bool] = sys.is_finalizing) -> bool:
    return is_finalizing() or not _cuda.is_initialized()


def _in_order(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements as they lie in memory."""
    if tensor.is_contiguous():
        return tensor
    count = math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return tensor.as_strided((count,), (1,))


def _copy_pieces(whole: torch.Tensor, tensors: list[Any], pieces: list[int], *, is_filling: bool) -> None:
    span = _core.Span(whole, whole.data_ptr(), whole.numel(), whole.get_device())
    for position in _core.copy_pieces(span, tensors, array.array("q", pieces), is_filling):
        number, nbytes, _, _, offset = pieces[5 * position : 5 * position + 5]
        if nbytes:
            ends = whole[offset : offset + nbytes], tensors[number].reshape(-1).view(torch.uint8)
            ends[not is_filling].copy_(ends[is_filling], non_blocking=True)


class Uploader:
    def __init__(self, ordinal: int) -> None:
        if ordinal >= torch.cuda.device_count():
            raise DeviceError(
                f"the loader's device is {devices.name(ordinal)}, but torch sees {torch.cuda.device_count()} "
                "GPUs here; leave device= out to have batches on the host"
            )
        self._index = ordinal
        self._stream = _streams.get(ordinal) or _streams.setdefault(ordinal, _cuda.Stream(ordinal))
        self._steps: collections.deque[Any] = collections.deque()  # Events, on the trainer's streams.

    def start(self, open_batch: Callable[[Mover], Any]) -> tuple[Any, Upload]:
        """`open_batch` builds a message, and passes its tensors through the function that it is given."""
        with _cuda.device(self._index):  # Setting a stream alone would open a context on the former device.
            upload = Upload(self._index, self._stream, _cuda.current_stream(self._index))
            try:
                return open_batch(upload), upload
            finally:
                upload.close()

    def keep_pace(self) -> None:
        """A loop that never waits for its GPU would pile batches up, on the host and there."""
        if len(self._steps) > _MOST_STEPS_AHEAD:
            self._steps[0].synchronize()

    def finish(self, upload: Upload) -> None:
        """Make its batch safe for the current stream."""
        stream = _cuda.current_stream(self._index)
        upload.hand_to(stream)
        event = self._steps.popleft() if len(self._steps) > _MOST_STEPS_AHEAD else _cuda.Event(blocking=True)
        event.record(stream)
        self._steps.append(event)


def uploader_for(device: Any) -> Uploader | None:
    ordinal = devices.HOST if device is None else devices.parse(device)
    if ordinal == devices.HOST:
        return None
    uploader = Uploader(ordinal)
    with _cuda.device(ordinal):
        torch_cuda.current_stream(ordinal)  # C can then ask torch for it.
    return uploader
