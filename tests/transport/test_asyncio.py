"""aput and aget."""

import asyncio
import contextlib
import functools
import random

import pytest

import cump
from tests.support.processes import PATIENCE
from tests.support.tensors import filled, value_of
from tests.transport.common import put_values


def in_event_loop(test):
    @functools.wraps(test)
    def wrapper(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), PATIENCE))

    return wrapper


async def waiting(coroutine):
    """Start a task that must wait, while the loop goes on."""
    task = asyncio.ensure_future(coroutine)
    done, _ = await asyncio.wait([task], timeout=0.05)
    assert not done
    return task


async def cancel(task):
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


@in_event_loop
async def test_two_tasks_stream_tensors_through_a_small_queue(device):
    q = cump.Queue(2)

    async def send():
        for value in range(50):
            await q.aput(filled(value, device))

    async def receive():
        return [value_of(await q.aget()) for _ in range(50)]

    assert await asyncio.gather(receive(), send()) == [list(range(50)), None]


@in_event_loop
async def test_aget_wakes_for_another_process(children):
    q = cump.Queue()
    reader = await waiting(q.aget())
    children.start(put_values, q, [1])
    assert value_of(await reader) == 1


@in_event_loop
async def test_more_readers_than_an_executor_has_threads_starve_nobody():
    idle, busy = cump.Queue(), cump.Queue()
    readers = await waiting(asyncio.gather(*[idle.aget() for _ in range(100)]))
    reader = await waiting(busy.aget())
    await busy.aput("through")
    assert await reader == "through"
    idle.put_many(range(100))
    assert sorted(await readers) == list(range(100))


@in_event_loop
async def test_a_cancelled_aget_consumes_nothing():
    q = cump.Queue()
    reader = await waiting(q.aget())
    q.put(1)
    await cancel(reader)
    assert reader.cancelled()
    assert q.get_nowait() == 1


@in_event_loop
async def test_a_cancelled_aput_sends_nothing(device):
    q = cump.Queue(1)
    q.put("first")
    sender = await waiting(q.aput(filled(1, device)))
    assert q.get() == "first"
    await cancel(sender)
    assert sender.cancelled()
    q.shutdown()
    assert list(q) == []


@in_event_loop
async def test_cancellations_at_random_moments_lose_and_repeat_nothing():
    rng = random.Random(0)
    q = cump.Queue(2)
    sent, got = [], []
    for number in range(300):
        tasks = reader, sender = asyncio.ensure_future(q.aget()), asyncio.ensure_future(q.aput(number))
        for task in rng.sample(tasks, 2):
            if rng.random() < 0.7:
                await asyncio.sleep(rng.choice([0, 0, 0.001]))
            task.cancel()
        await asyncio.wait(tasks)
        got += [] if reader.cancelled() else [reader.result()]
        sent += [] if sender.cancelled() else [number]
    q.shutdown()
    assert sent and got + list(q) == sent


@in_event_loop
async def test_shutdown_reaches_waiting_tasks():
    empty, full = cump.Queue(), cump.Queue(1)
    full.put(1)
    for q, call in ((empty, empty.aget()), (full, full.aput(2))):
        task = await waiting(call)
        q.shutdown()
        with pytest.raises(cump.ShutDown):
            await task


@in_event_loop
async def test_a_broadcast_works_from_tasks():
    broadcast = cump.Broadcast(1)
    subscription = broadcast.subscribe()
    await broadcast.aput(1)
    sender = await waiting(broadcast.aput(2))
    assert [await subscription.aget(), await subscription.aget()] == [1, 2]
    await sender
