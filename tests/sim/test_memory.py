"""GPU memory by the driver's count: it is bounded, it comes back, and running out is survivable."""

import os
import threading
from unittest import mock

import pytest

import cump
from cump._transport import lifecycle
from tests.sim import arrays, control
from tests.sim.control import MIB
from tests.sim.machine import PATIENCE, Peer, simulated
from tests.sim.messages import (
    assert_nothing_arrives,
    assert_numbered,
    numbered,
    pattern,
    put_numbered,
    recorded_warnings,
    take,
    take_numbered,
    wait_for_blocks,
)
from tests.support.processes import wait_until

LARGE = 4 * MIB
SMALL_GPU = {"SIM_MEMORY": str(40 * MIB)}


def wait_for_an_empty_gpu():
    wait_until(lambda: control.memory_used() == 0, "the GPU's memory to come back", PATIENCE)


def fill(q, source):
    """Put until memory runs out, and return how many went and the error."""
    for count in range(100):
        try:
            q.put(source)
        except cump.OutOfMemoryError as error:
            return count, str(error)
    pytest.fail("memory never ran out")


@simulated
def test_idle_segments_return_while_every_process_is_idle_or_blocked():
    def send(q):
        put_numbered(q, 1, size=LARGE)
        put_numbered(q, 2)
        yield

    def read(q):
        take_numbered(q, 1, size=LARGE)
        take_numbered(q, 2)
        yield
        return take(q)

    q = cump.Queue()
    sender, reader = Peer(send, q), Peer(read, q)
    sender.step()
    reader.step()
    reader.begin_step()
    assert control.memory_used() > LARGE
    wait_for_an_empty_gpu()
    q.put("stop")
    assert reader.finish_step() == "stop"
    sender.join()


@simulated
def test_empty_cache_returns_idle_segments_and_spares_held_ones():
    q = cump.Queue()
    put_numbered(q, 1, device=1)
    kept = take(q)
    put_numbered(q, 2, size=LARGE)
    take_numbered(q, 2, size=LARGE)
    wait_for_blocks(1)
    cump.empty_cache()
    assert control.memory_used() == 0
    assert_numbered(kept, 1)


@simulated(**SMALL_GPU)
def test_running_out_names_the_holders_and_the_queue_works_afterwards():
    def hold(q):
        held = [take(q) for _ in range(2)]
        yield len(held)

    q = cump.Queue()
    source = numbered(1, LARGE)
    holder = Peer(hold, q)
    q.put(source)
    q.put(source)
    holder.step()
    count, error = fill(q, source)
    assert count >= 3
    assert str(holder.pid) in error
    assert "queued" in error
    take_numbered(q, *[1] * count, size=LARGE)
    holder.join()
    q.put(source.write(pattern(2, LARGE)))
    take_numbered(q, 2, size=LARGE)


@simulated(**SMALL_GPU)
def test_idle_segments_are_given_back_before_memory_runs_out():
    def read(q, count):
        take_numbered(q, *[1] * count, size=LARGE)
        yield

    q = cump.Queue()
    larger = numbered(2, 14 * MIB)
    count, _ = fill(q, numbered(1, LARGE))
    reader = Peer(read, q, count)
    reader.step()
    q.put(larger)
    take_numbered(q, 2, size=14 * MIB)
    reader.join()


@simulated(**SMALL_GPU)
def test_a_reserve_outlasts_empty_cache_but_gives_way_before_memory_runs_out():
    reserving, other = cump.Queue(reserve=3 * LARGE), cump.Queue()
    put_numbered(reserving, 1, 2, 3, size=LARGE)
    take_numbered(reserving, 1, 2, 3, size=LARGE)
    wait_for_blocks(0)
    cump.empty_cache()
    assert control.memory_used() >= 3 * LARGE
    put_numbered(other, 4, size=17 * MIB)
    take_numbered(other, 4, size=17 * MIB)


@simulated(**SMALL_GPU)
def test_a_sender_waits_for_a_pending_fence_before_memory_runs_out():
    def read(q, count):
        held = [take(q) for _ in range(count)]
        arrays.current_stream().hold("read")
        held.clear()
        yield

    def send(q):
        source = numbered(2, LARGE)
        yield fill(q, source)[0]
        q.put(source)

    q = cump.Queue()
    sender = Peer(send, q)
    reader = Peer(read, q, sender.step())
    reader.step()
    sender.begin_step()
    assert_nothing_arrives(q)
    control.open_gate("read")
    sender.finish_step()
    take_numbered(q, 2, size=LARGE)
    reader.join()


@simulated(**SMALL_GPU)
def test_the_frameworks_cache_is_emptied_before_memory_runs_out():
    q = cump.Queue()
    source = numbered(1, LARGE)
    arrays.cache.append(arrays.empty(34 * MIB, "u1"))
    q.put(source)
    take_numbered(q, 1, size=LARGE)
    assert not arrays.cache


@simulated
def test_a_bounded_queue_reuses_its_memory():
    def send(q):
        source = numbered(1, LARGE)
        peak = 0
        for _ in range(40):
            q.put(source)
            peak = max(peak, control.memory_used())
        return peak

    q = cump.Queue(maxsize=2)
    sender = Peer(send, q)
    sender.begin_step()
    for _ in range(40):
        take(q)
    assert sender.finish_step() <= 12 * LARGE


@simulated
def test_killing_every_process_returns_the_gpu():
    def job():
        q = cump.Queue()
        put_numbered(q, 1, 2)
        kept = take(q)
        yield kept.shape

    process = Peer(job)
    process.step()
    assert control.memory_used() > 0
    process.kill()
    wait_for_an_empty_gpu()


@simulated
def test_a_forked_child_leaves_its_parents_gpu_memory_alone():
    q = cump.Queue()
    put_numbered(q, 1, 2)
    kept = take(q)
    with recorded_warnings():
        child = os.fork()
    if child == 0:
        code = 1
        try:
            del kept
            with pytest.raises(cump.DeviceError, match="fork"):
                take(q)
            q.put("host data")
            code = 0
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    put_numbered(q, 3)
    take_numbered(q, 2)
    assert take(q) == "host data"
    take_numbered(q, 3)
    assert_numbered(kept, 1)


@simulated
def test_an_idle_sender_lets_go_of_its_source_though_ctrl_c_met_its_first_put():
    q = cump.Queue()
    with (
        mock.patch.object(lifecycle, "start_thread", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        put_numbered(q, 1)
    put_numbered(q, 2)
    take_numbered(q, 2)
    wait_until(lambda: "cump-sweeper" in [thread.name for thread in threading.enumerate()], "the sweeper")
    wait_for_an_empty_gpu()
