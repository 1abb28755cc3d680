"""What the queues add to torch's, and ProcessPoolExecutor on top of them."""

import gc
import os
import queue
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import wait

import numpy as np
import pytest

import cump
import cump.multiprocessing as mp
from tests.support.leaks import descriptors
from tests.support.processes import PATIENCE, die, in_fresh_interpreter, sleep_forever, wait_until
from tests.support.tensors import MIB, finish_work, value_of
from tests.support.usage import Usage


def forward_and_hold(pipe, inbox, outbox):
    tensor = inbox.get(timeout=PATIENCE)
    outbox.put(tensor[1:])
    outbox.join_thread()
    pipe.send("forwarded")
    sleep_forever()


def test_a_received_tensor_can_be_sent_on_and_a_killed_readers_memory_returns(children, torch, device):
    usage = Usage()

    def taken():
        """A CUDA tensor is lent where it is, in torch's own memory."""
        return torch.cuda.memory_allocated() if device == "cuda" else usage.used("cpu")

    gc.collect()  # An earlier test's tensors would count.
    before = taken()
    there, back = mp.Queue(), mp.Queue()
    tensor = torch.zeros(MIB, device=device)
    there.put(tensor)
    reader, pipe = children.converse(forward_and_hold, there, back)
    pipe.recv()
    tail = back.get(timeout=PATIENCE)
    tail.fill_(4)
    finish_work(device)
    assert (tensor[0].item(), value_of(tensor[1:])) == (0, 4)
    del tensor, tail
    assert taken() >= before + 4 * MIB
    children.kill(reader)
    wait_until(lambda: taken() < before + MIB, "the tensor's release", 20)


def test_neither_sender_nor_reader_keeps_a_descriptor_for_each_tensor(torch):
    q = mp.Queue()
    before = len(descriptors())
    sent = [torch.full((4,), number) for number in range(500)]
    for tensor in sent:
        q.put(tensor)
    received = [q.get() for _ in sent]
    assert len(descriptors()) < before + 10
    assert [value_of(tensor) for tensor in received] == list(range(500))


@pytest.mark.parametrize("kind", ["Tensor", "Parameter"])
def test_a_tensors_plain_attributes_travel_and_the_others_are_left_behind(torch, device, kind):
    q, bystander = mp.Queue(), torch.nn.Linear(2, 2)
    tensor = torch.ones(2, device=device)
    tensor = torch.nn.Parameter(tensor) if kind == "Parameter" else tensor
    plain = {"label": "cat", "shard": {"dim": 0, "sizes": (1, 1)}}
    others = {
        "lock": threading.Lock(),
        "hook": lambda: None,
        "generator": (number for number in range(2)),
        "itself": tensor,
        "nested": {"scales": [bystander.weight]},
        "storage": bystander.bias.untyped_storage(),
        "owner": bystander,
        "non_leaf": bystander.bias * 2,
    }
    vars(tensor).update(plain | others)
    q.put([tensor])
    (got,) = q.get(timeout=PATIENCE)
    got.data += 1
    assert (type(got), vars(got), value_of(tensor.data)) == (type(tensor), plain, 2)
    assert vars(tensor).keys() == (plain | others).keys()
    assert not any(parameter.is_shared() for parameter in bystander.parameters())


def test_a_subscription_in_a_tensors_attribute_is_never_lost(torch):
    q, broadcast, tensor = mp.Queue(), cump.Broadcast(), torch.ones(2)
    tensor.updates = broadcast.subscribe()
    q.put(tensor)
    got = q.get(timeout=PATIENCE)
    broadcast.put(1)
    assert getattr(got, "updates", tensor.updates).get_nowait() == 1


def add_one_and_list_attributes(tensor):
    return sorted(vars(tensor.add_(1)))


def check_attributes(tensor):
    assert add_one_and_list_attributes(tensor) == ["label"]


def test_a_tensors_attributes_stop_neither_a_process_nor_a_task(torch):
    tensor = torch.zeros(2)
    tensor.label, tensor.lock, tensor.companion = "cat", threading.Lock(), torch.zeros(2)
    worker = mp.Process(target=check_attributes, args=(tensor,))
    worker.start()
    with mp.Pool(1) as pool:
        worker.join(PATIENCE)
        assert pool.apply(add_one_and_list_attributes, (tensor,)) == ["label"]
    assert (worker.exitcode, value_of(tensor), tensor.companion.is_shared()) == (0, 2, False)
    worker.close()


def test_all_views_of_one_storage_in_a_message_arrive_on_one_storage(torch, device):
    q, base = mp.Queue(), torch.zeros(4, 4, device=device)
    q.put([base, base.detach(), base[1], base.t(), base.view(torch.int32), torch.nn.Parameter(base[2:])])
    got = q.get(timeout=PATIENCE)
    assert len({tensor.untyped_storage()._cdata for tensor in got}) == 1
    assert [tensor.storage_offset() for tensor in got] == [0, 0, 4, 0, 0, 8]


def test_a_tensor_that_was_put_is_shared_to_torch_and_still_a_snapshot_in_cumps_own_queue(torch):
    torchs, cumps, tensor = mp.Queue(), cump.Queue(), torch.zeros(4)
    torchs.put(tensor)
    cumps.put(tensor)
    tensor += 1
    assert tensor.is_shared() and not cump.is_shared(tensor)
    assert (value_of(cumps.get()), value_of(torchs.get())) == (0, 1)


