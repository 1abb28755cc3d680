"""Queues between processes and threads, however the processes were started."""

import itertools

import numpy as np
import pytest

import cump
from tests.support.processes import PATIENCE, Children, in_fresh_interpreter, run_function, run_python
from tests.support.tensors import KIB, filled, value_of
from tests.transport.common import get_values, in_thread, put_values


def double_each(requests, replies):
    for tensor in requests:
        replies.put(tensor * 2)
    replies.shutdown()


def assert_doubles(start, device):
    requests, replies = cump.Queue(2), cump.Queue()
    child = start(double_each, requests, replies)
    put_values(requests, range(20), device)
    requests.shutdown()
    assert [value_of(tensor) for tensor in replies] == list(range(0, 40, 2))
    child.join(PATIENCE)
    assert child.exitcode == 0


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_standard_child_exchanges_tensors_with_its_parent(children, device, method):
    assert_doubles(lambda *arguments: children.start(*arguments, method=method), device)


@in_fresh_interpreter
def test_a_forked_child_exchanges_host_tensors_with_its_parent():
    with Children() as children:
        assert_doubles(lambda *arguments: children.start(*arguments, method="fork"), "cpu")


def test_a_torch_child_exchanges_tensors_with_its_parent(torch, device):
    def start(target, *args):
        child = torch.multiprocessing.get_context("spawn").Process(target=target, args=args, daemon=True)
        child.start()
        return child

    assert_doubles(start, device)


def five_senders_exit_before_anything_is_read(device):
    q = cump.Queue()
    with Children() as children:
        children.join(*[children.start(put_values, q, [number], device) for number in range(5)])
    assert sorted(get_values(q, 5)) == list(range(5))


def test_messages_outlive_their_senders_and_nobody_complains(device):
    assert run_function(five_senders_exit_before_anything_is_read, device).stderr == ""


def forward_a_slice(source, destination, share):
    destination.put(source.get(timeout=PATIENCE)[100:200], share=share)


@pytest.mark.parametrize("share", [None, True])
def test_a_slice_forwarded_by_a_process_that_then_exits_arrives_whole(children, device, share):
    first, second = cump.Queue(), cump.Queue()
    first.put(filled(1, device).cumsum(0))
    children.run(forward_a_slice, first, second, share)
    put_values(first, [0] * 4, device)  # These would take the message's memory if it had been freed.
    assert second.get(timeout=PATIENCE).tolist() == list(range(101, 201))


SENDERS, MESSAGES = 4, 200


def send_numbered(q, sender, device):
    for number in range(MESSAGES):
        size = 4 + 4 * KIB * (number % 17)
        q.put((sender, number, filled(sender * MESSAGES + number, device, size)), timeout=PATIENCE)


def read_numbered(q):
    seen = []
    for sender, number, tensor in q:
        assert value_of(tensor) == sender * MESSAGES + number
        seen.append((sender, number))
    return seen


def assert_each_arrived_once_and_in_order(readings):
    everything = sorted(itertools.chain(*readings))
    assert everything == list(itertools.product(range(SENDERS), range(MESSAGES)))
    for seen, sender in itertools.product(readings, range(SENDERS)):
        numbers = [number for source, number in seen if source == sender]
        assert numbers == sorted(numbers)


def test_many_threads_share_one_handle(device):
    q = cump.Queue(8)
    readers = [in_thread(read_numbered, q) for _ in range(3)]
    for sender in [in_thread(send_numbered, q, sender, device) for sender in range(SENDERS)]:
        sender.result(PATIENCE)
    q.shutdown()
    assert_each_arrived_once_and_in_order([reader.result(PATIENCE) for reader in readers])


def report_numbered(pipe, q):
    pipe.send(read_numbered(q))


def test_many_senders_and_readers_deliver_each_message_once_and_in_its_senders_order(children, device):
    q = cump.Queue(64)
    pipes = [children.converse(report_numbered, q)[1] for _ in range(2)]
    children.join(*[children.start(send_numbered, q, sender, device) for sender in range(SENDERS)])
    q.shutdown()
    assert_each_arrived_once_and_in_order([pipe.recv() for pipe in pipes])


def put_and_close(q):
    q.put(np.ones(3))
    q.close()
    q.join_thread()


def test_close_is_local_to_the_process_that_calls_it(children):
    q = cump.Queue()
    children.run(put_and_close, q)
    put_values(q, [2])
    assert get_values(q, 2) == [1, 2]


def test_an_interpreter_exits_quietly_with_messages_queued_tensors_held_and_a_thread_blocked(device):
    program = f"""
import cump
from tests.transport.common import blocked, put_values
q = cump.Queue()
put_values(q, range(3), {device!r})
held = q.get()
cycle = [q.get()]
cycle.append(cycle)
blocked(cump.Queue().get)
"""
    assert run_python("-c", program).stderr == ""
