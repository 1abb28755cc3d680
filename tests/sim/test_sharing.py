"""GPU memory that travels by reference: lent in place, forwarded, or made shared."""

import pytest

import cump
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


def lend(q, number):
    """Lend an array and drop it, then stay alive."""
    put_numbered(q, number, share=True)
    arrays.current_stream().synchronize()
    yield


def wait_for_the_lent_memory():
    wait_until(lambda: control.memory_used() == 0, "the lender to free its array", PATIENCE)


@simulated
def test_a_lent_array_is_the_lenders_own_memory():
    def send(q):
        source = numbered(1)
        q.put(source[256:], share=True)
        yield
        assert source.peek()[:256].tolist() == pattern(1)[:256].tolist()
        assert source.peek()[256:].tolist() == pattern(2)[256:].tolist()
        yield

    q = cump.Queue()
    lender = Peer(send, q)
    lender.step()
    array = take(q)
    assert array.peek().tolist() == pattern(1)[256:].tolist()
    assert control.memory_used() == SIZE
    array.write(pattern(2)[256:]).read()
    lender.step()
    del array
    lender.join()


@simulated
def test_a_lent_array_is_invisible_until_the_work_that_fills_it_has_run():
    def send(q):
        arrays.current_stream().hold("fill")
        put_numbered(q, 1, share=True)
        yield

    q = cump.Queue()
    lender = Peer(send, q)
    lender.step()
    assert_nothing_arrives(q)
    control.open_gate("fill")
    take_numbered(q, 1)
    lender.join()


@simulated
def test_the_lenders_memory_is_kept_until_the_readers_work_has_run():
    q = cump.Queue()
    lender = Peer(lend, q, 1)
    lender.step()
    array = take(q)
    with arrays.Stream() as side:
        side.hold("read")
        copy = array.clone()
    del array
    assert_nothing_arrives(q)
    assert control.memory_used() == 2 * SIZE
    control.open_gate("read")
    side.synchronize()
    assert_numbered(copy, 1)
    del copy
    wait_for_the_lent_memory()
    lender.join()


@simulated
def test_an_array_lent_within_one_process_is_the_same_memory():
    q = cump.Queue(share=True)
    source = numbered(1)
    q.put(source)
    address = source.data.ptr
    del source
    array = take(q)
    assert array.data.ptr == address
    assert_numbered(array, 1)
    del array
    wait_for_the_lent_memory()


@simulated
def test_an_allocation_that_is_lent_again_while_open_is_not_opened_again():
    def send(q):
        source = numbered(1)
        for _ in range(10):
            q.put(source, share=True)
        yield

    q = cump.Queue()
    lender = Peer(send, q)
    lender.step()
    first = take(q)
    take_numbered(q, *[1] * 9)
    assert control.calls()["cuIpcOpenMemHandle"] == 1
    del first
    lender.join()


@simulated
def test_a_killed_borrower_lets_the_lender_free_its_memory():
    def borrow(q):
        array = take(q)
        yield array.shape

    q = cump.Queue()
    put_numbered(q, 1, share=True)
    borrower = Peer(borrow, q)
    borrower.step()
    assert control.memory_used() == SIZE
    borrower.kill()
    wait_for_the_lent_memory()


@simulated
def test_a_lent_array_that_is_undelivered_when_its_lender_exits_still_arrives():
    def send(q):
        q.put(numbered(1)[256:], share=True)

    q = cump.Queue()
    Peer(send, q).join()
    assert take(q).peek().tolist() == pattern(1)[256:].tolist()
    wait_for_blocks(0)


@simulated
def test_a_lent_array_whose_lender_is_killed_is_never_delivered():
    q = cump.Queue()
    lender = Peer(lend, q, 1)
    lender.step()
    put_numbered(q, 2)
    lender.kill()
    with recorded_warnings() as caught:
        take_numbered(q, 2)
    assert (q.dropped, len(caught)) == (1, 1)
    wait_for_blocks(0)


@pytest.mark.parametrize("lent", [False, True], ids=["snapshot", "lent"])
@simulated
def test_a_slice_is_forwarded_with_no_copy_by_a_process_that_then_exits(lent):
    def forward(inbox, outbox):
        outbox.put(take(inbox)[256:], share=True)
        assert not any(name.startswith(("cuMemcpy", "cuLaunch")) for name in control.calls())

    def read(outbox):
        assert take(outbox).peek().tolist() == pattern(1)[256:].tolist()

    inbox, outbox = cump.Queue(), cump.Queue()
    put_numbered(inbox, 1, share=lent)
    Peer(forward, inbox, outbox).join()
    put_numbered(inbox, 2, 3)
    Peer(read, outbox).join()
    take_numbered(inbox, 2, 3)
    wait_for_blocks(0)


@simulated
def test_a_forwarded_array_is_invisible_until_the_forwarders_write_has_run():
    q = cump.Queue()
    put_numbered(q, 1)
    array = take(q)
    arrays.current_stream().hold("write")
    q.put(array.write(pattern(2)), share=True)
    del array
    assert_nothing_arrives(q)
    control.open_gate("write")
    take_numbered(q, 2)


@simulated
def test_a_received_snapshot_is_sent_on_as_another_snapshot():
    q = cump.Queue()
    put_numbered(q, 1)
    array = take(q)
    q.put(array)
    array.write(pattern(2)).read()
    take_numbered(q, 1)


@simulated(SIM_PLATFORM="no-ipc")
def test_memory_that_can_not_be_lent_is_refused_rather_than_copied():
    q = cump.Queue()
    with pytest.raises(cump.DeviceError, match="share=False"):
        put_numbered(q, 1, share=True)
    put_numbered(q, 2)
    take_numbered(q, 2)
    wait_for_blocks(0)
