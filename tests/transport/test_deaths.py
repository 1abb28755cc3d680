"""A death costs only that process's own work, and leaves nothing behind."""

import contextlib
import os
import queue
import signal
import time

import psutil
import pytest

import cump
from tests.support.processes import (
    PATIENCE,
    Children,
    die,
    in_fresh_interpreter,
    is_gone,
    run_function,
    sleep_forever,
    wait_until,
)
from tests.support.tensors import MIB, filled, finish_work, value_of
from tests.transport.common import (
    ask,
    assert_plainly_empty,
    blocked,
    get_values,
    hold_one,
    in_thread,
    put_and_idle,
    put_values,
    round_trip,
)

KILLED = -signal.SIGKILL


def put_and_die(q, values, device):
    put_values(q, values, device)
    finish_work(device)
    die()


def test_a_killed_senders_messages_arrive_and_then_its_death_is_reported_once(children, device):
    q = cump.Queue()
    children.run(put_and_die, q, [1, 2], device, exitcode=KILLED)
    assert get_values(q, 2) == [1, 2]
    with pytest.raises(cump.ProducerDied, match="killed"):
        q.get(timeout=PATIENCE)
    assert_plainly_empty(q)
    assert q.dropped == 0


def test_a_blocked_reader_learns_of_the_last_producers_death_and_a_new_one_can_start(children):
    q = cump.Queue()
    sender, _ = children.converse(put_and_idle, q, [1])
    assert get_values(q, 1) == [1]
    reader = blocked(q.get)
    children.kill(sender)
    assert isinstance(reader.exception(PATIENCE), cump.ProducerDied)
    children.run(put_values, q, [2])
    assert get_values(q, 1) == [2]


def test_a_child_killed_before_its_first_put_counts_as_a_producer(children):
    q = cump.Queue()
    children.run(put_and_die, q, [], "cpu", exitcode=KILLED)
    with pytest.raises(cump.ProducerDied):
        q.get(timeout=PATIENCE)


def put_and_wait(pipe, q):
    put_values(q, [1])
    pipe.recv()


def test_a_death_is_not_reported_until_no_producer_is_left(children):
    q = cump.Queue()
    survivor, pipe = children.converse(put_and_wait, q)
    children.run(put_and_die, q, [1], "cpu", exitcode=KILLED)
    assert get_values(q, 2) == [1, 1]
    assert_plainly_empty(q)
    pipe.send("exit")
    children.join(survivor)
    with pytest.raises(cump.ProducerDied):
        q.get(timeout=PATIENCE)


def report_each_get(pipe, q):
    for timeout in iter(pipe.recv, None):
        try:
            q.get(timeout=timeout)
        except queue.Empty as error:
            pipe.send(type(error).__name__)


def test_each_reader_is_told_of_a_death_once(children):
    q = cump.Queue()
    pipes = [children.converse(report_each_get, q)[1] for _ in range(2)]
    assert [ask(pipe, 0) for pipe in pipes] == ["Empty"] * 2
    children.run(put_and_die, q, [], "cpu", exitcode=KILLED)
    assert [ask(pipe, PATIENCE) for pipe in pipes] == ["ProducerDied"] * 2
    assert [ask(pipe, 0) for pipe in pipes] == ["Empty"] * 2


def test_a_normal_exit_and_a_killed_reader_are_not_producer_deaths(children):
    q = cump.Queue()
    children.run(put_values, q, [1])
    reader, pipe = children.converse(hold_one, q)
    assert pipe.recv() == 1
    children.kill(reader)
    assert_plainly_empty(q)


def put_and_fail(q):
    put_values(q, [1])
    raise SystemExit(3)


def test_a_cump_process_that_fails_counts_as_a_death():
    q = cump.Queue()
    sender = cump.Process(target=put_and_fail, args=(q,))
    sender.start()
    sender.join(PATIENCE)
    assert get_values(q, 1) == [1]
    with pytest.raises(cump.ProducerDied):
        q.get(timeout=PATIENCE)


def put_and_sleep(q):
    put_values(q, [1])
    sleep_forever()


def test_a_deliberate_terminate_does_not_count_as_a_death():
    q = cump.Queue()
    sender = cump.Process(target=put_and_sleep, args=(q,), daemon=True)
    sender.start()
    assert get_values(q, 1) == [1]
    sender.terminate()
    sender.join(PATIENCE)
    assert_plainly_empty(q)


