"""Ctrl-C leaves an actor usable."""

import asyncio
import itertools
import os
import signal
import sys

import pytest

import cump
from tests.actors.models import Async, Plain
from tests.support.processes import PATIENCE, in_fresh_interpreter
from tests.transport.common import in_thread
from tests.workers.test_pool_interrupts import ctrl_c_soon, interrupt_at

CALLS = {
    "a call": lambda actor: actor.remote.echo(1).result(),
    "each": lambda actor: actor.each.echo(1),
    "a chain": lambda actor: actor.remote.echo(actor.remote.echo(1)).result(),
    "a stream": lambda actor: list(actor.remote.count(2)),
    "a stream that is closed": lambda actor: actor.remote.count(2).close(),
    "find": lambda actor: cump.Actor.find("struck").remote.echo(1).result(),
}


@in_fresh_interpreter
def test_ctrl_c_at_each_instant_of_each_call_leaves_calls_and_closing_working():
    sys.unraisablehook = id
    actor, kept = cump.Actor(Plain, name="struck"), []
    for name, call in CALLS.items():
        call(actor)
        for step in itertools.count():
            has_struck = interrupt_at(step, lambda call=call: call(actor), kept)
            assert actor.remote.echo(step).result(PATIENCE / 3) == step, name
            if not has_struck:
                break
        assert step > 10, name
    in_thread(actor.close).result(PATIENCE / 3)


def test_a_replica_ignores_the_terminals_ctrl_c(cls):
    with cump.Actor(cls) as actor:
        before = actor.remote.who().result(PATIENCE)
        os.kill(before[1], signal.SIGINT)
        assert [actor.remote.who().result(PATIENCE) for _ in range(3)] == [before] * 3


def test_ctrl_c_in_an_event_loop_cancels_the_call_and_in_close_ends_the_replicas(gate):
    async def main():
        future = actor.remote.linger()
        gate.await_arrival()
        asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGINT)
        await future

    actor = cump.Actor(Async, (gate,))
    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    assert gate.await_notes("closed") == ["linger"]
    stuck = actor.remote.stop()
    with ctrl_c_soon():
        actor.close()
    assert "terminated" in str(stuck.exception(0))
