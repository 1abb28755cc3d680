"""cump's DataLoader."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch

from cump._compat import lightning_loops
from cump._process import settings
from cump._torch import torch_loader
from cump._transport import devices
from cump.data import _epochs, _state, _takeover, _timings

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(torch_loader.Loader, Generic[_T_co]):
    """torch's DataLoader, with all its arguments. For one seed it yields the same batches in the same order.

    Args:
        device: Where batches arrive. They are uploaded ahead, and are safe to use on the stream that is
            current when each is yielded.
        retries: How many more times to load a batch whose worker has died or passed `timeout`.
    """

    __module__ = "cump.data"

    # Lightning and accelerate make a loader anew from its arguments, so each is named here.
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: Any = None,
        retries: int = 0,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        if device is not None:
            devices.parse(device)
        self.in_order, self.device, self.retries = in_order, device, settings.retries(retries)

    @property
    def multiprocessing_context(self) -> Any:
        """cump's, for the same start method, so that a loader made from these arguments uses cump too."""
        given = super().multiprocessing_context
        return _takeover.LoaderContext(given, self.device, self.retries) if self.num_workers else given

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        vars(torch_loader.Standard)["multiprocessing_context"].fset(self, context)

    def __iter__(self) -> Any:
        rolls_over = _state.resumes_after_last_batch(self) and lightning_loops.batches_counted() is not None
        batches = super().__iter__()
        return self._with_next_epoch(batches) if rolls_over else batches

    def _with_next_epoch(self, rest: Iterable[Any]) -> Iterator[Any]:
        """Lightning counts batches, and may begin an epoch without having asked for the last one's end."""
        yield from rest
        if lightning_loops.batches_counted() == 0:
            yield from self

    def _new_iterator(self) -> Any:
        if self.num_workers:
            return _epochs.FromWorkers(self, self.device, self.retries, keeps_state=True)
        return _epochs.InProcess(self)

    def stats(self) -> dict[str, Any]:
        """The loop's share of time waiting, the workers' time by stage, and the slowest indices."""
        return _timings.of(self).summary()

    def state_dict(self) -> dict[str, Any]:
        """Plain data from which a loader like this one can go on after the last batch that was yielded."""
        return _state.save(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration gives the batches that were left. A state that doesn't fit raises ValueError."""
        _state.load(self, state)
