"""Messages whose every element follows from their header, so that any reader can check them."""

import functools
import math
import operator
from typing import NamedTuple

import numpy as np

import cump

LARGEST_USUAL = 100_000  # Elements: on both sides of the line between small and medium blocks.
HUGE = 4_500_000  # Elements: a segment of its own.


class Message(NamedTuple):
    life: int  # Which process made it.
    serial: int
    first: int  # Its tensors count up from here.
    sizes: list
    tensors: list


class HostArrays:
    device = "cpu"

    def ramp(self, first, size, like=None):
        return np.arange(first, first + size, dtype=np.int32)

    def shared(self, size):
        return cump.empty(size, np.int32)

    def stall(self, random):
        """Host work is never pending."""


class Tensors:
    def __init__(self, device):
        import torch

        self.device = device
        torch.set_num_threads(1)
        cump.is_shared(torch.empty(0))  # Loads the adapter once for all the workers.
        self._torch = torch

    def ramp(self, first, size, like=None):
        device = self.device if like is None else like.device
        return self._torch.arange(first, first + size, dtype=self._torch.int32, device=device)

    def shared(self, size):
        if size % 2:
            return cump.share_(self.ramp(0, size))
        return cump.empty(size, self._torch.int32, self.device)

    def stall(self, random):
        """Now and then, hold up what is queued next by some milliseconds."""
        if self.device == "cuda" and random.random() < 0.15:
            self._torch.cuda._sleep(random.randrange(2_000_000, 20_000_000))


def spread(random, low, high):
    """A number that is as likely to have one order of magnitude as another."""
    return math.exp(random.uniform(math.log(low), math.log(high)))


def make(arrays, random, life, serial, is_shared=False):
    count = random.choice([1, 1, 1, 2, 12])
    sizes = [int(spread(random, 1, LARGEST_USUAL / count)) for _ in range(count)]
    if random.random() < 0.001:
        sizes[0] = HUGE
    first = random.randrange(1, 2**30)
    tensors = [arrays.shared(size) if is_shared else arrays.ramp(0, size) for size in sizes]
    arrays.stall(random)
    for index, tensor in enumerate(tensors):
        tensor[...] = arrays.ramp(first + index, sizes[index])
    return Message(life, serial, first, sizes, tensors)


def is_wrong(arrays, message):
    """A boolean that, on a GPU, is computed only when the stream reaches it."""
    assert [len(tensor) for tensor in message.tensors] == message.sizes
    verdicts = [
        (tensor != arrays.ramp(message.first + index, len(tensor), like=tensor)).any()
        for index, tensor in enumerate(message.tensors)
    ]
    return functools.reduce(operator.or_, verdicts)


def check(arrays, message):
    assert not is_wrong(arrays, message), f"wrong values in {message[:-1]}: {message.tensors!s:.500}"
