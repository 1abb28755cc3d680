"""A dropped array's block is reused only after the reader's queued work on it."""

import threading

import pytest

import cump
from tests.sim import arrays, control
from tests.sim.machine import Peer, simulated
from tests.sim.messages import (
    assert_nothing_arrives,
    assert_numbered,
    blocks,
    drop_on_another_thread,
    gpu_blocks,
    put_numbered,
    read_late,
    take,
    take_numbered,
    wait_for_blocks,
)

STREAM_FENCES = pytest.mark.parametrize(
    "env", [{"CUMP_RELEASE_FENCE": "stream"}, {"SIM_PLATFORM": "old-driver"}], ids=["asked", "old-driver"]
)


def assert_the_late_read_is_safe(q, reader):
    """The reader has taken message 1, queued a late read of it and dropped it. Refill flat out."""
    put_numbered(q, *range(2, 10))
    arrays.current_stream().synchronize()
    assert_nothing_arrives(cump.Queue())
    assert gpu_blocks() == 9
    control.open_gate("read")
    reader.join()
    take_numbered(q, *range(2, 10))
    wait_for_blocks(0)


def run_late_reader(drop_early, env=None):
    """`drop_early(q, side)` takes a message, and returns its `read_late` on the side stream."""

    def read(q):
        side = arrays.Stream()
        copy = drop_early(q, side)
        yield
        side.synchronize()
        assert_numbered(copy, 1)

    q = cump.Queue()
    put_numbered(q, 1)
    reader = Peer(read, q, env=env)
    reader.step()
    assert_the_late_read_is_safe(q, reader)


@simulated
def test_release_waits_for_a_stream_that_cump_never_saw():
    run_late_reader(lambda q, side: read_late(take(q), side))


@simulated
def test_release_from_a_thread_with_no_context_waits_too():
    def drop_early(q, side):
        held = [take(q)]
        copy = read_late(held[0], side)
        drop_on_another_thread(held)
        return copy

    run_late_reader(drop_early)


@STREAM_FENCES
@simulated
def test_the_stream_fence_waits_for_the_stream_current_at_get(env):
    def drop_early(q, side):
        with side:
            array = take(q)
        return read_late(array, side)

    run_late_reader(drop_early, env)


@STREAM_FENCES
@simulated
def test_the_stream_fence_waits_for_the_stream_current_at_release(env):
    def drop_early(q, side):
        array = take(q)
        copy = read_late(array, side)
        with side:
            del array
        return copy

    run_late_reader(drop_early, env)


@STREAM_FENCES
@simulated
def test_the_stream_fence_waits_for_a_recorded_stream(env):
    def drop_early(q, side):
        array = take(q)
        cump.record_stream(array[1:], side)
        copy = read_late(array, side)
        del array
        assert "cuCtxRecordEvent" not in control.calls()
        return copy

    run_late_reader(drop_early, env)


@pytest.mark.parametrize("function", ["cuCtxGetCurrent", "cuEventCreate", "cuCtxRecordEvent", "cuEventQuery"])
@simulated
def test_a_fence_call_that_fails_once_does_not_release_early(function):
    def drop_early(q, side):
        array = take(q)
        copy = read_late(array, side)
        with control.failing(function) as fault:
            del array
            for _ in range(2):
                cump.stats()
        assert fault.fired
        return copy

    run_late_reader(drop_early)


@simulated
def test_an_idle_reader_gives_its_block_back():
    def read(q):
        take_numbered(q, 1)
        yield

    q = cump.Queue()
    put_numbered(q, 1)
    reader = Peer(read, q)
    reader.step()
    wait_for_blocks(0)
    reader.join()


@simulated
def test_a_killed_reader_gives_its_block_back_and_spares_the_others():
    def hold(q):
        array = take(q)
        yield array.shape

    q = cump.Queue()
    put_numbered(q, 1, 2)
    reader = Peer(hold, q)
    reader.step()
    kept = take(q)
    reader.kill()
    wait_for_blocks(1)
    put_numbered(q, 3, 4)
    take_numbered(q, 3, 4)
    assert_numbered(kept, 2)


@simulated
def test_a_reader_with_a_poisoned_context_gives_its_block_back():
    def read(q):
        array = take(q)
        arrays.current_stream().poison()
        with pytest.raises(control.CudaError):
            array.read()
        del array
        yield

    q = cump.Queue()
    put_numbered(q, 1)
    reader = Peer(read, q)
    reader.step()
    wait_for_blocks(0)
    reader.join()


@pytest.mark.parametrize("fence", ["context", "stream"])
@simulated
def test_a_drop_during_graph_capture_is_parked_until_the_capture_ends(fence):
    def read(q):
        array = take(q)
        with arrays.Stream().capture() as graph:
            del array
            yield
        assert graph.size == 0
        wait_for_blocks(0)

    q = cump.Queue()
    put_numbered(q, 1)
    reader = Peer(read, q, env={"CUMP_RELEASE_FENCE": fence})
    reader.step()
    assert_nothing_arrives(q)
    assert blocks() == 1
    reader.join()


@simulated
def test_a_drop_that_was_parked_by_a_thread_that_has_ended_still_returns():
    def capture():
        with arrays.Stream().capture():
            held.clear()

    q = cump.Queue()
    put_numbered(q, 1)
    held = [take(q)]
    thread = threading.Thread(target=capture)
    thread.start()
    thread.join()
    wait_for_blocks(0)


@simulated
def test_a_fence_that_is_still_pending_does_not_break_a_later_capture():
    q = cump.Queue()
    put_numbered(q, 1)
    side = arrays.Stream()
    copy = read_late(take(q), side)
    with arrays.Stream().capture():
        assert_nothing_arrives(q)
        control.open_gate("read")
        wait_for_blocks(0)
    assert_numbered(copy, 1)


@simulated(CUMP_RELEASE_FENCE="stream")
def test_the_stream_fence_lets_one_thread_drop_while_another_captures():
    q = cump.Queue()
    put_numbered(q, 1)
    held = [take(q)]
    with arrays.Stream().capture():
        drop_on_another_thread(held)
        wait_for_blocks(0)


@simulated
def test_driver_objects_do_not_grow_with_messages():
    def objects_after(count):
        for number in range(count):
            put_numbered(q, number)
            take_numbered(q, number)
        wait_for_blocks(0)
        return control.library().sim_live_events() + control.library().sim_memory_objects()

    q = cump.Queue()
    warm = objects_after(5)
    assert objects_after(200) <= warm + 8
