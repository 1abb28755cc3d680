"""A seeded property test: whatever is put is what is got."""

import math
import random

import numpy as np
import pytest

import cump
from tests.support.compare import assert_same
from tests.support.processes import PATIENCE
from tests.support.tensors import patterned

NUMPY_DTYPES = ["?", "i1", "u2", ">i4", "i8", "f2", "f4", "f8", "c16", "S3", "M8[s]"]
TORCH_DTYPES = ["bool", "uint8", "int16", "int64", "float8_e4m3fn", "bfloat16", "float32", "complex128"]


def random_shape(rng):
    return tuple(rng.choice([0, 1, 1, 2, 2, 3, 3, 5, 8, 17]) for _ in range(rng.randrange(5)))


def random_view(rng, tensor, steps, broadcast_to):
    """Slice, transpose and expand at random."""
    for _ in range(rng.randrange(4) if tensor.ndim else 0):
        axis = rng.randrange(tensor.ndim)
        change = rng.choice(["slice", "slice", "transpose", "expand"])
        if change == "slice":
            tensor = tensor[(slice(None),) * axis + (slice(rng.choice([None, 1]), None, rng.choice(steps)),)]
        elif change == "transpose":
            tensor = tensor.swapaxes(axis, rng.randrange(tensor.ndim))
        else:
            tensor = broadcast_to(tensor, (rng.randrange(1, 4), *tensor.shape))
    return tensor


def random_array(rng):
    shape, dtype = random_shape(rng), np.dtype(rng.choice(NUMPY_DTYPES))
    data = np.frombuffer(rng.randbytes(math.prod(shape) * dtype.itemsize), np.uint8)
    array = (data % 2 if dtype.kind == "b" else data).view(dtype).reshape(shape)
    return random_view(rng, array, [1, 2, 3, -1, -2], np.broadcast_to)


def random_tensor(rng, torch, device):
    dtype = getattr(torch, rng.choice(TORCH_DTYPES))
    tensor = patterned(random_shape(rng), dtype, rng.choice([device, device, "cpu"]), rng.getrandbits(32))
    tensor = random_view(rng, tensor, [1, 2, 3], torch.broadcast_to)
    return tensor.conj() if rng.random() < 0.5 else tensor


def random_value(rng, leaf, depth=3):
    kind = rng.choice(["leaf", "leaf", "plain"] + ["list", "tuple", "dict"] * bool(depth))
    if kind == "leaf":
        return leaf()
    if kind == "plain":
        return rng.choice([None, rng.random(), rng.getrandbits(80), rng.randbytes(rng.randrange(300))])
    items = [random_value(rng, leaf, depth - 1) for _ in range(rng.randrange(5))]
    items += items[: rng.randrange(2)]
    return {"list": items, "tuple": tuple(items), "dict": dict(enumerate(items))}[kind]


def blank_like(rng, value, pairs):
    """Targets nested as `value` is, some with another layout. Adds each, with its source, to `pairs`."""
    if isinstance(value, dict):
        return {key: blank_like(rng, item, pairs) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(blank_like(rng, item, pairs) for item in value)
    if isinstance(value, np.ndarray):
        blank = np.zeros(value.shape, value.dtype, rng.choice("CF"))
    elif hasattr(value, "data_ptr"):
        blank = patterned((*value.shape, rng.choice([1, 1, 1, 2])), value.dtype, value.device)[..., 0]
    else:
        return None
    pairs.append((blank, value))
    return blank


def receive(rng, q, sent):
    """In place, as a copy, or into targets."""
    if (way := rng.choice(["in place", "copy", "into"])) != "into":
        return q.get(timeout=PATIENCE, copy=way == "copy")
    pairs = []
    got = q.get(timeout=PATIENCE, into=blank_like(rng, sent, pairs))
    for target, source in pairs:
        assert_same(target, source)
    return got


def check_round_trips(rng, leaf, count):
    """Values are kept and dropped in random order, so that later messages land among live ones."""
    q = cump.Queue()
    kept = []
    for _ in range(count):
        batch = [random_value(rng, leaf) for _ in range(rng.randrange(1, 4))]
        for sent in batch:
            q.put(sent)
        kept += [(receive(rng, q, sent), sent) for sent in batch]
        rng.shuffle(kept)
        while len(kept) > 10:
            assert_same(*kept.pop())
    for got, sent in kept:
        assert_same(got, sent)


@pytest.mark.parametrize("seed", range(3))
def test_random_nests_of_arrays_survive_a_round_trip(seed):
    rng = random.Random(seed)
    check_round_trips(rng, lambda: random_array(rng), 200)


@pytest.mark.parametrize("seed", range(3))
def test_random_nests_of_tensors_survive_a_round_trip(torch, device, seed):
    rng = random.Random(seed)

    def leaf():
        return random_array(rng) if rng.random() < 0.2 else random_tensor(rng, torch, device)

    check_round_trips(rng, leaf, 50)
