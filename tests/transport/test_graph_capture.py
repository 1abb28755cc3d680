"""cump never breaks a CUDA graph capture. A broken capture spoils its process, so each test has its own."""

import contextlib
import importlib.util
import sys
import threading
import time

import pytest

import cump
from tests.support.gpu import read_late, stall_stream
from tests.support.processes import PATIENCE, in_fresh_interpreter, wait_until
from tests.support.tensors import MIB, filled, finish_work, value_of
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


@contextlib.contextmanager
def capturing_at_once(stream, counter, mode="global"):
    """As `capturing`, but unlike torch.cuda.graph it doesn't first wait for the GPU."""
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode=mode)
        counter.add_(1)
        yield
        counter.add_(1)
        graph.capture_end()
    finish_work("cuda")
    before = value_of(counter)
    graph.replay()
    assert value_of(counter) == before + 2


def warm_capture():
    """The arguments of `capturing_at_once`, after a capture that has loaded its kernels."""
    import torch

    arguments = torch.cuda.Stream(), filled(1, "cuda").add_(-1)
    with capturing_at_once(*arguments):
        pass
    return arguments


def drop_all(q):
    while not q.empty():
        q.get(timeout=PATIENCE)


@in_fresh_interpreter
def test_another_thread_may_read_and_drop_during_a_capture_and_the_memory_waits_for_the_gpu():
    usage, q, to_host, arguments = Usage(), cump.Queue(), cump.Queue(device="cpu"), warm_capture()
    for mode in ("global", "thread_local", "relaxed"):
        kept = [round_trip(filled(1, "cuda", MIB))]
        for each in (q, to_host):
            put_values(each, range(4), "cuda")
        finish_work("cuda")
        copy = read_late(kept[0])
        with capturing_at_once(*arguments, mode):
            for drop in (kept.clear, lambda: drop_all(q), lambda: drop_all(to_host)):
                in_thread(drop).result(PATIENCE)
            usage.wait_until_released()
            assert value_of(copy) == 1, "the memory was released before it was read"


@in_fresh_interpreter
def test_a_forwarded_tensor_whose_copy_lands_during_a_capture_does_not_break_it():
    """The last reference to the source is cump's, so the release happens on cump's own thread."""
    usage, q, arguments = Usage(), cump.Queue(), warm_capture()
    received = round_trip(filled(1, "cuda"))
    stall_stream()
    q.put(received)
    del received
    with capturing_at_once(*arguments):
        time.sleep(1.5)  # The copy lands, with no call to cump meanwhile.
    assert get_values(q, 1) == [1]
    usage.wait_until_released()


@in_fresh_interpreter(TORCHINDUCTOR_COMPILE_THREADS="1")
def test_another_thread_may_drop_tensors_while_torch_compile_captures():
    import torch

    usage = Usage()
    kept = [round_trip(filled(1, "cuda"))]

    @torch.library.custom_op("tests::double", mutates_args=())
    def double(tensor: torch.Tensor) -> torch.Tensor:
        if torch.cuda.is_current_stream_capturing():
            in_thread(kept.clear).result(PATIENCE)
        return tensor * 2

    double.register_fake(lambda tensor: torch.empty_like(tensor))
    step = torch.compile(lambda tensor: double(tensor), mode="reduce-overhead")
    with torch.no_grad():
        assert [value_of(step(filled(value, "cuda"))) for value in range(4)] == [0, 2, 4, 6]
    assert not kept, "nothing was captured"
    usage.wait_until_released()


needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")


@needs_cupy
@in_fresh_interpreter
def test_another_thread_may_drop_tensors_and_arrays_while_cupy_captures():
    """In the first round cump has seen no CuPy array, and CuPy was imported after cump's first use."""
    usage = Usage()
    kept = [round_trip(filled(1, "cuda"))]
    import cupy

    counter, stream = cupy.zeros(4, "float32"), cupy.cuda.Stream(non_blocking=True)
    counter += 1
    for expected in (3, 5):
        finish_work("cuda")
        with stream:
            stream.begin_capture()
            counter += 1
            in_thread(kept.clear).result(PATIENCE)
            time.sleep(0.4)
            counter += 1
            graph = stream.end_capture()
        graph.launch(stream)
        stream.synchronize()
        assert value_of(counter.get()) == expected
        kept.append(round_trip(counter))
    kept.clear()
    usage.wait_until_released()


@needs_cupy
@in_fresh_interpreter
def test_another_thread_may_drop_cupy_arrays_while_torch_captures_though_cump_has_seen_no_tensor():
    import cupy

    usage = Usage()
    kept = [round_trip(cupy.zeros(4, "float32"))]
    with capturing():
        in_thread(kept.clear).result(PATIENCE)
    usage.wait_until_released()


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
@in_fresh_interpreter
def test_a_reading_thread_never_breaks_the_captures_that_jax_makes_unasked():
    import jax
    import jax.numpy as jnp
    import torch

    def count_up(matrix, identity):
        for _ in range(10):
            matrix = matrix @ identity
        return matrix + 1

    def read_until(done, message):
        q = cump.Queue()
        while not done.is_set():
            q.put(message)
            q.get(timeout=PATIENCE)

    usage = Usage()
    # XLA captures its calls to cuBLAS, and does so again whenever their buffers have new addresses.
    step = jax.jit(count_up, compiler_options={"xla_gpu_enable_triton_gemm": False})
    identity = jnp.eye(64)
    steps = [step(jnp.zeros((64, 64)), identity).block_until_ready()]

    with torch.cuda.stream(torch.cuda.Stream()):
        received = round_trip(filled(1, "cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        copy = read_late(received)
    del received
    usage.wait_until_released()
    assert value_of(copy) == 1, "the memory was released before it was read"

    sys.setswitchinterval(1e-4)
    for message in (filled(1, "cuda"), identity):
        round_trip(message)
        done = threading.Event()
        reader = in_thread(read_until, done, message)
        for _ in range(400):
            steps.append(step(steps[-1], identity).block_until_ready())
        done.set()
        reader.result(PATIENCE)
    assert value_of(steps[-1]) == 801
