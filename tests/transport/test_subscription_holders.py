"""A subscription lasts while someone can read it, and no longer."""

import copy
import os
import queue
import sys

import pytest

import cump
from tests.support.processes import PATIENCE, Children, in_fresh_interpreter, sleep_forever
from tests.support.tensors import MIB
from tests.support.usage import Usage
from tests.transport.common import ask, blocked, put_values


def hold_unread(pipe, subscription):
    pipe.send("holding")
    sleep_forever()


@pytest.mark.parametrize("ending", ["closed", "dropped", "sent to a child that is killed"])
@in_fresh_interpreter
def test_bystanders_that_were_forked_do_not_keep_a_subscription_in_the_senders_way(ending):
    usage, broadcast = Usage(), cump.Broadcast(1)
    subscription = broadcast.subscribe()
    with Children() as children:
        for _ in range(2):
            children.start(sleep_forever, method="fork")
        put_values(broadcast, [1], "cpu", MIB)
        if ending == "closed":
            subscription.close()
        elif ending == "dropped":
            del subscription
        else:
            reader, pipe = children.converse(hold_unread, subscription)
            pipe.recv()
            children.kill(reader)
        broadcast.put_many(range(3), timeout=10)
        usage.wait_until_released()


def read_when_asked(pipe, holder):
    pipe.send([holder["updates"].get(timeout=PATIENCE) for _ in range(pipe.recv())])


@in_fresh_interpreter
def test_a_forked_child_that_was_given_a_subscription_may_be_slow_to_begin_reading():
    broadcast = cump.Broadcast(1)
    holder = {"updates": broadcast.subscribe()}
    with Children() as children:
        _, pipe = children.converse(read_when_asked, holder, method="fork")
        holder.clear()
        broadcast.put(1)
        with pytest.raises(queue.Full):
            broadcast.put("no room", timeout=1)
        sender = blocked(broadcast.put, 2)
        assert ask(pipe, 2) == [1, 2]
        sender.result(PATIENCE)


def become_another_program(pipe, subscription):
    _kept = subscription.get(timeout=PATIENCE)
    pipe.send("read")
    os.execv(sys.executable, [sys.executable, "-S", "-c", "import signal; signal.pause()"])


@pytest.mark.parametrize("method", ["spawn", "fork"])
@in_fresh_interpreter
def test_a_reader_that_calls_exec_gives_up_its_subscription_and_its_memory(method):
    usage, broadcast = Usage(), cump.Broadcast(1)
    with Children() as children:
        reader, pipe = children.converse(become_another_program, broadcast.subscribe(), method=method)
        put_values(broadcast, [1], "cpu", MIB)
        pipe.recv()
        broadcast.put_many(range(3), timeout=10)
        usage.wait_until_released()
        assert reader.is_alive()


@pytest.mark.parametrize("duplicate", [copy.copy, lambda original: copy.deepcopy({"s": original})["s"]])
def test_a_copy_of_a_subscription_is_the_subscription(duplicate):
    broadcast = cump.Broadcast()
    subscription = broadcast.subscribe()
    broadcast.put(1)
    assert duplicate(subscription) is subscription
    assert subscription.get_nowait() == 1


def follow_then_leave(rank, settings, results):
    subscription = settings["feeds"][rank]
    results.put((rank, [subscription.get(timeout=PATIENCE) for _ in range(2 + 3 * rank)]))


def test_each_rank_reads_its_own_subscription_and_one_that_has_ended_holds_nobody_up():
    broadcast, results = cump.Broadcast(1), cump.Queue()
    settings = {"feeds": tuple(broadcast.subscribe() for _ in range(3))}
    ranks = cump.spawn(follow_then_leave, (settings, results), nprocs=3, join=False, daemon=True)
    broadcast.put_many(range(8), timeout=PATIENCE)
    while not ranks.join():
        pass
    assert dict(results.get_many(3)) == {rank: list(range(2 + 3 * rank)) for rank in range(3)}


def read_the_same_one(rank, subscription, first_has_read, second_has_tried):
    if rank == 0:
        assert subscription.get(timeout=PATIENCE) == 1
        first_has_read.set()
        assert second_has_tried.wait(PATIENCE)
        assert subscription.get(timeout=PATIENCE) == 2
    else:
        assert first_has_read.wait(PATIENCE)
        with pytest.raises(ValueError, match="subscri"):
            subscription.get(timeout=PATIENCE)
        second_has_tried.set()


def test_a_second_rank_is_refused_a_subscription_and_takes_nothing_from_the_first():
    broadcast = cump.Broadcast()
    subscription = broadcast.subscribe()
    broadcast.put_many([1, 2])
    cump.spawn(read_the_same_one, (subscription, cump.Event(), cump.Event()), nprocs=2)
