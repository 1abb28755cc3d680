"""Futures, results and iterators keep nothing for too long, and threads can share them."""

import collections
import copy
import gc
import itertools
import sys
import time
import weakref

import pytest

import cump
from tests.support.processes import PATIENCE
from tests.transport.common import in_thread


class Thing:
    pass


def fail_for_odd(number):
    if number % 2:
        raise KeyError(number)
    return number


def use_every_method(pool, function, argument):
    assert pool.apply(function, (argument,), {"key": None}) == 1
    assert pool.submit(abs, pool.submit_to(0, function, argument)).result(PATIENCE) == 1
    assert pool.map_async(function, [argument] * 3, 2, len).get(PATIENCE) == [1] * 3
    for method in (pool.imap, pool.imap_unordered):
        assert list(method(function, [argument] * 3, 2)) == [1] * 3
        with pytest.raises(TypeError):
            list(method(function, [None]))
    assert isinstance(pool.submit(function, (number for number in argument)).exception(), TypeError)
    with pytest.raises(TypeError):
        pool.map_async(function, [None], 1, id, id).get(PATIENCE)


def test_calls_leave_no_reference_behind_in_the_caller_or_the_worker():
    def objects():
        gc.collect()
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        return sys.getallocatedblocks()

    rounds, argument = 100, [1, 2]
    before = sys.getrefcount(argument)
    with cump.Pool(1) as pool:
        counts = []
        for _ in range(3):
            for _ in range(rounds):
                use_every_method(pool, min, argument)
            counts.append((pool.apply(objects), objects()))
    gc.collect()
    assert sys.getrefcount(argument) == before
    assert all(min(b - a, c - b) < rounds for a, b, c in zip(*counts, strict=True)), counts


def test_a_copy_of_a_result_gives_the_same_value():
    with cump.Pool(1) as pool:
        results = pool.apply_async(abs, (-1,)), pool.map_async(abs, [-2])
        assert [copy.copy(result).get(PATIENCE) for result in results] == [1, [2]]


@pytest.mark.parametrize("kind", ["future", "result", "map"])
def test_a_value_that_refers_to_its_holder_is_collected(kind):
    with cump.Pool(1) as pool:
        holder, read = {
            "future": lambda: (pool.submit(Thing), lambda future: future.result()),
            "result": lambda: (pool.apply_async(Thing), lambda result: result.get()),
            "map": lambda: (pool.starmap_async(Thing, [()]), lambda result: result.get()[0]),
        }[kind]()
        value = read(holder)
    value.holder = holder
    references = weakref.ref(value), weakref.ref(holder)
    del value, holder
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("method", ["imap", "imap_unordered"])
def test_threads_that_share_an_imap_get_each_value_and_each_error_once(method):
    def read():
        seen = []
        while True:
            try:
                seen.append(results.next(PATIENCE))
            except KeyError as error:
                seen.append(error.args[0])
            except StopIteration:
                return seen

    with cump.Pool(2) as pool:
        results = getattr(pool, method)(fail_for_odd, range(600))
        readers = [in_thread(read) for _ in range(4)]
        seen = collections.Counter(number for reader in readers for number in reader.result(PATIENCE))
    assert seen == collections.Counter(range(600))


def test_a_collection_that_lets_another_thread_read_an_imap_repeats_and_loses_nothing():
    def give_way(phase, details):
        time.sleep(0.0002)
        junk.extend([set() for _ in range(12)])  # So that the next allocation starts another.

    thresholds, junk = gc.get_threshold(), []
    with cump.Pool(2) as pool:
        results = pool.imap(abs, range(200))
        try:
            gc.callbacks.append(give_way)
            gc.set_threshold(2, 10**6, 10**6)
            readers = [in_thread(lambda: list(results)) for _ in range(4)]
            seen = [number for reader in readers for number in reader.result(PATIENCE)]
        finally:
            gc.set_threshold(*thresholds)
            gc.callbacks.remove(give_way)
    assert sorted(seen) == list(range(200))


def test_an_imap_that_a_tasks_error_has_left_stops_though_the_error_is_kept():
    pool = cump.Pool(1)
    with pytest.raises(KeyError) as caught:
        for _ in pool.imap(fail_for_odd, itertools.count()):
            pass
    pool.close()
    try:
        in_thread(pool.join).result(PATIENCE / 3)
    finally:
        pool.terminate()
    assert caught.value.args == (1,)
