"""The ways in which the soak's workers put and get. Each worker keeps to one."""

import asyncio
import contextlib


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


MANNERS = [Plain(), Plain(), Batched(), Plain(), Impatient()]


def of(life):
    return MANNERS[life % len(MANNERS)]
