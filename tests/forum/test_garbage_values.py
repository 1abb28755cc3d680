"""A worker adds 1 to a scalar ten times and puts each result; the parent reads ten.

The original report, in which the reader got freed memory, was fixed in torch in 2019. Its kin remain: an
update in place, a worker that exits first, and a side stream.
"""

import pytest

import cump
from tests.support.gpu import stall_stream
from tests.support.processes import PATIENCE, Children, in_fresh_interpreter

torch = pytest.importorskip("torch")

ONE_TO_TEN = list(range(1, 11))


def count_with_new_tensors(q, device):
    value = torch.zeros((), device=device)
    for _ in range(10):
        value = value + 1
        q.put(value)


def count_in_place(q, device):
    value = torch.zeros((), device=device)
    for _ in range(10):
        value += 1
        q.put(value)


def count_on_a_side_stream(q, device):
    results = [torch.ones((), device=device).add_(-1) for _ in range(10)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall_stream(6)
        for number, result in enumerate(results, 1):
            q.put(result.add_(number))


def count_and_stay(pipe, count, q, device):
    """torch needs the worker alive for as long as the parent reads."""
    count(q, device)
    pipe.send("counted")
    pipe.recv()


def read_ten(q):
    tensors = [q.get() for _ in range(10)]
    return [tensor.item() for tensor in tensors]


def torch_queue():
    return torch.multiprocessing.get_context("spawn").Queue()


def read_ten_with_torch(children, count, q, device):
    torch.zeros((), device=device).item()
    _, pipe = children.converse(count_and_stay, count, q, device)
    pipe.recv()
    return read_ten(q)


@pytest.mark.gpu
def test_torch_no_longer_has_the_original_fault(children):
    assert read_ten_with_torch(children, count_with_new_tensors, torch_queue(), "cuda") == ONE_TO_TEN


def test_torch_gives_the_last_value_every_time_after_updates_in_place(children, device):
    # torch's Queue does the same, but its feeder thread also moves the storage while += is writing to it.
    q = torch.multiprocessing.get_context("spawn").SimpleQueue()
    assert read_ten_with_torch(children, count_in_place, q, device) == [10] * 10


@pytest.mark.gpu
def test_torch_gives_stale_zeros_from_a_side_stream(children):
    assert 0 in read_ten_with_torch(children, count_on_a_side_stream, torch_queue(), "cuda")


@in_fresh_interpreter
def test_torch_fails_if_the_worker_exits_first(device):
    q = torch_queue()
    with Children() as children:
        children.start(count_with_new_tensors, q, device).join(PATIENCE)
    with pytest.raises(OSError if device == "cpu" else RuntimeError):
        read_ten(q)


@pytest.mark.parametrize(
    ("count", "device", "worker"),
    [
        (count_with_new_tensors, "cpu", "exited"),
        (count_in_place, "cpu", "running"),
        *(
            pytest.param(count, "cuda", worker, marks=pytest.mark.gpu)
            for count in (count_with_new_tensors, count_in_place, count_on_a_side_stream)
            for worker in ("running", "exited")
        ),
    ],
)
def test_cump_gives_one_to_ten_in_every_form(children, count, device, worker):
    q = cump.Queue()
    process = children.start(count, q, device)
    if worker == "exited":
        children.join(process)
    assert read_ten(q) == ONE_TO_TEN
    children.join(process)
