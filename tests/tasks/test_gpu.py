"""A replica goes on while its GPU works, and a ruined context is noticed and named wherever it happens."""

import asyncio
import concurrent.futures
import os

import pytest

import cump
from tests.support.gpu import devices_with_context
from tests.support.processes import PATIENCE, in_fresh_interpreter

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("torch")]


def look_up(index):
    import torch

    return torch.ones(4, device="cuda")[torch.tensor([index], device="cuda")].item()


class Engine:
    def __init__(self):
        self.thread = concurrent.futures.ThreadPoolExecutor(1)

    async def on_its_thread(self, index):
        return await asyncio.wrap_future(self.thread.submit(look_up, index)), os.getpid()

    async def on_the_loop(self, index):
        return look_up(index), os.getpid()

    async def stall(self):
        yield "begun"
        await asyncio.Event().wait()


@pytest.mark.parametrize("method", ["on_the_loop", "on_its_thread"])
def test_a_ruined_context_on_any_thread_replaces_the_replica_and_each_call_that_it_ends_says_so(method):
    with cump.Actor(Engine, concurrency=2) as engine:
        call, bystander = getattr(engine.remote, method), engine.remote.stall()
        _, pid = call(0).result(PATIENCE)
        assert next(bystander) == "begun"
        assert "CUDA" in str(call(1 << 20).exception(PATIENCE))
        with pytest.raises(cump.WorkerDied, match="CUDA context") as caught:
            next(bystander)
        assert isinstance(caught.value, cump.DeviceError) and "sys.exit" not in str(caught.value)
        value, successor = call(0).result(PATIENCE)
        assert value == 1 and successor != pid
        del caught


class Initialised:
    def __init__(self):
        import torch

        torch.cuda.init()  # As importing a library can.

    def contexts(self):
        return devices_with_context()


@in_fresh_interpreter
def test_neither_a_call_nor_a_map_opens_a_context_where_cuda_is_only_initialised():
    here = Initialised()
    with cump.Actor(Initialised) as actor, cump.Pool(1) as pool:
        assert [actor.remote.contexts().result(PATIENCE) for _ in range(2)] == [[], []]
        assert list(pool.imap(abs, [-1])) == [1]
    assert here.contexts() == []


class Busy:
    def __init__(self):
        import torch

        self.cuda, self.side = torch.cuda, torch.cuda.Stream()
        self.cuda._sleep(1)
        self.cuda.synchronize()

    def launch(self):
        self.cuda._sleep(4_000_000_000)  # About two seconds.

    def is_working(self):
        return not self.cuda.current_stream().query()


class BusyAside(Busy):
    async def launch_aside(self, launched):
        with self.cuda.stream(self.side):
            self.launch()
        launched.set()
        while not self.side.query():
            await asyncio.sleep(0.01)

    async def ping(self):
        return "pong"


def test_a_replica_takes_its_next_call_while_the_gpu_finishes_the_last():
    with cump.Actor(Busy) as actor:
        _, overlapped = actor.remote.launch(), actor.remote.is_working()
        assert overlapped.result(PATIENCE)
        assert not actor.remote.is_working().result(PATIENCE)


def test_a_reply_without_tensors_does_not_wait_for_another_calls_stream():
    launched = cump.Event()
    with cump.Actor(BusyAside, concurrency=2) as actor:
        long = actor.remote.launch_aside(launched)
        assert launched.wait(PATIENCE)
        assert actor.remote.ping().result(PATIENCE) == "pong"
        assert not long.done()
