"""torch's other allocators, and the route through host memory, on a real GPU."""

import warnings

import pytest

import cump
from tests.support.compare import assert_same
from tests.support.gpu import stall_stream
from tests.support.processes import PATIENCE, in_fresh_interpreter
from tests.support.tensors import MIB, device_of, filled, patterned, value_of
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
