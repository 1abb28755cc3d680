"""In a green context, the default stream is that context's own."""

import contextlib
import os

import pytest

import cump
from tests.sim import arrays, control
from tests.sim.machine import simulated
from tests.sim.messages import (
    assert_blocks_stay,
    assert_nothing_arrives,
    assert_numbered,
    numbered,
    put_numbered,
    read_late,
    take,
    wait_for_blocks,
)


@pytest.mark.parametrize("stream", ["default", "side"])
@pytest.mark.parametrize(
    ("count", "options", "share"),
    [(1, {}, False), (20, {}, False), (1, {"device": "cpu"}, False), (1, {}, True)],
    ids=["one", "gathered", "downloaded", "lent"],
)
@simulated
def test_a_put_follows_the_work_queued_in_a_green_context(stream, count, options, share):
    q = cump.Queue(**options)
    with arrays.GreenContext() as green, arrays.Stream() if stream == "side" else arrays.current_stream():
        arrays.current_stream().hold("fill")
        sent = [numbered(number) for number in range(count)]
        q.put(sent, share=share)
        assert control.library().sim_current() == green.handle
    assert_nothing_arrives(q)
    control.open_gate("fill")
    for number, array in enumerate(take(q, device="cuda")):
        assert_numbered(array, number)


@pytest.mark.parametrize("fence", ["context", "stream"])
@pytest.mark.parametrize("stream", ["default", "side"])
@pytest.mark.parametrize("green_at", ["get", "release"])
@simulated
def test_a_release_waits_for_the_work_queued_in_a_green_context(fence, stream, green_at):
    @contextlib.contextmanager
    def in_green():
        with green, reading:
            yield

    os.environ["CUMP_RELEASE_FENCE"] = fence
    q = cump.Queue()
    put_numbered(q, 1)
    with arrays.GreenContext() as green:
        reading = arrays.Stream() if stream == "side" else arrays.current_stream()
    with in_green() if green_at == "get" else contextlib.nullcontext():
        array = take(q)
    with green:
        copy = read_late(array, reading)
    with in_green() if green_at == "release" else contextlib.nullcontext():
        del array
    assert_blocks_stay(1)
    control.open_gate("read")
    wait_for_blocks(0)
    assert_numbered(copy, 1)
