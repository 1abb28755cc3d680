"""Fail each driver call of a sender and of a reader in turn: once, for that function, and for everything.

Each operation must give the right value or an error that names the cause. Nothing may hang or stay held, and
once the driver works again, so must the operations that failed.

Each trial takes a process, so by default one call of each function is failed.
CUMP_SIM_SWEEP=all fails them all.
"""

import contextlib
import os
import queue
from functools import partial
from typing import NamedTuple

import pytest

import cump
from tests.sim import control
from tests.sim.control import Persistence
from tests.sim.machine import PATIENCE, Peer, simulated
from tests.sim.messages import (
    assert_numbered,
    assert_numbered_on_host,
    numbered,
    recorded_warnings,
    wait_for_blocks,
)
from tests.support.processes import wait_until

IS_EXHAUSTIVE = os.environ.get("CUMP_SIM_SWEEP") == "all"

# What these fail to give back stays with the process until it ends.
GIVING_BACK = {"cuMemRelease"}


class Fault(NamedTuple):
    function: str
    nth: int
    persistence: Persistence


class Route:
    """One way for a message to travel: its arrays' numbers, and the options of the queue, put and get."""

    def __init__(self, *numbers, queue=None, put=None, get=None):
        self.numbers = numbers
        self.queue, self.put, self.get = queue or {}, put or {}, get or {}

    def message(self):
        return [numbered(number) for number in self.numbers]

    def receive(self, q, timeout=PATIENCE):
        check = assert_numbered_on_host if self.queue.get("device") == "cpu" else assert_numbered
        for number, array in zip(self.numbers, q.get(timeout=timeout, **self.get), strict=True):
            check(array, number)


ROUTES = [
    Route(1),
    Route(2, 3, 4),
    Route(5, queue={"device": "cpu"}),
    Route(6, queue={"device": "cuda:1"}),
    Route(7, get={"device": "cuda:1"}),
    Route(8, put={"share": True}),
]


def is_fatal(fault):
    return fault is not None and fault.persistence == Persistence.EVERY_FUNCTION


def has_given_everything_back():
    cump.empty_cache()
    return control.library().sim_memory_objects() <= 1  # The words that streams write stay pinned.


def gpus_are_empty():
    cump.empty_cache()
    return not any(map(control.memory_used, control.GPUS))


def endure(fault, operations):
    """Run the operations under the fault. Yield how many are done; return the calls, and if any raised."""
    failed = []
    done = len(operations)
    with control.failing(*fault) if fault else contextlib.nullcontext(), recorded_warnings():
        for index, operation in enumerate(operations):
            try:
                operation()
            except cump.DeviceError as error:
                assert fault is not None
                assert "CUDA_ERROR_" in str(error) or "can't lend" in str(error)
                if is_fatal(fault):
                    done = index
                    break
                failed.append(operation)
    calls = control.calls()
    for operation in failed:
        operation()
    yield done
    wait_for_blocks(0)
    if not (is_fatal(fault) or (fault and fault.function in GIVING_BACK)):
        wait_until(has_given_everything_back, "the driver's objects to be given back", PATIENCE)
    return calls, done < len(operations) or bool(failed)


def send_all(fault, queues):
    puts = [partial(q.put, route.message(), **route.put) for route, q in zip(ROUTES, queues, strict=True)]
    return endure(fault, puts)


def receive_unless_lost(route, q):
    """A copy that was queued when the sender's GPU stopped never runs."""
    with recorded_warnings():
        while not q.dropped:
            with contextlib.suppress(queue.Empty):
                return route.receive(q, timeout=0.005)


def try_sender(fault):
    queues = [cump.Queue(**route.queue) for route in ROUTES]
    sender = Peer(send_all, fault, queues)
    for route, q in list(zip(ROUTES, queues, strict=True))[: sender.step()]:
        (receive_unless_lost if is_fatal(fault) else Route.receive)(route, q)
    outcome = sender.join()
    assert all(q.qsize() == 0 for q in queues)
    return outcome


def receive_all(fault, queues):
    return endure(fault, [partial(route.receive, q) for route, q in zip(ROUTES, queues, strict=True)])


def try_reader(fault):
    queues = [cump.Queue(**route.queue) for route in ROUTES]
    for route, q in zip(ROUTES, queues, strict=True):
        q.put(route.message(), **route.put)
    reader = Peer(receive_all, fault, queues)
    for route, q in list(zip(ROUTES, queues, strict=True))[reader.step() :]:
        route.receive(q)
    return reader.join()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("persistence", list(Persistence), ids=lambda persistence: persistence.name.lower())
@pytest.mark.parametrize("trial", [try_sender, try_reader], ids=["sender", "reader"])
@simulated(timeout=500, SIM_QUICK_EXIT="1")
def test_a_failed_driver_call_loses_nothing(trial, persistence):
    calls, _ = trial(None)
    noticed = set()
    for function, count in calls.items():
        for nth in range(1, count + 1) if IS_EXHAUSTIVE else [1 if persistence else count]:
            try:
                wait_until(gpus_are_empty, "the last trial's memory to come back", PATIENCE)
                _, has_raised = trial(Fault(function, nth, persistence))
            except Exception as error:
                raise AssertionError(f"after failing call {nth} of {function}") from error
            if has_raised:
                noticed.add(function)
    copy = "cuMemcpyDtoHAsync" if trial is try_sender else "cuMemcpyPeerAsync"
    assert noticed >= {"cuInit", "cuMemCreate", "cuMemMap", copy}
