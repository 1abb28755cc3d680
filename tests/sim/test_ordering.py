"""A message appears when its copy has run, and not at all if the copy never does."""

import queue
import weakref

import numpy as np
import pytest

import cump
from cump import _core
from tests.sim import arrays, control
from tests.sim.machine import PATIENCE, Peer, simulated
from tests.sim.messages import (
    SIZE,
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


def put_behind_a_gate(q, *numbers):
    arrays.current_stream().hold("copy")
    put_numbered(q, *numbers)
    yield


@simulated
def test_an_array_travels_from_one_process_to_another():
    q = cump.Queue(maxsize=2)
    sender = Peer(put_numbered, q, *range(20))
    sender.begin_step()
    take_numbered(q, *range(20))
    sender.finish_step()
    wait_for_blocks(0)


@simulated
def test_an_array_travels_within_one_process():
    q = cump.Queue()
    source = numbered(1)
    q.put(source)
    received = take(q)
    assert_numbered(received, 1)
    assert received.data.ptr != source.data.ptr


@simulated
def test_messages_outlive_senders_that_have_exited():
    q = cump.Queue()
    for number in range(3):
        Peer(put_numbered, q, number).join()
    take_numbered(q, 0, 1, 2)


@pytest.mark.parametrize("on_side_stream", [False, True])
@simulated
def test_a_message_is_invisible_until_its_copy_has_run(on_side_stream):
    def send(q):
        with arrays.Stream() if on_side_stream else arrays.current_stream():
            yield from put_behind_a_gate(q, 1)

    q = cump.Queue()
    sender = Peer(send, q)
    sender.step()
    assert_nothing_arrives(q)
    control.open_gate("copy")
    take_numbered(q, 1)
    sender.join()


@simulated
def test_a_reused_block_is_not_mistaken_for_a_finished_copy():
    q = cump.Queue()
    for number in range(3):
        arrays.current_stream().hold(f"copy-{number}")
        put_numbered(q, number)
        with pytest.raises(queue.Empty):
            q.get_nowait()
        control.open_gate(f"copy-{number}")
        take_numbered(q, number)
        wait_for_blocks(0)


@simulated
def test_a_late_sender_keeps_its_order_and_holds_up_nobody_else():
    def send_late(q):
        with arrays.Stream() as late:
            late.hold("copy")
            put_numbered(q, 1)
        put_numbered(q, 2)
        arrays.current_stream().synchronize()
        q.put("host data")
        yield

    q = cump.Queue()
    late = Peer(send_late, q)
    late.step()
    Peer(put_numbered, q, 3, 4).join()
    take_numbered(q, 3, 4)
    assert_nothing_arrives(q)
    control.open_gate("copy")
    take_numbered(q, 1, 2)
    assert take(q) == "host data"
    late.join()


@simulated
def test_a_source_may_be_overwritten_as_soon_as_put_returns():
    q = cump.Queue()
    source = numbered(0)
    arrays.current_stream().hold("copy")
    for number in range(1, 11):
        q.put(source.write(pattern(number)))
    control.open_gate("copy")
    take_numbered(q, *range(1, 11))


@simulated
def test_a_dropped_source_is_kept_until_its_copy_has_run_and_no_longer():
    q = cump.Queue()
    arrays.current_stream().hold("copy")
    source = numbered(1)
    q.put(source)
    used = control.memory_used()
    del source
    assert_nothing_arrives(q)
    assert control.memory_used() == used
    control.open_gate("copy")
    wait_until(lambda: control.memory_used() == used - SIZE, "an idle sender to let its source go", PATIENCE)
    take_numbered(q, 1)


@simulated
def test_a_sender_that_exits_finishes_its_copies_first():
    q = cump.Queue()
    sender = Peer(put_behind_a_gate, q, 1, 2)
    sender.step()
    sender.leave()
    assert_nothing_arrives(q)
    control.open_gate("copy")
    assert sender.wait() == 0
    take_numbered(q, 1, 2)
    assert q.dropped == 0


@simulated
def test_shutdown_does_not_end_iteration_before_a_late_message():
    q = cump.Queue()
    next(put_behind_a_gate(q, 1))
    q.shutdown()
    assert_nothing_arrives(q)
    control.open_gate("copy")
    (received,) = q
    assert_numbered(received, 1)


@simulated
def test_an_evicted_message_keeps_its_block_until_its_copy_has_run():
    q = cump.Queue(maxsize=1, overflow="drop_oldest")
    late = Peer(put_behind_a_gate, q, 1)
    late.step()
    kept = []
    put_numbered(q, 2)
    for number in range(3, 6):
        put_numbered(q, number)
        arrays.current_stream().synchronize()
        kept.append(take(q))
    control.open_gate("copy")
    late.join()
    assert q.dropped == 2
    for number, array in enumerate(kept, 3):
        assert_numbered(array, number)


@simulated
def test_a_message_whose_sender_is_killed_before_the_copy_is_dropped_with_a_warning():
    def send(q):
        put_numbered(q, 1)
        arrays.current_stream().synchronize()
        yield from put_behind_a_gate(q, 2)

    q = cump.Queue()
    sender = Peer(send, q)
    sender.step()
    put_numbered(q, 3)
    with recorded_warnings() as caught:
        sender.kill()
        take_numbered(q, 1, 3)
        wait_for_blocks(0)
        assert_nothing_arrives(q)
    assert q.dropped == 1
    assert len(caught) == 1


@pytest.mark.parametrize("sender_exits", [False, True])
@simulated
def test_a_message_from_a_poisoned_context_is_never_delivered(sender_exits):
    def send(q):
        stream = arrays.current_stream()
        spare = numbered(2)
        stream.hold("fault")
        stream.poison()
        put_numbered(q, 1)
        control.open_gate("fault")
        with pytest.raises(control.CudaError):
            stream.synchronize()
        with pytest.raises(cump.DeviceError, match="ILLEGAL_ADDRESS"):
            q.put(spare)
        q.put("host data")
        yield

    q = cump.Queue()
    sender = Peer(send, q)
    sender.step()
    if sender_exits:
        sender.join()
    with recorded_warnings() as caught:
        assert take(q) == "host data"
        assert_nothing_arrives(q)
    assert q.dropped == 1
    assert len(caught) == 1
    wait_for_blocks(0)


@simulated
def test_a_put_that_fails_halfway_keeps_its_block_until_the_queued_half_has_run():
    q = cump.Queue()
    with arrays.Stream() as late, control.failing("cuMemcpyDtoDAsync", 2):
        late.hold("copy")
        with pytest.raises(cump.DeviceError, match="cuMemcpyDtoDAsync"):
            q.put([numbered(1), numbered(2)])
    put_numbered(q, 3)
    kept = take(q)
    control.open_gate("copy")
    late.synchronize()
    assert_numbered(kept, 3)
    assert q.empty()
    wait_for_blocks(1)


@simulated
def test_a_sender_far_ahead_of_its_gpu_waits_and_loses_nothing():
    q = cump.Queue()
    source = numbered(0, 16)
    arrays.current_stream().hold("copy")
    with pytest.raises(queue.Full, match="waiting for this process's GPU"):
        for sent in range(5000):
            q.put(source.write(pattern(sent, 16)), timeout=0.01)
    control.open_gate("copy")
    put_numbered(q, sent, size=16)
    take_numbered(q, *range(sent + 1), size=16)
    wait_for_blocks(0)


@simulated
def test_a_put_during_graph_capture_is_refused():
    q = cump.Queue()
    source = numbered(1)
    source.read()
    with arrays.Stream().capture() as graph, pytest.raises(cump.DeviceError, match="captur"):
        q.put(source)
    assert graph.size == 0
    q.put(source)
    take_numbered(q, 1)
    wait_for_blocks(0)


@simulated
def test_host_and_device_arrays_share_a_message():
    q = cump.Queue()
    q.put({"gpu": numbered(1), "host": pattern(2), "empty": arrays.empty((0, 3)), "text": "label"})
    message = take(q)
    assert_numbered(message["gpu"], 1)
    np.testing.assert_array_equal(message["host"], pattern(2))
    assert (message["empty"].shape, message["text"]) == ((0, 3), "label")


@simulated
def test_a_sender_keeps_only_its_gpu_sources_until_their_copy_has_run():
    """A weight stream waits for the end of a flag that it sends with each bucket."""
    q, on_gpu, on_host, flag = cump.Queue(), numbered(1), pattern(2), _core.new_flag(True)
    arrays.current_stream().hold("copy")
    q.put((on_gpu, on_host, flag))
    on_host.resize(1, refcheck=False)
    references = [weakref.ref(source) for source in (on_gpu, on_host, flag)]
    del on_gpu, on_host, flag
    assert [reference() is not None for reference in references] == [True, False, False]
    control.open_gate("copy")
    on_gpu, on_host, flag = take(q)
    assert_numbered(on_gpu, 1)
    assert np.array_equal(on_host, pattern(2)) and _core.exists(flag.id)
