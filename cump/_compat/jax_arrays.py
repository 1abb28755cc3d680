"""The private parts of JAX."""

from jax._src.array import ArrayImpl

ConcreteArray: type = ArrayImpl
"""The type of an array that has a value. The public `jax.Array` also covers the tracers inside `jit`."""
