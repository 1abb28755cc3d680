"""Memory that is easy to let go of too early, and messages that are easy to lose."""

import os
import time

import numpy as np
import pytest

import cump
from tests.support.gpu import stall_stream
from tests.support.processes import (
    PATIENCE,
    Children,
    die,
    in_fresh_interpreter,
    is_gone,
    run_function,
    run_script,
    wait_until,
)
from tests.support.tensors import MIB, filled, finish_work, value_of
from tests.transport.common import blocked, get_values, put_values


def test_sharing_a_tensor_does_not_free_what_a_waiting_put_is_to_copy(torch):
    q = cump.Queue(1)
    q.put(None)
    tensor = torch.full((1000,), 7.0)
    sender = blocked(q.put, tensor)
    cump.share_(tensor)
    overwriters = [torch.full((1000,), -1.0) for _ in range(64)]
    q.get()
    sender.result(PATIENCE)
    assert (value_of(q.get()), value_of(overwriters[0])) == (7, -1)


class NeedsTooMuch:
    def __reduce__(self):
        return cump.empty, (2**60, np.uint8)


def test_running_out_of_memory_while_unpickling_does_not_skip_to_the_next_message():
    q = cump.Queue()
    q.put_many([NeedsTooMuch(), 2])
    with pytest.raises(cump.OutOfMemoryError):
        q.get()
    assert q.get_nowait() == 2


def test_a_forked_subscriber_that_dies_before_reading_holds_nobody_up(children):
    broadcast = cump.Broadcast(1)
    subscription = broadcast.subscribe()
    children.run(lambda _: die(), subscription, method="fork", exitcode=-9)
    broadcast.put_many(range(3), timeout=PATIENCE)
    assert broadcast.qsize() == 0


@in_fresh_interpreter
def test_a_forked_child_that_closes_its_descriptors_keeps_what_it_inherited():
    q = cump.Queue()
    q.put(np.full(1000, 7))
    array = q.get()
    from_child, to_parent = os.pipe()
    from_parent, to_child = os.pipe()
    if (child := os.fork()) == 0:
        os.dup2(from_parent, 0)
        os.dup2(to_parent, 1)
        os.closerange(3, 1024)
        os.write(1, b".")
        os.read(0, 1)
        os._exit(int(array[0]) & 0xFF)
    os.read(from_child, 1)
    del array
    cump.empty_cache()  # A round trip, after which the keeper has seen the child's socket close.
    q.put_many(np.full(1000, -1) for _ in range(8))
    os.write(to_child, b".")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def put_by_name(value, ending):
    put_values(cump.Queue(name="results"), [value], "cpu", MIB)
    if ending == "is killed":
        die()


@pytest.mark.parametrize(("method", "ending"), [("spawn", "is killed"), ("fork", "exits")])
@in_fresh_interpreter
def test_a_named_queue_keeps_its_messages_between_members_that_never_meet(method, ending):
    with Children() as children:
        for value in (1, 2):
            children.run(put_by_name, value, ending, method=method, exitcode=0 if ending == "exits" else -9)
            time.sleep(0.3)  # Time for the domain to end, if it would.
    assert get_values(cump.Queue(name="results"), 2) == [1, 2]


def report_keeper_and_put_by_name():
    print(cump.stats()["keeper_pid"], flush=True)
    put_by_name(1, "exits")


def leave_a_childs_message_unread():
    with Children() as children:
        children.run(report_keeper_and_put_by_name, method="fork")


def test_an_unread_named_queue_does_not_keep_the_keeper_after_the_job():
    keeper = int(run_function(leave_a_childs_message_unread).stdout)
    wait_until(lambda: is_gone(keeper), "the keeper to exit")


@pytest.mark.gpu
def test_a_host_tensor_in_pinned_memory_outlasts_a_non_blocking_upload(torch):
    weights, rollouts = cump.Queue(device="cpu"), cump.Queue()
    weights.put(filled(0, "cuda", MIB))
    weights.get(timeout=PATIENCE)
    rollouts.put(torch.full((MIB // 4,), 7.0))
    target = torch.zeros(MIB // 4, device="cuda")
    stall_stream()
    target.copy_(rollouts.get(), non_blocking=True)
    rollouts.put_many(torch.full((MIB // 4,), -1.0) for _ in range(16))
    assert value_of(target) == 7


@pytest.mark.gpu
def test_a_source_with_gaps_is_kept_until_its_stream_has_copied_it(torch):
    q = cump.Queue()
    put_values(q, [0], "cuda")
    tensor, side = filled(7, "cuda", MIB), torch.cuda.Stream()
    with torch.cuda.stream(side):
        tensor[::2].clone()
        finish_work("cuda")
        stall_stream()
        q.put(tensor[::2])
    del tensor
    overwriters = [filled(-1, "cuda", MIB) for _ in range(8)]
    assert (get_values(q, 2), value_of(overwriters[0])) == ([0, 7], -1)


@pytest.mark.gpu
@pytest.mark.parametrize("obstacle", ["a view", "a borrower"])
def test_a_cuda_tensor_is_shared_without_leaving_its_other_users_behind(torch, obstacle):
    q = cump.Queue()
    tensor = torch.zeros(6, device="cuda")
    if obstacle == "a borrower":
        q.put(tensor, share=True)
    other = q.get(timeout=PATIENCE) if obstacle == "a borrower" else tensor.view(2, 3)
    q.put(cump.share_(tensor))
    q.get(timeout=PATIENCE).add_(1)
    assert cump.is_shared(tensor) and (value_of(tensor), value_of(other)) == (1, 1)


@pytest.mark.gpu
def test_a_script_that_ends_before_its_worker_starts_still_shares_its_tensor():
    script = """
        import torch, cump
        def train(first, second):
            first.get().add_(1)
            torch.cuda.synchronize()
            print(second.item())
        if __name__ == "__main__":
            tensor, q = torch.zeros((), device="cuda"), cump.Queue(share=True)
            q.put(tensor)
            cump.Process(target=train, args=(q, tensor)).start()
    """
    assert run_script(script).stdout == "1.0\n"
