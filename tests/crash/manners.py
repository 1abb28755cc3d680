"""The ways in which the soak's workers put and get. Each worker keeps to one."""

import asyncio
import contextlib
import signal
import sys

from tests.crash.payloads import spread


class Plain:
    batch = 1  # The most messages that one call takes, and so that a killed reader can lose.

    def put(self, channel, messages, share=None):
        (message,) = messages
        channel.put(message, share=share)

    def get(self, channel):
        return [channel.get()]


class Batched:
    batch = 3

    def put(self, channel, messages, share=None):
        channel.put_many(messages, share=share)

    def get(self, channel):
        return channel.get_many(self.batch)


class Impatient:
    """Cancels its calls and makes them again, which must neither lose nor repeat a message."""

    batch = 1

    def put(self, channel, messages, share=None):
        (message,) = messages
        asyncio.run(self._insist(lambda: channel.aput(message, share=share)))

    def get(self, channel):
        return [asyncio.run(self._insist(channel.aget))]

    async def _insist(self, call):
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                return await asyncio.wait_for(call(), 0.005)


class Interrupted:
    """A signal handler raises at random in its calls, and it makes them again.

    Python 3.10 may run a handler just after a call has returned, so there the handler only returns.
    """

    batch = 2
    ERRORS = (KeyboardInterrupt, SystemExit, TimeoutError, InterruptedError, RuntimeError, AttributeError)

    def __init__(self, random):
        self.interruptions = 0
        self._random = random
        self._error = None  # What the handler is to raise, if anything.
        self._calls = 0
        signal.signal(signal.SIGALRM, self._handle)

    def _handle(self, number, frame):
        error, self._error = self._error, None
        if error and sys.version_info >= (3, 11):
            raise error

    def _arm(self, error):
        if self._calls:  # The first call may start CUDA, which torch can't resume.
            self._error = error
            signal.setitimer(signal.ITIMER_REAL, spread(self._random, 5e-6, 0.02))

    def _excuse(self, caught, error):
        if caught is not error:
            raise caught
        self.interruptions += 1
        error.__traceback__ = None

    def put(self, channel, messages, share=None):
        while messages:
            error, is_batched = self._random.choice(self.ERRORS)(), self._random.random() < 0.5
            try:
                self._arm(error)
                if is_batched:
                    channel.put_many(messages, share=share)
                    self._error, messages = None, []
                else:
                    channel.put(messages[0], share=share)
                    self._error, messages = None, messages[1:]
            except BaseException as caught:
                self._error = None
                self._excuse(caught, error)
                messages = messages[getattr(error, "sent", 0) :]
        self._calls += 1

    def get(self, channel):
        while True:
            error, is_batched = self._random.choice(self.ERRORS)(), self._random.random() < 0.5
            try:
                self._arm(error)
                got = channel.get_many(self.batch) if is_batched else channel.get()
                self._error = None
            except BaseException as caught:
                self._error = None
                self._excuse(caught, error)
            else:
                self._calls += 1
                return got if is_batched else [got]


MANNERS = [Plain, Plain, Batched, Interrupted, Plain, Impatient]


def of(life):
    return MANNERS[life % len(MANNERS)]


def adopt(manner, random):
    return Interrupted(random) if manner is Interrupted else manner()
