"""aput and aget."""

import asyncio
import contextlib
import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cump
from cump._transport import aio
from tests.support.gpu import stall_stream
from tests.support.leaks import descriptors
from tests.support.processes import PATIENCE, run_script
from tests.support.tensors import MIB, filled, value_of
from tests.transport.common import blocked, get_values, put_values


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


@in_event_loop
async def test_async_for_reads_to_the_end_and_survives_a_cancelled_wait():
    q = cump.Queue()
    messages = aiter(q)
    await cancel(await waiting(anext(messages)))
    q.put_many(range(3))
    q.shutdown()
    assert [message async for message in messages] == [0, 1, 2]


@in_event_loop
async def test_waiters_take_no_thread_and_no_descriptor_each():
    empty, full = [cump.Queue() for _ in range(300)], [cump.Queue(1) for _ in range(300)]
    for q in full:
        q.put("first")
    threads, opened = threading.active_count(), len(descriptors())
    readers = await waiting(asyncio.gather(*[q.aget() for q in empty]))
    senders = await waiting(asyncio.gather(*[q.aput("second") for q in full]))
    assert threading.active_count() <= threads and len(descriptors()) <= opened + 2
    for number, q in enumerate(empty):
        q.put(number)
    assert {q.get() for q in full} == {"first"}
    assert await readers == list(range(300))
    await senders
    assert {q.get_nowait() for q in full} == {"second"}


@in_event_loop
async def test_readers_and_senders_of_one_queue_are_served_in_order():
    q = cump.Queue(1)
    readers = await waiting(asyncio.gather(*[q.aget() for _ in range(50)]))
    await asyncio.gather(*map(q.aput, range(50)))
    assert await readers == list(range(50))


@pytest.mark.parametrize("has_been_woken", [False, True])
@in_event_loop
async def test_a_reader_that_is_cancelled_in_line_holds_up_none_behind_it(has_been_woken):
    async def first_reader():
        message = await q.aget()
        second.cancel()
        return message

    q = cump.Queue()
    first, second, third = [await waiting(reader) for reader in (first_reader(), q.aget(), q.aget())]
    if not has_been_woken:
        await cancel(second)
    q.put_many([1, 2])
    assert (await first, await third, second.cancelled()) == (1, 2, True)


@pytest.mark.parametrize("call", ["aget", "aput"])
@in_event_loop
async def test_calls_that_never_have_to_wait_let_other_tasks_run(call):
    q, other = cump.Queue(), asyncio.ensure_future(asyncio.sleep(0))
    for _ in range(20_000):
        if call == "aget":
            q.put(1)
            await q.aget()
        else:
            await q.aput(1)
            q.get()
        if other.done():
            break
    assert other.done()


@contextlib.contextmanager
def copies_paused(monkeypatch):
    """Large copies wait, on whichever thread makes them, until the block ends."""
    began, resume, threads = threading.Event(), threading.Event(), []

    def fill(parcel, fill=aio._fill):
        threads.append(threading.current_thread())
        began.set()
        assert resume.wait(5)
        return fill(parcel)

    monkeypatch.setattr(aio, "_fill", fill)
    yield began
    resume.set()
    for thread in threads:
        thread.join(PATIENCE)


@in_event_loop
async def test_a_large_aput_leaves_the_loop_free_and_keeps_its_place(monkeypatch):
    q = cump.Queue()
    with copies_paused(monkeypatch):
        senders = [
            await waiting(q.aput(filled(value, "cpu", size))) for value, size in enumerate([8 * MIB, 4])
        ]
        assert q.empty()
    await asyncio.gather(*senders)
    assert get_values(q, 2) == [0, 1]


@in_event_loop
async def test_an_aput_cancelled_during_its_copy_sends_nothing_and_gives_back_its_room(monkeypatch):
    q = cump.Queue(1)
    sending = q.aput(filled(1, "cpu", 8 * MIB))
    with copies_paused(monkeypatch) as began:
        sending.send(None)
        while not began.wait(0.05):
            sending.send(None)
        with pytest.raises(asyncio.CancelledError) as kept:  # Its traceback keeps the coroutine's variables.
            sending.throw(asyncio.CancelledError())
    q.put("later", timeout=5)
    assert q.get() == "later" and q.empty() and kept.value


@in_event_loop
async def test_a_large_aput_needs_no_thread_of_the_loops_executor():
    q, loop = cump.Queue(), asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(1))
    reader = await waiting(asyncio.to_thread(q.get, timeout=10))
    await q.aput(filled(1, "cpu", 8 * MIB))
    assert value_of(await reader) == 1


@pytest.mark.gpu
@in_event_loop
async def test_the_loop_runs_while_aget_waits_for_a_gpu_copy():
    q, tensor = cump.Queue(), filled(1, "cuda")
    await q.aput(tensor)
    await q.aget()
    stalled = stall_stream(2)
    await q.aput(tensor)
    reader = await waiting(q.aget())
    assert not stalled.query()
    assert value_of(await reader) == 1


def test_one_queue_serves_loops_in_turn_and_on_other_threads():
    q = cump.Queue()
    for number in range(3):
        readers = [blocked(asyncio.run, q.aget()) for _ in range(2)]
        q.put_many([number, number])
        assert [reader.result(PATIENCE) for reader in readers] == [number, number]


def test_uvloop_waits_on_queues():
    pytest.importorskip("uvloop")
    script = """
        import asyncio, uvloop, numpy as np, cump
        async def main():
            q = cump.Queue(1)
            async def send():
                for size in 1, 2**23, 3:
                    await q.aput(np.ones(size))
                q.shutdown()
            sender = asyncio.create_task(send())
            print([len(message) async for message in q])
        uvloop.run(main())
    """
    assert run_script(script).stdout == "[1, 8388608, 3]\n"
