"""The classes that the tests serve. A replica imports this module, so it loads neither pytest nor torch."""

import asyncio
import itertools
import os
import sys
import time

import cump
from tests.support.processes import PATIENCE, wait_until
from tests.support.tensors import filled


class Gate:
    """Stops a replica at a chosen point until the test says how to go on. It uses files, and not cump."""

    def __init__(self, folder):
        self.folder = folder

    def note(self, topic, text):
        with (self.folder / topic).open("a") as file:
            file.write(f"{text}\n")

    def notes(self, topic):
        return (self.folder / topic).read_text().split() if (self.folder / topic).exists() else []

    def await_notes(self, topic, count=1):
        wait_until(lambda: len(self.notes(topic)) >= count, f"{count} note(s) of {topic!r}")
        return self.notes(topic)

    def await_arrival(self, count=1):
        """The pid of the last process to have come."""
        return int(self.await_notes("arrived", count)[-1])

    def open(self, order="go"):
        self.note("order", order)

    def enter(self):
        self.note("arrived", os.getpid())
        order = self.await_notes("order")[-1]
        if order == "raise":
            raise ValueError("as planned")
        if order == "exit":
            sys.exit(3)


class Plain:
    def __init__(self, gate=None, label="first", stops_in=()):
        self.gate, self.label, self.seen = gate, label, []
        if cump.worker_info().index in stops_in:
            gate.enter()

    def __call__(self, value):
        return "called", value

    def echo(self, value=None):
        return value

    def apply(self, function, /, *args, **kwargs):
        return function(*args, **kwargs)

    def who(self):
        return self.label, os.getpid()

    def remember(self, *values):
        self.seen += values
        return self.seen

    def stop(self, value=None):
        self.gate.enter()
        return value

    @cump.batched(2, PATIENCE)
    def stop_in_pairs(self, values):
        self.gate.enter()
        return values

    @cump.batched(4, PATIENCE)
    def in_fours(self, values, scale=1, *, shift=0):
        return [(a * b + c, len(values)) for a, b, c in zip(values, scale, shift, strict=True)]

    @cump.batched(2, PATIENCE)
    def answer_pair_with(self, answers):
        return answers[0]

    @cump.batched(2, 1.0)
    def lingering(self, values):
        return values

    def count(self, end=None, stops_at=None):
        number = None
        try:
            for number in itertools.islice(itertools.count(), end):
                if number == stops_at:
                    self.gate.enter()
                yield number
        finally:
            if self.gate:
                self.gate.note("closed", number)

    def refill(self, value, count):
        """Every call yields the same memory, as with a CUDA graph's output."""
        for _ in range(count):
            time.sleep(0.002)  # Longer than a turn.
            self.seen[0][:] = value
            self.gate.note("filled", value)
            yield self.seen[0]

    def make_buffer(self, device, nbytes):
        self.seen = [filled(0, device, nbytes)]

    def slowly(self, end, seconds):
        for number in range(end):
            time.sleep(seconds)
            yield number

    def _private(self):
        return None


class Async(Plain):
    """The same methods on an event loop, and some of its own."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.loop, self.under_way = asyncio.get_running_loop(), 0

    async def meet(self, size):
        """Returns only if this many calls are under way at once."""
        self.under_way += 1
        while self.under_way < size:
            await asyncio.sleep(0.001)
        return asyncio.get_running_loop() is self.loop

    async def linger(self):
        self.gate.note("arrived", os.getpid())
        try:
            await asyncio.sleep(3600)
        finally:
            self.gate.note("closed", "linger")

    async def fill_the_executor(self):
        await asyncio.gather(*(asyncio.to_thread(self.gate.enter) for _ in range(40)))

    async def ticks(self, end=None, stalls_at=None):
        try:
            for number in itertools.islice(itertools.count(), end):
                await asyncio.sleep(3600 if number == stalls_at else 0)
                self.gate.note("ticked", number)
                yield number
        finally:
            await asyncio.sleep(0.02)
            self.gate.note("closed", "ticks")

    @cump.batched(3, PATIENCE)
    async def in_threes(self, values):
        await asyncio.sleep(0)
        return [(value, len(values)) for value in values]


class Soaked:
    def __init__(self, gate):
        self.gate = gate

    def double(self, key, array):
        self.gate.note("ran", key)
        time.sleep(0.001)
        return 2 * array

    @cump.batched(4, 0.001)
    def doubles(self, keys, arrays):
        return list(map(self.double, keys, arrays))

    def multiples(self, key, array):
        self.gate.note("ran", key)
        for factor in range(4):
            yield factor * array

    def pid(self):
        return os.getpid()


def figures_of(name):
    (figures,) = (pool for pool in cump.stats()["pools"] if pool["name"] == name)
    return figures
