"""Steps that several of the transport's test modules take."""

import queue
import threading
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout

import pytest

import cump
from tests.support.processes import PATIENCE, sleep_forever, wait_until
from tests.support.tensors import KIB, filled, value_of


class FailsOnArrival:
    def __reduce__(self):
        return int, ("not a number",)


def round_trip(value, **options):
    q = cump.Queue(**options)
    q.put(value)
    return q.get(timeout=PATIENCE)


def put_values(q, values, device="cpu", nbytes=4 * KIB):
    for value in values:
        q.put(filled(value, device, nbytes), timeout=PATIENCE)


def get_values(q, count):
    return [value_of(q.get(timeout=PATIENCE)) for _ in range(count)]


def put_and_idle(pipe, q, *arguments):
    """A child that puts, says so, and does nothing more."""
    put_values(q, *arguments)
    pipe.send("put")
    sleep_forever()


def hold_one(pipe, source):
    """A child that gets a tensor and reports its value, then again on "read", until it is told to "drop"."""
    tensor = source.get(timeout=PATIENCE)
    pipe.send(value_of(tensor))
    while pipe.recv() == "read":
        pipe.send(value_of(tensor))
    del tensor
    pipe.send("dropped")
    sleep_forever()


def ask(pipe, request):
    pipe.send(request)
    return pipe.recv()


def in_thread(function, *args):
    """Run a call in a daemon thread, so that a call which hangs can't hold up the interpreter's exit."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error.with_traceback(None))

    threading.Thread(target=run, daemon=True).start()
    return future


def blocked(function, *args):
    """Start a call that must block, and return its future."""
    future = in_thread(function, *args)
    with pytest.raises(FutureTimeout):
        future.result(0.05)
    return future


def assert_plainly_empty(q):
    """Waits out several of a reader's rechecks, any of which could report a death."""
    with pytest.raises(queue.Empty) as caught:
        q.get(timeout=0.3)
    assert not isinstance(caught.value, cump.ProducerDied)


def assert_one_message_is_lost(q):
    """The reader is warned, and is given nothing."""

    def nothing_arrives_and_loss_is_counted():
        counted = q.dropped == 1
        with pytest.raises(queue.Empty):
            q.get(timeout=0.05)
        return counted

    with pytest.warns(RuntimeWarning):
        wait_until(nothing_arrives_and_loss_is_counted, "the message to be dropped", 30)
