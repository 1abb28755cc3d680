"""Handles travel by pickle: into children, messages and tasks."""

import multiprocessing
import pickle

import numpy as np
import pytest

import cump
from tests.support.processes import PATIENCE, run_script, wait_until
from tests.support.tensors import value_of
from tests.transport.common import get_values, hold_one, put_values, round_trip


def tickets():
    return cump.stats()["tickets"]


def test_a_pickle_keeps_its_queue_alive_until_it_is_loaded():
    before = tickets()
    q = cump.Queue()
    put_values(q, [1])
    data = pickle.dumps(q)
    del q
    assert tickets() == before + 1
    assert get_values(pickle.loads(data), 1) == [1]
    assert tickets() == before


def test_one_pickle_loads_many_times_while_its_queue_lives():
    q = cump.Queue()
    data = pickle.dumps(q)
    for value in range(3):
        put_values(pickle.loads(data), [value])
    assert get_values(q, 3) == [0, 1, 2]


def test_a_spent_pickle_of_a_queue_that_is_gone_raises_and_never_reaches_another_queue():
    data = pickle.dumps(cump.Queue())
    pickle.loads(data).close()
    successor = cump.Queue()
    with pytest.raises(cump.Error):
        pickle.loads(data).put("astray")
    assert successor.empty()


def test_a_queue_survives_while_its_child_starts(children):
    q = cump.Queue()
    put_values(q, [1])
    _, pipe = children.converse(hold_one, q)
    q.close()
    assert pipe.recv() == 1


def test_a_handle_keeps_its_queues_settings():
    q = round_trip(cump.Queue(1, overflow="drop_oldest", share=False))
    shared = cump.empty(3, np.float32)
    for value in (1, 2, 3):
        shared[:] = value
        if value < 3:
            q.put_nowait(shared)
    assert (q.dropped, get_values(q, 1)) == (1, [2])


def send_one_of_each_handle(q):
    inner, event, broadcast = cump.Queue(), cump.Event(), cump.Broadcast()
    subscription = broadcast.subscribe()
    put_values(inner, [1])
    put_values(broadcast, [2])
    event.set()
    q.put((inner, event, broadcast, subscription))


def test_handles_in_a_message_outlive_the_process_that_made_them(children):
    q = cump.Queue()
    children.run(send_one_of_each_handle, q)
    inner, event, broadcast, subscription = q.get(timeout=PATIENCE)
    put_values(broadcast, [3])
    assert (get_values(inner, 1), event.is_set(), get_values(subscription, 2)) == ([1], True, [2, 3])


@pytest.mark.parametrize("fate", ["evicted", "never read"])
def test_a_handle_in_a_message_that_is_never_delivered_is_released(usage, fate):
    before = tickets()
    outer, inner = cump.Queue(1, overflow="drop_oldest"), cump.Queue()
    put_values(inner, [1])
    outer.put([inner, cump.empty(3, np.int8)])
    inner.close()
    if fate == "evicted":
        outer.put(None)
        outer.get()
    else:
        outer.close()
    usage.wait_until_released()
    wait_until(lambda: tickets() == before, "the tickets to go")


def test_a_queue_is_an_argument_of_a_standard_pools_task_and_outlives_recycled_workers():
    q = cump.Queue()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for value in range(2):
            pool.apply(put_values, (q, [value]))
        pool.close()
        pool.join()
    assert get_values(q, 2) == [0, 1]


def test_an_unrelated_process_adopts_the_domain_of_the_first_handle_it_loads():
    q = cump.Queue()
    program = """
        import pickle, sys
        import numpy as np

        q = pickle.loads(bytes.fromhex(sys.argv[1]))
        import cump

        q.put((np.full(3, 7), cump.stats()["domain"]))
    """
    run_script(program, pickle.dumps(q).hex())
    array, domain = q.get(timeout=PATIENCE)
    assert (value_of(array), domain) == (7, cump.stats()["domain"])


def test_a_handle_whose_job_has_ended_raises_domain_error():
    data = run_script("import cump, pickle; print(pickle.dumps(cump.Queue()).hex())").stdout
    with pytest.raises(cump.DomainError):
        pickle.loads(bytes.fromhex(data)).get(timeout=1)
