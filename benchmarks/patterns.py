"""bfloat16 weights whose bits tell the version, the tensor and the place in it."""

import itertools
import math

import torch

from benchmarks.measure import MIB, check

PERIOD = 8191
LEAST = 0x1000  # The bits stay those of ordinary numbers, which no kind of copy changes.
CHECKED_AT_ONCE = 64 * MIB


def ramp(count, device):
    period = torch.arange(LEAST, LEAST + PERIOD, dtype=torch.int16, device=device)
    return period.repeat(count // PERIOD + 1)[:count]


def bits(tensor):
    return tensor.detach().view(torch.int16).view(-1)


def nbytes_of(shapes):
    return 2 * sum(map(math.prod, shapes.values()))


def weights(shapes, device):
    """Version 0."""
    longest = ramp(max(map(math.prod, shapes.values())), device)
    return {
        name: (longest[: math.prod(shape)] + number % PERIOD).view(torch.bfloat16).view(shape)
        for number, (name, shape) in enumerate(shapes.items())
    }


def verify(tensors, version):
    """Checks every element."""
    by_size = sorted(enumerate(map(bits, tensors)), key=lambda pair: len(pair[1]))
    for size, group in itertools.groupby(by_size, lambda pair: len(pair[1])):
        numbers, alike = zip(*group, strict=True)
        start, step = ramp(size, alike[0].device), max(1, CHECKED_AT_ONCE // size)
        for at in range(0, len(alike), step):
            expected = [number % PERIOD + version for number in numbers[at : at + step]]
            for bounds in torch.aminmax(torch.stack(alike[at : at + step]).sub_(start), dim=1):
                check(bounds.tolist(), expected, f"the tensors from number {numbers[at]}")