def test_a_killed_readers_memory_comes_back(children, device, usage):
    q = cump.Queue()
    put_values(q, [1], device, MIB)
    reader, pipe = children.converse(hold_one, q)
    assert pipe.recv() == 1
    assert usage.used(device) >= MIB
    children.kill(reader)
    usage.wait_until_released()


def wait_in(pipe, q, method, *arguments):
    blocked(getattr(q, method), *arguments)
    pipe.send("blocked")
    sleep_forever()


def test_processes_killed_while_blocked_take_no_message_and_no_room(children):
    empty, full = cump.Queue(1), cump.Queue(1)
    put_values(full, [1])
    waiters = children.converse(wait_in, empty, "get"), children.converse(wait_in, full, "put", "never sent")
    for waiter, pipe in waiters:
        pipe.recv()
        children.kill(waiter)
    assert get_values(full, 1) == [1]
    for q in (empty, full):
        put_values(q, [2])
        assert get_values(q, 1) == [2]


def churn(pipe, q):
    pipe.send("running")
    while True:
        with contextlib.suppress(queue.Full, queue.Empty):
            q.put_nowait(None)
            q.get_nowait()


def test_a_stopped_process_never_defeats_anothers_timeout(children):
    """Of many stops at arbitrary instants, some land inside the lock."""
    q, idle = cump.Queue(4), cump.Queue()
    child, pipe = children.converse(churn, q)
    pipe.recv()
    process = psutil.Process(child.pid)
    calls = [
        lambda: idle.get(timeout=0.001),
        lambda: q.put(filled(1, "cpu"), timeout=0.001),
        q.get_nowait,
    ]
    for call in calls * 12:
        process.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "the child to stop")
        error = in_thread(call).exception(10)
        assert error is None or isinstance(error, queue.Empty | queue.Full)
        process.resume()
        time.sleep(0.001)
    assert child.is_alive()


def report_domain_error(pipe, q):
    reader = blocked(q.get)
    pipe.send("blocked")
    pipe.send(type(reader.exception(PATIENCE)))


@in_fresh_interpreter
def test_a_killed_keeper_fails_every_waiter_and_held_tensors_stay_valid(device):
    held = round_trip(filled(1, device, MIB))
    empty, full = cump.Queue(), cump.Queue(1)
    full.put(None)
    with Children() as children:
        child, pipe = children.converse(report_domain_error, empty)
        pipe.recv()
        waiters = [blocked(empty.get), blocked(full.put, None), blocked(cump.Event().wait)]
        os.kill(cump.stats()["keeper_pid"], signal.SIGKILL)
        assert [type(waiter.exception(PATIENCE)) for waiter in waiters] == [cump.DomainError] * 3
        assert pipe.recv() is cump.DomainError
        children.join(child)
    with pytest.raises(cump.DomainError, match="keeper"):
        empty.get()
    assert value_of(held) == 1


def run_a_job(ending):
    q = cump.Queue()
    put_values(q, [1, 2], "cpu", MIB)
    held = q.get()
    print(cump.stats()["keeper_pid"], value_of(held), flush=True)
    if ending == "killed" and os.fork():
        os.killpg(os.getpid(), signal.SIGKILL)
    elif ending == "killed":
        sleep_forever()


@pytest.mark.parametrize(("ending", "returncode"), [("exits", 0), ("killed", KILLED)])
def test_a_job_leaves_no_keeper_and_no_file(tmp_path, ending, returncode):
    folders = dict.fromkeys(["TMPDIR", "XDG_RUNTIME_DIR"], str(tmp_path))
    job = run_function(run_a_job, ending, env=folders, check=False)
    assert job.returncode == returncode, job.stderr
    wait_until(lambda: is_gone(int(job.stdout.split()[0])), "the keeper to exit")
    assert list(tmp_path.iterdir()) == []


def test_the_keeper_stands_apart_from_the_job():
    keeper = psutil.Process(cump.stats()["keeper_pid"])
    assert keeper.name() == "cump-keeper"
    assert os.getpgid(keeper.pid) != os.getpgid(0)
    assert not [area.path for area in keeper.memory_maps() if "libcuda" in area.path or "numpy" in area.path]
