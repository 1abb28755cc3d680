"""One queue in one process: order, snapshots, bounds, shutdown and the standard library's methods."""

import multiprocessing.queues
import os
import queue
import signal
import threading
import time

import numpy as np
import pytest

import cump
from tests.support.processes import PATIENCE, in_fresh_interpreter
from tests.support.tensors import KIB, MIB, device_of, filled, finish_work, value_of
from tests.transport.common import FailsOnArrival, blocked, get_values, put_values, round_trip


def test_put_and_get_work_in_one_process_and_keep_order(device):
    q = cump.Queue()
    put_values(q, range(100), device)
    assert get_values(q, 100) == list(range(100))


def test_a_tensor_arrives_on_the_device_it_left(device):
    assert device_of(round_trip(filled(1, device))) == device


def test_the_sender_may_overwrite_its_tensor_once_put_returns(device):
    q = cump.Queue()
    tensor = filled(0, device, MIB)
    for _ in range(10):
        tensor += 1
        q.put(tensor)
    assert get_values(q, 10) == list(range(1, 11))


def test_the_reader_may_write_to_its_tensor_without_touching_the_senders(device):
    sent = filled(1, device)
    got = round_trip(sent)
    got += 1
    assert (value_of(sent), value_of(got)) == (1, 2)


def test_the_rest_of_a_message_is_a_snapshot_too():
    q = cump.Queue()
    message = {"step": 1}
    q.put(message)
    message["step"] = 2
    assert q.get() == {"step": 1}


@pytest.mark.parametrize("value", [None, 0, "", b"x" * (3 * MIB), {"a": [1.5, (2, {3})]}], ids=type)
def test_a_message_needs_no_tensor(value):
    assert round_trip(value) == value


def test_an_empty_queue_raises_empty():
    q = cump.Queue()
    for get in (q.get_nowait, lambda: q.get(False), lambda: q.get(timeout=0), lambda: q.get(False, 1000)):
        with pytest.raises(queue.Empty):
            get()


def test_a_full_queue_raises_full_and_keeps_nothing_of_the_refused_message(device, usage):
    q = cump.Queue(2)
    put_values(q, [1, 2], device)
    for put in (q.put_nowait, lambda x: q.put(x, False), lambda x: q.put(x, timeout=0.01)):
        with pytest.raises(queue.Full):
            put(filled(3, device))
    assert get_values(q, 2) == [1, 2]
    assert q.empty()
    usage.wait_until_released()


def test_a_timeout_never_ends_early():
    q = cump.Queue(1)
    start = time.monotonic()
    with pytest.raises(queue.Empty):
        q.get(timeout=0.15)
    q.put(1)
    with pytest.raises(queue.Full):
        q.put(2, timeout=0.15)
    assert time.monotonic() - start >= 0.3


@pytest.mark.parametrize("timeout", [None, 1e12, float("inf")])
def test_a_blocked_get_lets_other_threads_run_and_wakes_on_a_put(timeout):
    q = cump.Queue()
    reader = blocked(q.get, True, timeout)
    q.put("hello")
    assert reader.result(PATIENCE) == "hello"


def test_a_blocked_put_wakes_when_there_is_room(device):
    q = cump.Queue(1)
    put_values(q, [1], device)
    sender = blocked(q.put, filled(2, device))
    assert get_values(q, 2) == [1, 2]
    sender.result(PATIENCE)


def test_qsize_empty_and_full_follow_the_queue(device):
    q = cump.Queue(2)
    states = []
    for value in range(2):
        states.append((q.qsize(), q.empty(), q.full()))
        put_values(q, [value], device)
        finish_work(device)
    states.append((q.qsize(), q.empty(), q.full()))
    assert states == [(0, True, False), (1, False, False), (2, False, True)]
    assert value_of(q.get_nowait()) == 0


@pytest.mark.parametrize("maxsize", [0, -1])
def test_a_maxsize_that_is_not_positive_sets_no_bound(maxsize):
    q = cump.Queue(maxsize)
    for number in range(5000):
        q.put_nowait(number)
    assert not q.full()
    assert [q.get_nowait() for _ in range(5000)] == list(range(5000))


def test_max_bytes_bounds_what_is_waiting(device):
    q = cump.Queue(max_bytes=MIB)
    put_values(q, [1, 2], device, 400 * KIB)
    with pytest.raises(queue.Full):
        q.put_nowait(filled(3, device, 400 * KIB))
    q.put_nowait(filled(4, device))
    assert get_values(q, 3) == [1, 2, 4]


def test_an_empty_queue_admits_one_oversized_message(device):
    q = cump.Queue(max_bytes=KIB)
    q.put_nowait(filled(1, device, MIB))
    with pytest.raises(queue.Full):
        q.put_nowait(filled(2, device, MIB))
    assert get_values(q, 1) == [1]


@pytest.mark.parametrize("bound", [{"maxsize": 1}, {"max_bytes": 6 * KIB}], ids=str)
def test_tensors_that_the_reader_keeps_do_not_count_against_the_bound(device, bound):
    q = cump.Queue(**bound)
    kept = []
    for value in range(20):
        q.put_nowait(filled(value, device))
        kept.append(q.get(timeout=PATIENCE))
    assert [value_of(tensor) for tensor in kept] == list(range(20))


@pytest.mark.parametrize("bound", [{"maxsize": 3}, {"max_bytes": 350 * KIB}], ids=str)
def test_drop_oldest_keeps_the_newest_and_counts_the_rest(device, bound, usage):
    q = cump.Queue(overflow="drop_oldest", **bound)
    for value in range(10):
        q.put_nowait(filled(value, device, 100 * KIB))
    finish_work(device)
    assert get_values(q, 3) == [7, 8, 9]
    assert q.dropped == 7
    usage.wait_until_released()


