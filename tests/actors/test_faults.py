"""Each stage of an actor's work meets each fault."""

import os
import signal

import pytest

import cump
from tests.actors import clients
from tests.actors.models import Plain, figures_of
from tests.support.processes import PATIENCE, is_gone, wait_until
from tests.transport.common import in_thread

STAGES = ["constructor", "call", "batch", "stream", "chained input", "restart"]
every_stage = pytest.mark.parametrize("stage", STAGES)


@every_stage
@pytest.mark.parametrize("fault", ["raise", "exit", "SIGKILL"])
def test_a_replicas_fault_fails_what_it_touched_and_nothing_else(gate, stage, fault):
    with clients.make(gate, stage) as actor:
        if stage == "restart":
            old = actor.remote.who().result(PATIENCE)
            outcomes = [in_thread(clients.restart, actor).result]
        else:
            outcomes = clients.call_into(actor, stage)
        pid, bystander = gate.await_arrival(), actor.remote.who()
        if fault == "SIGKILL":
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: is_gone(pid))
        gate.open(fault)

        if (stage, fault) == ("constructor", "SIGKILL"):  # That may not happen twice, so it is tried again.
            assert outcomes[0]() == 7 and gate.await_arrival(2) != pid
            return
        for outcome in outcomes:
            with pytest.raises(ValueError if fault == "raise" else cump.WorkerDied) as caught:
                outcome()
            if fault == "raise":
                assert str(caught.value) == "as planned"
            else:
                assert caught.value.exitcode == (3 if fault == "exit" else -signal.SIGKILL)
                assert f"pid {pid}" in str(caught.value)

        if stage == "constructor":
            for call in (bystander.result, actor.ready, actor.remote.who, actor.restart):
                with pytest.raises(caught.type):
                    call()
        elif stage == "restart":
            assert bystander.result(PATIENCE) == actor.remote.who().result(PATIENCE) == old
        else:
            assert (bystander.result(PATIENCE)[1] == pid) == (fault == "raise")
            assert figures_of("staged")["restarts"] == (fault != "raise")
        assert len(gate.notes("arrived")) == 1
        del caught, outcome, outcomes


@every_stage
def test_a_killed_callers_calls_are_dropped_and_the_replica_goes_on(gate, children, stage):
    with clients.make(gate, stage) as actor:
        if stage == "restart":
            actor.ready()
        caller = children.start(clients.call_and_stay, gate, actor, stage)
        gate.await_notes("called")
        restarting = in_thread(clients.restart, actor) if stage == "restart" else None
        pid = gate.await_arrival()
        children.kill(caller)
        wait_until(lambda: figures_of("staged")["backlog"] == 0, "the dead caller's calls to go")
        gate.open()
        if restarting:
            restarting.result(PATIENCE)
        if stage in ("stream", "restart"):
            gate.await_notes("closed")
        assert actor.remote.remember().result(PATIENCE) == []
        assert actor.remote.who().result(PATIENCE)[1] == pid


@every_stage
def test_a_killed_owner_takes_its_replicas_along_and_callers_are_told(gate, children, stage):
    owner = children.start(clients.own, gate, stage)
    actor = cump.Actor.find("staged", PATIENCE)
    outcomes = clients.call_into(actor, "call" if stage == "restart" else stage)
    gate.await_arrival(1 + (stage == "restart"))
    children.kill(owner)
    for outcome in [*outcomes, actor.remote.who]:
        with pytest.raises((cump.Error, cump.WorkerDied), match="owned the workers has ended"):
            outcome()
    wait_until(lambda: all(is_gone(int(pid)) for pid in gate.notes("arrived")), "the replicas' end")
    with pytest.raises(TimeoutError):
        cump.Actor.find("staged", 0)
    with cump.Actor(Plain, name="staged"):
        assert cump.Actor.find("staged", 0).remote.echo(1).result(PATIENCE) == 1
