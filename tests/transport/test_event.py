"""Event."""

import cump
from tests.support.processes import PATIENCE
from tests.transport.common import blocked


def test_an_event_is_set_and_cleared():
    event = cump.Event()
    assert (event.is_set(), event.wait(0), event.wait(0.01)) == (False, False, False)
    event.set()
    assert (event.is_set(), event.wait(0), event.wait()) == (True, True, True)
    event.clear()
    assert (event.is_set(), event.wait(0)) == (False, False)


def test_set_wakes_every_waiting_thread():
    event = cump.Event()
    waiters = [blocked(event.wait) for _ in range(3)]
    event.set()
    assert [waiter.result(PATIENCE) for waiter in waiters] == [True] * 3


def wait_and_report(pipe, event):
    waiter = blocked(event.wait)
    pipe.send("waiting")
    pipe.send(waiter.result())


def test_a_killed_waiter_does_not_hold_up_set_or_the_other_waiters(children):
    """This hangs multiprocessing.Event, whose set() waits for each sleeper to wake."""
    event = cump.Event()
    (victim, victim_pipe), (_, pipe) = (children.converse(wait_and_report, event) for _ in range(2))
    assert victim_pipe.recv() == pipe.recv() == "waiting"
    children.kill(victim)
    event.set()
    assert pipe.recv() is True


def test_an_event_stays_set_after_its_setter_exits(children):
    event = cump.Event()
    children.run(cump.Event.set, event)
    assert event.is_set()
