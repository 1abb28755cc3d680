"""torch's other allocators, and the route through host memory, on a real GPU."""

import warnings

import pytest

import cump
import cump.multiprocessing as mp
from tests.support.compare import assert_same
from tests.support.gpu import read_late, stall_stream
from tests.support.processes import PATIENCE, in_fresh_interpreter
from tests.support.tensors import MIB, device_of, filled, finish_work, patterned, value_of
from tests.support.usage import Usage
from tests.transport.common import get_values, put_values, round_trip

pytestmark = pytest.mark.gpu


def send_each_way(q):
    put_values(q, [1], "cuda", 32 * MIB)
    q.put([filled(2, "cuda", 32 * MIB)[::2], filled(2, "cuda"), cump.share_(filled(2, "cuda"))])
    q.put(filled(3, "cuda"), share=True)


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_a_sender_may_use_any_of_torchs_allocators(children, setting):
    q = cump.Queue()
    children.run(send_each_way, q, env={"PYTORCH_CUDA_ALLOC_CONF": setting})
    assert get_values(q, 1) == [1]
    assert [value_of(tensor) for tensor in q.get(timeout=PATIENCE)] == [2, 2, 2]
    assert get_values(q, 1) == [3]


@in_fresh_interpreter(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync", CUMP_RELEASE_FENCE="stream")
def test_torchs_record_stream_works_on_cumps_memory_under_the_async_allocator():
    import torch

    usage, side = Usage(), torch.cuda.Stream()
    received = round_trip(filled(1, "cuda"))
    with torch.cuda.stream(side):
        copy = read_late(received[1:])
    for tensor in (received[1:], cump.empty(4, torch.float32, "cuda"), filled(1, "cuda")):
        tensor.record_stream(side)
    del received
    usage.wait_until_released()
    assert value_of(copy) == 1


@in_fresh_interpreter
def test_tensors_are_shared_before_and_after_expandable_segments_are_turned_on():
    import torch

    def assert_shared(q, base):
        q.put([base[::2], base[1::2]])
        for view in q.get(timeout=PATIENCE):
            view += 1
        finish_work("cuda")
        assert value_of(base) == 2

    assert_shared(mp.Queue(), filled(1, "cuda"))
    configure = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (configure or torch.cuda.memory._set_allocator_settings)("expandable_segments:True")
    for q in (mp.Queue(), cump.Queue(share=True)):
        assert_shared(q, filled(1, "cuda", 32 * MIB))


def test_a_sender_forced_through_the_host_reaches_an_ordinary_readers_gpu(children, usage):
    q = cump.Queue()
    children.run(put_values, q, [1, 2], "cuda", MIB, env={"CUMP_CUDA_TRANSPORT": "host"})
    assert usage.used("cpu") >= 2 * MIB
    assert usage.reserved("cuda") <= 0
    got = [q.get(timeout=PATIENCE) for _ in range(2)]
    assert [(device_of(tensor), value_of(tensor)) for tensor in got] == [("cuda", 1), ("cuda", 2)]


@in_fresh_interpreter(CUMP_CUDA_TRANSPORT="host")
def test_the_route_through_the_host_keeps_values_and_stream_order_and_warns_at_most_once():
    import torch

    usage, q = Usage(), cump.Queue()
    square = patterned((64, 64), torch.bfloat16, "cuda")
    sent = [square, square.t(), square[1:, ::3], square[:0], square.cpu()]
    tensor = filled(1, "cuda", MIB).add_(-1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(round_trip(sent), sent)
        with torch.cuda.stream(torch.cuda.Stream()):
            stall_stream()
            for _ in range(3):
                q.put(tensor.add_(1))
        assert get_values(q, 3) == [1, 2, 3]
    assert len([warning for warning in caught if warning.category is RuntimeWarning]) <= 1
    assert usage.reserved("cuda") == 0
