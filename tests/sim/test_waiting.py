"""A message whose GPU copy has yet to run makes nothing ready, and nothing announces when it has."""

import asyncio
import select
import threading

import pytest

import cump
from tests.sim import arrays, control
from tests.sim.machine import PATIENCE, Peer, simulated
from tests.sim.messages import A_WHILE, assert_numbered, numbered, pattern, put_numbered


def put_behind_a_gate(q):
    arrays.current_stream().hold("copy")
    put_numbered(q, 1)
    yield


def open_the_gate_soon():
    threading.Timer(A_WHILE, control.open_gate, ["copy"]).start()


@pytest.mark.parametrize("way", ["wait", "wait beside a descriptor", "select"])
@simulated
def test_a_queue_becomes_ready_when_the_copy_has_run(way):
    def ready(timeout):
        if way == "select":
            return select.select([q], [], [], timeout)[0]
        return cump.wait([q] if way == "wait" else [q, other.fileno()], timeout)

    q, other = cump.Queue(), cump.Queue()
    assert ready(0) == []
    sender = Peer(put_behind_a_gate, q)
    sender.step()
    assert ready(A_WHILE) == []
    open_the_gate_soon()
    assert ready(PATIENCE) == [q]
    assert_numbered(q.get_nowait(), 1)


@simulated
def test_the_loop_runs_while_aget_waits_for_a_copy_that_aput_has_queued():
    async def main():
        q = cump.Queue()
        await q.aput(numbered(0))
        await q.aget()
        source = numbered(1)
        arrays.current_stream().hold("copy")
        await q.aput(source)
        reader = asyncio.ensure_future(q.aget())
        assert not (await asyncio.wait([reader], timeout=A_WHILE))[0]
        open_the_gate_soon()
        assert_numbered(await asyncio.wait_for(reader, PATIENCE), 1)

    asyncio.run(main())


@simulated
def test_a_future_is_done_only_when_its_result_has_been_copied():
    def compute():
        result = numbered(1)
        arrays.current_stream().hold("copy")
        return result

    with cump.Pool(devices=["cuda:0"]) as pool:
        pool.ready()
        future = pool.submit(compute)
        assert cump.wait([future], 3 * A_WHILE) == []
        open_the_gate_soon()
        assert cump.wait([future], PATIENCE) == [future]
        assert_numbered(future.result(0), 1)


@simulated
def test_a_result_goes_from_worker_to_worker_and_the_caller_opens_no_context():
    def check_and_overwrite(array):
        assert_numbered(array, 1)
        array.write(pattern(2)).read()

    with cump.Pool(devices=["cuda:0", "cuda:0"]) as pool:
        source = pool.submit_to(0, numbered, 1)
        for future in [pool.submit_to(1, check_and_overwrite, source) for _ in range(2)]:
            future.result(PATIENCE)
        assert control.contexts_ever() == []
        assert_numbered(source.result(), 1)
