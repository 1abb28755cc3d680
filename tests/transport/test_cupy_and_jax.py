"""CuPy and JAX arrays. JAX runs in interpreters of its own: its threads make a later fork unsafe."""

import gc
import importlib.util

import numpy as np
import pytest

import cump
from tests.support.compare import assert_same
from tests.support.processes import PATIENCE, in_fresh_interpreter
from tests.support.tensors import MIB
from tests.support.usage import Usage
from tests.transport.common import round_trip


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.gpu
def test_cupy_arrays_arrive_as_cupy_arrays(cupy):
    for dtype in (np.bool_, np.uint8, np.float16, np.float64, np.complex64):
        array = cupy.asarray(np.arange(24).reshape(4, 6).astype(dtype))
        for sent in (array, array.T, array[::2, 1:], array[::-1], array[:0], array[1, 2]):
            got = round_trip(sent)
            assert isinstance(got, cupy.ndarray)
            assert_same(np.asarray(got.get()), np.asarray(sent.get()))


@pytest.mark.gpu
def test_a_cupy_array_is_copied_on_cupys_current_stream(cupy):
    spin = cupy.RawKernel(
        'extern "C" __global__ void spin() { long long t = clock64(); while (clock64() - t < 500000000); }',
        "spin",
    )
    q = cump.Queue()
    array = cupy.zeros(MIB, np.float32)
    array += 1
    round_trip(array)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        spin((1,), (1,), ())
        array += 1
        q.put(array)
        array += 1
    assert np.all(q.get(timeout=PATIENCE).get() == 2)
    stream.synchronize()


@pytest.mark.gpu
def test_cupy_arrays_sent_to_the_host_arrive_as_numpy_arrays(cupy):
    assert_same(round_trip(cupy.asarray(np.arange(6)), device="cpu"), np.arange(6))


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
@in_fresh_interpreter
def test_jax_arrays_arrive_as_jax_arrays_on_their_device(device):
    import jax
    import jax.numpy as jnp

    usage = Usage()
    place = jax.devices(device)[0]
    numbers = np.arange(24).reshape(4, 6)
    arrays = [numbers.astype(dtype) for dtype in (np.bool_, np.int32, np.float32, jnp.bfloat16)]
    sent = [jax.device_put(array, place) for array in (*arrays, np.float32(3))]
    sent.append(sent[2].T * 2)
    got = round_trip(sent)
    for got_array, sent_array in zip(got, sent, strict=True):
        assert isinstance(got_array, jax.Array)
        assert got_array.devices() == {place}
        assert_same(np.array(got_array), np.array(sent_array))
    assert float(got[2].sum()) == numbers.sum()

    assert round_trip(jnp.zeros((0, 2))).shape == (0, 2)
    key = jax.random.key(7)
    assert jax.random.key_data(round_trip(key)).tolist() == jax.random.key_data(key).tolist()

    del got, got_array
    jax.device_put(np.float32(0), place).block_until_ready()  # JAX frees foreign buffers in a later call.
    gc.collect()
    usage.wait_until_released()