def test_after_shutdown_readers_drain_the_queue_and_then_get_shutdown(device):
    q = cump.Queue()
    put_values(q, [1, 2], device)
    q.shutdown()
    q.shutdown()
    with pytest.raises(cump.ShutDown):
        q.put(filled(3, device))
    assert get_values(q, 2) == [1, 2]
    for get in (q.get, q.get_nowait):
        with pytest.raises(cump.ShutDown):
            get()


def test_iteration_ends_at_shutdown(device):
    q = cump.Queue()
    put_values(q, range(5), device)
    q.shutdown()
    assert [value_of(tensor) for tensor in q] == list(range(5))


def test_shutdown_wakes_blocked_readers_and_senders():
    empty, full = cump.Queue(), cump.Queue(1)
    full.put(1)
    waiters = [blocked(empty.get), blocked(empty.get), blocked(full.put, 2)]
    empty.shutdown()
    full.shutdown()
    assert [type(waiter.exception(PATIENCE)) for waiter in waiters] == [cump.ShutDown] * 3
    assert list(full) == [1]


def test_it_has_every_method_of_the_standard_queue():
    names = [name for name in dir(multiprocessing.queues.Queue) if not name.startswith("_")]
    q = cump.Queue()
    assert [name for name in names if not callable(getattr(q, name, None))] == []


def test_a_closed_queue_refuses_use_but_its_tensors_stay_valid(device):
    q = cump.Queue()
    put_values(q, [1, 2], device)
    kept = q.get(timeout=PATIENCE)
    q.close()
    q.close()
    q.join_thread()
    q.cancel_join_thread()
    for call in (q.get, lambda: q.put(3)):
        with pytest.raises(ValueError, match="closed"):
            call()
    assert value_of(kept) == 1


@pytest.mark.parametrize(
    ("arguments", "culprit"),
    [
        ({"maxsize": "3"}, "maxsize"),
        ({"max_bytes": -1}, "max_bytes"),
        ({"overflow": "drop"}, "overflow"),
        ({"device": "tpu"}, "device"),
        ({"share": "yes"}, "share"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, culprit):
    with pytest.raises((TypeError, ValueError), match=culprit):
        cump.Queue(**arguments)


@pytest.mark.parametrize("timeout", ["1", float("nan")])
def test_a_bad_timeout_is_refused_and_loses_nothing(timeout):
    q = cump.Queue()
    q.put(1)
    with pytest.raises((TypeError, ValueError)):
        q.get(timeout=timeout)
    assert q.get_nowait() == 1


def test_errors_derive_from_what_a_caller_would_already_catch():
    errors = [cump.ShutDown, cump.ProducerDied, cump.OutOfMemoryError, cump.DeviceError, cump.DomainError]
    assert all(issubclass(error, cump.Error) for error in errors)
    assert issubclass(cump.ProducerDied, queue.Empty)
    assert issubclass(cump.OutOfMemoryError, MemoryError)


class Unpicklable:
    def __reduce__(self):
        raise TypeError("this object stays here")


def test_a_message_that_cannot_be_pickled_fails_in_put_and_leaks_nothing(device, usage):
    q = cump.Queue(1)
    with pytest.raises(TypeError, match="this object stays here"):
        q.put([filled(1, device), cump.Queue(), Unpicklable()])
    usage.wait_until_released()
    q.put_nowait(filled(2, device))
    assert get_values(q, 1) == [2]


def test_a_message_that_cannot_be_unpickled_fails_one_get_and_leaks_nothing(device, usage):
    q = cump.Queue()
    q.put([filled(1, device), FailsOnArrival(), filled(1, device)])
    put_values(q, [2], device)
    with pytest.raises(ValueError, match="not a number"):
        q.get(timeout=PATIENCE)
    assert get_values(q, 1) == [2]
    usage.wait_until_released()


class PutsWhilePickled:
    def __init__(self, q):
        self.q = q

    def __reduce__(self):
        self.q.put(np.full(3, 2))
        return str, ("inner",)


def test_a_put_made_while_another_is_pickling_does_not_mix_their_tensors():
    q = cump.Queue()
    q.put([np.full(3, 1), PutsWhilePickled(q), np.full(3, 3)])
    assert get_values(q, 1) == [2]
    first, middle, last = q.get()
    assert (value_of(first), middle, value_of(last)) == (1, "inner", 3)


@in_fresh_interpreter
def test_ctrl_c_interrupts_every_blocking_call_and_the_queue_goes_on():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    empty, full = cump.Queue(), cump.Queue(1)
    put_values(full, [1])
    for call in (empty.get, lambda: full.put(filled(2, "cpu")), cump.Event().wait):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            call()
    assert get_values(full, 1) == [1]
    full.put_nowait(filled(3, "cpu"))
    assert get_values(full, 1) == [3]


def test_stats_describes_each_queue():
    known = {entry["id"] for entry in cump.stats()["queues"]}
    q = cump.Queue(2, overflow="drop_oldest")
    put_values(q, range(3))
    q.get()
    (entry,) = [entry for entry in cump.stats()["queues"] if entry["id"] not in known]
    expected = {"name": None, "kind": "queue", "size": 1, "maxsize": 2, "puts": 3, "gets": 1, "dropped": 1}
    assert {key: entry[key] for key in expected} == expected
    assert 4 * KIB <= entry["bytes"] < 8 * KIB
