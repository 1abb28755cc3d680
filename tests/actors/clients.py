"""What the tests' other processes do. As with the models, it is quick to import."""

import contextlib
import itertools
import random

import numpy as np

import cump
from tests.actors.models import Plain
from tests.support.processes import PATIENCE, sleep_forever


def make(gate, stage):
    return cump.Actor(Plain, (gate,), {"stops_in": [0] * (stage == "constructor")}, name="staged")


def restart(actor):
    actor.restart(kwargs={"label": "second", "stops_in": [0]})


def call_into(actor, stage):
    """Make calls that reach the gate at this stage. Returns a function for each, which waits for its 7."""
    if stage == "batch":
        return [actor.remote.stop_in_pairs(7).result for _ in range(2)]
    if stage == "stream":
        stream = actor.remote.count(stops_at=7)
        assert list(itertools.islice(stream, 7)) == list(range(7))
        return [stream.__next__]
    if stage == "chained input":
        return [actor.remote.echo({"nested": [actor.remote.stop(7)]}).result]
    return [actor.remote.stop(7).result if stage == "call" else actor.remote.echo(7).result]


def own(gate, stage):
    actor = make(gate, stage)
    if stage == "restart":
        actor.ready()
        restart(actor)
    sleep_forever()


def call_and_stay(gate, actor, stage):
    # While a successor starts, the old replica serves: an unread stream keeps it busy.
    _calls = call_into(actor, stage) if stage != "restart" else [stream := actor.remote.count(), next(stream)]
    actor.remote.remember(np.ones(1 << 20))
    gate.note("called", stage)
    sleep_forever()


def ask_in_fours(value):
    assert cump.Actor.find("shared", PATIENCE).remote.in_fours(value, 2).result(PATIENCE) == (2 * value, 4)


def one_round(first, second, key, kind):
    """Make a call of this kind, and return its future or stream with the values that it should give."""
    array = np.full(20_000, key)
    if kind == "stream":
        return first.remote.multiples(key, array), [0, key, 2 * key, 3 * key]
    if kind == "chain":
        return second.remote.doubles(-key, first.remote.double(key, array)), [4 * key]
    return getattr(first.remote, kind)(key, array), [2 * key]


KINDS = ("double", "doubles", "stream", "chain")


def keep_calling(first, second, keys):
    for key in itertools.count(keys):
        call, _ = one_round(first, second, key, random.choice(KINDS))
        with contextlib.suppress(cump.WorkerDied):
            call.result() if hasattr(call, "result") else next(call)