def test_an_array_from_cump_empty_stays_shared_in_queues_tasks_and_results():
    q, shared = mp.Queue(), cump.empty(4, np.int64)
    shared[:] = 0
    q.put_many([shared[1:], np.lib.stride_tricks.as_strided(shared)])
    with mp.Pool(1) as pool:
        views = [q.get(), q.get(), pool.apply(np.flip, (shared,))]
    shared[:] = 7
    assert [value_of(view) for view in views] == [7, 7, 7]


def test_an_array_over_a_shared_arrays_buffer_stays_shared():
    shared, q = cump.empty(2, np.int32), mp.Queue()
    q.put(np.asarray(memoryview(shared)))
    shared[:] = 7
    assert value_of(q.get_nowait()) == 7


def test_a_worker_with_no_gpu_gets_a_copy_of_a_shared_tensors_array(torch):
    tensor = cump.share_(torch.zeros(2))
    worker = mp.Process(target=np.ndarray.fill, args=(tensor.numpy(), 7), device="cpu")
    worker.start()
    worker.join(PATIENCE)
    assert (worker.exitcode, value_of(tensor)) == (0, 0)
    worker.close()


def fill_from_a_rank(rank, array):
    array.fill(7)


def spawn_a_rank(tensor):
    mp.spawn(fill_from_a_rank, (tensor.numpy(),))


def test_a_rank_that_inherits_no_gpu_gets_a_copy_of_a_shared_tensors_array(torch):
    tensor = cump.share_(torch.zeros(2))
    worker = mp.Process(target=spawn_a_rank, args=(tensor,), device="cpu")
    worker.start()
    worker.join(PATIENCE)
    assert (worker.exitcode, value_of(tensor)) == (0, 0)
    worker.close()


def put_and_die(q):
    q.put("last words")
    die()


def test_a_killed_producer_leaves_its_messages_and_then_a_plain_timeout(children):
    q = mp.Queue()
    children.run(put_and_die, q, exitcode=-9)
    assert q.get(timeout=PATIENCE) == "last words"
    with pytest.raises(queue.Empty) as caught:
        q.get(timeout=0.3)
    assert caught.type is queue.Empty


def finish_one(q):
    q.get()
    q.close()
    q.task_done()


def test_a_closed_joinable_queue_still_counts_its_tasks(children):
    q = mp.JoinableQueue()
    q.put("work")
    worker = children.start(finish_one, q)
    q.close()
    q.join()
    children.join(worker)
    with pytest.raises(ValueError, match="called too many times"):
        q.task_done()


def test_a_simple_queue_travels_in_a_message():
    carrier, q = mp.Queue(), mp.SimpleQueue()
    carrier.put(q)
    carrier.get().put("hello")
    assert q.get() == "hello"


def test_a_closed_simple_queue_raises_what_a_closed_pipe_does():
    q = mp.SimpleQueue()
    q.close()
    for call in (q.get, q.empty, lambda: q.put(1)):
        with pytest.raises(OSError, match="handle is closed"):
            call()


def test_the_executors_descriptor_is_readable_exactly_from_a_put_until_its_message_is_read():
    q = mp.SimpleQueue()
    for number in range(2):
        q.put(number)
    for number in range(2):
        assert wait([q._reader], 0)
        assert q._reader.recv() == number
    assert not wait([q._reader], 0)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="max_tasks_per_child is new in Python 3.11")
@in_fresh_interpreter
def test_an_executor_does_not_take_a_retiring_worker_for_a_crash():
    with ProcessPoolExecutor(1, mp.get_context(), max_tasks_per_child=1) as executor:
        assert len({executor.submit(os.getpid).result(PATIENCE) for _ in range(3)}) == 3


@pytest.mark.parametrize("method", ["spawn", "fork"])
@in_fresh_interpreter
def test_an_executor_reports_a_killed_worker(method):
    with ProcessPoolExecutor(2, mp.get_context(method)) as executor:
        assert list(executor.map(abs, range(0, -200, -1))) == list(range(200))
        assert isinstance(executor.submit(die).exception(PATIENCE), BrokenProcessPool)


def count_storages(q, messages):
    tensors = [tensor for _ in range(messages) for tensor in q.get(timeout=PATIENCE)]
    assert len({tensor.untyped_storage()._cdata for tensor in tensors}) == 1


def test_a_host_tensor_has_one_storage_in_each_process_however_many_messages_bring_it(torch, children):
    q, base = mp.Queue(), torch.arange(6)
    messages = [[base[1:]], [base], [base[::2], base], [base, base[2:]]]
    for message in messages:
        q.put(message)
    children.run(count_storages, q, len(messages))
    for sent in (base, base[1:]):
        q.put(sent)
        assert q.get().is_set_to(sent)


def test_a_storage_that_has_ended_is_not_mistaken_for_the_next_at_its_address(torch):
    q = mp.Queue()
    for number in range(300):
        q.put(torch.full((1 + number % 200,), number))
        assert q.get().unique().tolist() == [number]
