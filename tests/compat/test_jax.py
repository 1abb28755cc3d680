"""What cump assumes of JAX."""

import importlib.util

import pytest

from tests.support.processes import in_fresh_interpreter


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
@in_fresh_interpreter(JAX_PLATFORMS="cpu")
def test_an_array_with_a_value_is_concrete_and_a_tracer_is_not():
    import jax

    from cump._compat import jax_arrays

    array = jax.numpy.ones(2)
    assert type(array) is jax_arrays.ConcreteArray
    assert not jax.jit(lambda tracer: issubclass(type(tracer), jax_arrays.ConcreteArray))(array)
