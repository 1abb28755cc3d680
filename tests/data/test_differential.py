"""The same program under torch's loader and cump's. torch's sets signal handlers, so tests run apart."""

import itertools
import multiprocessing
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

import cump.multiprocessing as mp
from cump.data import DataLoader
from tests.data.datasets import Drawn, DrawnTogether, Numbers, Stream, indices_of, mark_worker
from tests.support.compare import assert_same
from tests.support.processes import in_fresh_interpreter, run_function


def observe(kind, make_options, lengths):
    """The batches of epochs that are cut at those lengths, and a draw of the trainer's after each batch."""
    warnings.filterwarnings("ignore", "This DataLoader will create|'pin_memory' argument")
    torch.set_num_threads(1)
    random.seed(1)
    np.random.seed(2)
    torch.manual_seed(3)
    loader = kind(**make_options())
    seen = []
    for epoch, length in enumerate(lengths):
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        seen.append([(batch, torch.rand(1)) for batch in itertools.islice(loader, length)])
    return seen, torch.rand(1)


def compare(make_options, lengths=(None, 2, None)):
    ours, theirs = (observe(kind, make_options, lengths) for kind in (DataLoader, data.DataLoader))
    assert theirs[0][0]
    try:
        assert_same(ours, theirs)
    except (AssertionError, ValueError) as error:
        raise AssertionError(f"the loaders differ with {make_options()}") from error


def seeded():
    return torch.Generator().manual_seed(4)


def by_hand(samples):
    return {"list": samples, "draw": torch.rand(1), "array": np.arange(len(samples))}


def ending_in_collate(samples):
    return mp.collate(samples[::-1])


class Lazy:
    """Draws as it goes, so it shows when the loader reads it."""

    def __iter__(self):
        return (torch.randint(23, (1 + number % 3,)).tolist() for number in range(9))


SOURCES = [
    lambda: {"dataset": Drawn()},
    lambda: {"dataset": Drawn(), "batch_size": 4, "shuffle": True},
    lambda: {"dataset": Drawn(), "batch_size": 4, "shuffle": True, "generator": seeded(), "drop_last": True},
    lambda: {"dataset": Drawn(7), "batch_size": None, "shuffle": True},
    lambda: {"dataset": Drawn(2), "batch_size": 4, "pin_memory": True},
    lambda: {"dataset": Drawn(), "batch_size": 5, "sampler": data.WeightedRandomSampler(range(23), 18)},
    lambda: {"dataset": Drawn(), "batch_size": 3, "sampler": data.DistributedSampler(Drawn(), 2, 1)},
    lambda: {"dataset": Drawn(), "batch_sampler": Lazy()},
    lambda: {"dataset": DrawnTogether(), "batch_size": 4, "shuffle": True},
    lambda: {"dataset": Drawn(), "batch_size": 4, "collate_fn": by_hand},
    lambda: {"dataset": Drawn(), "batch_size": 4, "collate_fn": ending_in_collate},
    lambda: {"dataset": Stream(), "batch_size": 3},
    lambda: {"dataset": Stream(), "batch_size": 3, "drop_last": True, "generator": seeded()},
    lambda: {"dataset": Stream(), "batch_size": None},
    lambda: {
        "dataset": data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter(),
        "batch_size": 3,
    },
]

FRESH_WORKERS = [
    {"num_workers": 1, "prefetch_factor": 3, "timeout": 60},
    {"num_workers": 2, "worker_init_fn": mark_worker},
]
KEPT_WORKERS = [
    {"num_workers": 3, "prefetch_factor": 1, "persistent_workers": True, "worker_init_fn": mark_worker},
    {"num_workers": 2, "persistent_workers": True},
]


def test_a_grid_of_options_gives_torchs_batches():
    run_function(compare_the_grid, timeout=115)


def compare_the_grid():
    multiprocessing.set_start_method("fork")
    fresh = itertools.cycle(FRESH_WORKERS)
    for source, workers in [(each, way) for each in SOURCES for way in ({}, next(fresh), *KEPT_WORKERS)]:
        is_kept = workers.get("persistent_workers") or not workers
        compare(lambda: source() | workers, (None, 2, None) if is_kept else (None, 2))  # noqa: B023


@in_fresh_interpreter
def test_each_start_method_gives_torchs_batches():
    multiprocessing.set_forkserver_preload(["torch"])
    options = {"batch_size": 4, "shuffle": True, "num_workers": 1, "persistent_workers": True}

    def under(kind, context):
        more = {"dataset": Drawn(), "worker_init_fn": mark_worker, "multiprocessing_context": context}
        return observe(kind, lambda: options | more, (2, None))

    expected = under(data.DataLoader, "fork")
    for context in ("spawn", multiprocessing.get_context("forkserver"), mp.get_context("fork")):
        assert_same(under(DataLoader, context), expected)


def test_the_start_method_is_the_one_that_is_named_or_else_torchs(monkeypatch):
    def method_of(context):
        loader = DataLoader(Numbers(), num_workers=1, multiprocessing_context=context)
        return loader.multiprocessing_context.get_start_method()

    assert [method_of(each) for each in ("fork", "cump", mp.get_context("spawn"))] == ["fork", *["spawn"] * 2]
    for default, expected in [("fork", "fork"), ("forkserver", "forkserver"), ("loky", "spawn")]:
        monkeypatch.setattr(multiprocessing, "get_start_method", lambda default=default: default)
        assert method_of(None) == expected
    assert DataLoader(Numbers()).multiprocessing_context is None


@pytest.mark.parametrize("workers", [0, 1])
def test_a_profiler_sees_each_call_for_a_batch(workers):
    batches = iter(DataLoader(Numbers(), num_workers=workers))
    next(batches)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        next(batches), next(batches)
    assert sum(event.name.startswith("enumerate(DataLoader)") for event in profile.events()) == 2


class FirstIsLast(Numbers):
    def __init__(self, go):
        super().__init__()
        self.go = go

    def __getitem__(self, index):
        assert index or self.go.wait(60)
        return super().__getitem__(index)


class Halves(data.IterableDataset):
    def __init__(self, go):
        self.samples = FirstIsLast(go)

    def __iter__(self):
        return map(self.samples.__getitem__, range(data.get_worker_info().id, 24, 2))


def test_out_of_order_a_slow_batch_holds_nothing_up_and_every_sample_comes_once():
    for kind in (FirstIsLast, Halves):
        go = mp.Event()
        batches = iter(DataLoader(kind(go), 2, num_workers=2, in_order=False, multiprocessing_context="fork"))
        early = indices_of(itertools.islice(batches, 5))
        go.set()
        assert 0 not in early
        assert sorted(early + indices_of(batches)) == list(range(24))
