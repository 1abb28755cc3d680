"""The private parts of torch's DataLoader. cump's reuses them, so that one seed gives the same batches."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler
from torch.utils.data import IterDataPipe, MapDataPipe, dataloader, graph_settings
from torch.utils.data._utils import collate as collation
from torch.utils.data._utils import pin_memory as pinning
from torch.utils.data._utils import worker as workers

_dataloader: Any = dataloader
_workers: Any = workers
_pinning: Any = pinning


def _rules(stack: Callable[[Any], Any]) -> dict[Any, Any]:
    def rule(tensors: Any, *, collate_fn_map: Any = None) -> Any:
        stacked = stack(tensors)
        return (
            collation.collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)
            if stacked is None
            else stacked
        )

    rules = dict(collation.default_collate_fn_map)
    if rules.get(torch.Tensor) is collation.collate_tensor_fn:  # The program may have a rule of its own.
        rules[torch.Tensor] = rule
    return rules


def collate(batch: Sequence[Any], stack: Callable[[Any], Any]) -> Any:
    """As `default_collate`, with `stack` for each list of tensors. Where that gives None, torch stacks."""
    return collation.collate(batch, collate_fn_map=_rules(stack))


def always_stack_with(stack: Callable[[Any], Any]) -> None:
    """Make `default_collate` itself do that, in this process."""
    collation.default_collate_fn_map.update(_rules(stack))


def _has_cuda() -> bool:
    return torch.cuda.is_available() and not torch.version.hip


def before_pinning(prepare: Callable[[torch.Tensor], object]) -> None:
    """Have loaders pass each tensor to `prepare` before they ask for a page-locked copy of it."""
    standard = _pinning.pin_memory

    @functools.wraps(standard)
    def pin_memory(data: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(data, torch.Tensor) and _has_cuda():
            prepare(data)
        return standard(data, *args, **kwargs)

    _pinning.pin_memory = pin_memory


class Recipe(NamedTuple):
    """What a worker needs in order to load batches as one of torch's would."""

    dataset: Any
    is_iterable: bool
    is_batched: bool
    collate_fn: Any
    drop_last: bool
    worker_init_fn: Any
    num_workers: int
    base_seed: int

    def seed_worker(self, index: int, pipe_seed: int | None) -> None:
        torch.set_num_threads(1)
        seed = self.base_seed + index
        random.seed(seed)
        torch.manual_seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(_workers._generate_state(self.base_seed, index))
        self.seed_pipe(pipe_seed)
        _workers._worker_info = _workers.WorkerInfo(
            id=index, num_workers=self.num_workers, seed=seed, dataset=self.dataset
        )

    def seed_pipe(self, seed: int | None) -> None:
        if seed is not None:
            graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(seed))

    def new_fetcher(self) -> Any:
        """For one epoch. Its `fetch` loads indices, or raises StopIteration at an iterable's end."""
        kinds = _dataloader._DatasetKind
        kind = kinds.Iterable if self.is_iterable else kinds.Map
        return kinds.create_fetcher(kind, self.dataset, self.is_batched, self.collate_fn, self.drop_last)


Standard = dataloader.DataLoader
"""torch's class, whatever a program has since bound its name to."""


def index_sampler_of(loader: Any) -> Any:
    """What gives the indices of each batch."""
    return loader._index_sampler


def drop_iterator(loader: Any) -> None:
    """End its persistent workers, if it has any."""
    iterator, loader._iterator = loader._iterator, None
    if iterator is not None:
        iterator._shutdown_workers()


def choose_iterators_with(choose: Callable[[Any, Callable[[Any], Any]], Any]) -> None:
    """Have `choose(loader, torch's own way)` make every loader's iterator."""
    standard = Standard._get_iterator

    @functools.wraps(standard)
    def get_iterator(loader: Any) -> Any:
        return choose(loader, standard)

    Standard._get_iterator = get_iterator  # type: ignore[method-assign,assignment]


class Loader(dataloader.DataLoader[Any]):
    """A DataLoader whose iterator comes from `new_iterator`."""

    def _new_iterator(self) -> Any:
        raise NotImplementedError

    def _get_iterator(self) -> Any:
        return self._new_iterator()


class Iterator(dataloader._BaseDataLoaderIter):
    """torch's part of an iterator: it draws the seeds, runs the sampler, and counts what is yielded."""

    def __init__(self, loader: Any) -> None:
        dataloader._BaseDataLoaderIter.__init__(self, loader)
        initialise = loader.worker_init_fn
        if isinstance(self._dataset, IterDataPipe | MapDataPipe) and loader.num_workers:
            initialise = functools.partial(
                _dataloader._sharding_worker_init_fn, initialise, self._world_size, self._rank
            )
        elif isinstance(self._dataset, IterDataPipe | MapDataPipe):
            graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)
        self.recipe = Recipe(
            self._dataset,
            self._dataset_kind == _dataloader._DatasetKind.Iterable,
            self._auto_collation,
            self._collate_fn,
            self._drop_last,
            initialise,
            self._num_workers,
            int(self._base_seed),
        )

    @property
    def pipe_seed(self) -> int | None:
        return self._shared_seed

    @property
    def pins(self) -> bool:
        """Whether the loader's pin_memory applies, and means CUDA's."""
        return bool(self._pin_memory) and _has_cuda()

    def next_indices(self) -> Any:
        """Raises StopIteration at the sampler's end."""
        return self._next_index()  # type: ignore[no-untyped-call]

    def pinned(self, batch: Any) -> Any:
        """As the loader's pin_memory asks."""
        return _pinning.pin_memory(batch, self._pin_memory_device) if self._pin_memory else batch

    def restart_sampler(self, loader: Any) -> None:
        dataloader._BaseDataLoaderIter._reset(self, loader)

    def begin_epoch(self, loader: Any) -> None:
        raise NotImplementedError

    def next_batch(self) -> Any:
        raise NotImplementedError

    def close(self) -> None:
        """End the workers, if there are any."""

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self.begin_epoch(loader)

    def __next__(self) -> Any:
        """torch's marks the call for a profiler even when none is on, which is a quarter of a small batch."""
        if profiler._is_profiler_enabled or self._IterableDataset_len_called is not None:
            return super().__next__()
        batch = self.next_batch()
        self._num_yielded += 1
        return batch

    def _next_data(self) -> Any:
        return self.next_batch()

    def _shutdown_workers(self) -> None:
        self.close()


class IteratorWithWorkers(Iterator, dataloader._MultiProcessingDataLoaderIter):
    """Libraries look for that class of torch's, and for its processes. Nothing else of it is used."""

    def list_workers(self) -> list[Any]:
        raise NotImplementedError

    _workers: Any = property(lambda self: self.list_workers())

    def __del__(self) -> None:
        pass
