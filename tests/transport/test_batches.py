"""put_many and get_many."""

import queue

import pytest

import cump
from tests.support.processes import PATIENCE
from tests.support.tensors import MIB, filled, finish_work, value_of
from tests.transport.common import FailsOnArrival, blocked, get_values, put_values


def test_put_many_sends_separate_messages_in_order(device):
    q = cump.Queue()
    q.put_many(filled(value, device) for value in range(5))
    q.put_many([])
    assert q.qsize() == 5
    assert get_values(q, 5) == list(range(5))


def test_put_many_snapshots_each_item_as_it_is_produced(device):
    def reuse_one_buffer():
        buffer = filled(0, device)
        for _ in range(3):
            buffer += 1
            yield buffer

    q = cump.Queue()
    q.put_many(reuse_one_buffer())
    assert get_values(q, 3) == [1, 2, 3]


def test_put_many_feeds_a_queue_smaller_than_the_batch():
    q = cump.Queue(2)
    sender = blocked(q.put_many, range(10))
    assert [q.get(timeout=PATIENCE) for _ in range(10)] == list(range(10))
    sender.result(PATIENCE)


def test_put_many_that_times_out_has_sent_a_prefix():
    q = cump.Queue(2)
    with pytest.raises(queue.Full):
        q.put_many(range(5), timeout=0.01)
    q.shutdown()
    assert list(q) == [0, 1]


def test_get_many_takes_what_is_ready_up_to_its_limit(device):
    q = cump.Queue()
    put_values(q, range(5), device)
    finish_work(device)
    assert [[value_of(tensor) for tensor in q.get_many(3)] for _ in range(2)] == [[0, 1, 2], [3, 4]]


def test_get_many_waits_for_the_first_message_only():
    q = cump.Queue()
    with pytest.raises(queue.Empty):
        q.get_many(3, timeout=0.01)
    reader = blocked(q.get_many, 3)
    q.put(1)
    assert reader.result(PATIENCE) == [1]


def test_get_many_returns_the_last_messages_before_it_reports_shutdown():
    q = cump.Queue()
    q.put_many([1, 2])
    q.shutdown()
    assert q.get_many(5) == [1, 2]
    with pytest.raises(cump.ShutDown):
        q.get_many(5)


@pytest.mark.parametrize("limit", [0, -1])
def test_get_many_refuses_a_limit_below_one(limit):
    q = cump.Queue()
    q.put(1)
    with pytest.raises(ValueError, match="max_items"):
        q.get_many(limit)
    assert q.get_nowait() == 1


def test_a_message_that_cannot_be_unpickled_does_not_take_its_batch_with_it():
    q = cump.Queue()
    q.put_many([1, FailsOnArrival(), 2])
    got, errors = [], 0
    while len(got) < 2:
        try:
            got += q.get_many(5, block=False)
        except ValueError:
            errors += 1
    assert (got, errors) == ([1, 2], 1)


def test_keeping_one_message_of_a_batch_does_not_pin_the_others(usage):
    q = cump.Queue()
    q.put_many([filled(value, "cpu", MIB) for value in range(4)])
    kept = q.get_many(4)[2]
    assert usage.used("cpu") < 2 * MIB
    assert value_of(kept) == 2


def test_an_error_that_a_batch_has_put_off_keeps_the_queue_ready_until_it_is_raised():
    q = cump.Queue()
    descriptor = q.fileno()
    q.put_many([1, FailsOnArrival()])
    assert q.get_many(5) == [1]
    assert (cump.wait([descriptor], 0), cump.wait([q], 0)) == ([descriptor], [q])
    with pytest.raises(ValueError, match="not a number"):
        q.get()
    assert cump.wait([descriptor, q], 0) == []
