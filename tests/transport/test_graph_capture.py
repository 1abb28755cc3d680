"""cump never breaks a CUDA graph capture. A broken capture spoils its process, so each test has its own."""

import contextlib
import time

import pytest

import cump
from tests.support.processes import PATIENCE, in_fresh_interpreter, wait_until
from tests.support.tensors import MIB, filled, value_of
from tests.support.usage import Usage
from tests.transport.common import get_values, in_thread, put_values, round_trip

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def capturing():
    """Captures a kernel on each side of the block, and then checks that the graph runs both."""
    import torch

    counter = filled(1, "cuda").add_(-1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter.add_(1)
        yield
        counter.add_(1)
    graph.replay()
    assert value_of(counter) == 2


@in_fresh_interpreter
def test_a_tensor_dropped_during_a_capture_is_released_after_it():
    usage = Usage()
    kept = [round_trip(filled(1, "cuda"))]
    with capturing():
        kept.clear()
        time.sleep(0.5)  # Time for cump's own thread to do harm, if it would.
    usage.wait_until_released()


@in_fresh_interpreter(CUMP_RELEASE_FENCE="stream")
def test_with_the_stream_fence_another_thread_may_drop_tensors_during_a_capture():
    usage = Usage()
    kept = [round_trip(filled(1, "cuda"))]
    with capturing():
        in_thread(kept.clear).result(PATIENCE)
        time.sleep(0.5)
    usage.wait_until_released()


@in_fresh_interpreter
def test_put_during_a_capture_is_refused_and_harms_neither_the_graph_nor_the_queue():
    q = cump.Queue(1)
    tensor = round_trip(filled(1, "cuda")).clone()
    with capturing(), pytest.raises(cump.DeviceError, match="captur"):
        q.put(tensor)
    put_values(q, [2], "cuda")
    assert get_values(q, 1) == [2]


@in_fresh_interpreter
def test_segments_retire_during_a_capture():
    usage = Usage()
    with capturing():  # The first capture is slow to begin, and the segments might retire before it did.
        pass
    for target in ("cpu", "cuda"):
        round_trip(filled(1, "cuda", 64 * MIB), device=target)
    usage.wait_until_released()
    with capturing():
        assert usage.reserved("cuda") >= 64 * MIB
        wait_until(lambda: usage.reserved("cuda") + usage.reserved("cpu") < 64 * MIB, "their retirement", 15)
        time.sleep(1)  # Each process unmaps a segment a little after it retires.
    assert value_of(round_trip(filled(2, "cuda"))) == 2
