"""ProducerDied reaches the readers whom a death leaves waiting, and no others."""

import ctypes
import errno
import multiprocessing
import os
import queue
import re
import signal
import struct
import types

import pytest

import cump
from tests.support.processes import (
    PATIENCE,
    Children,
    die,
    in_fresh_interpreter,
    run_python,
    sleep_forever,
    wait_until,
)
from tests.transport.common import ask, assert_plainly_empty

KILLED = -signal.SIGKILL
KERNEL_KEEPS_EXIT_STATUS = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 15)

global_queue = None


def put_and_die(q):
    q.put("last words")
    die()


def lose_a_producer(children, q, method):
    """Leave a death that the next get would report."""
    pid = children.run(put_and_die, q, method=method, exitcode=KILLED).pid
    assert q.get(timeout=PATIENCE) == "last words"
    wait_until(lambda: pid not in [entry["pid"] for entry in cump.stats()["processes"]], "its removal")


def idle(*arguments, **options):
    sleep_forever()


def idle_beside_a_global():
    idle(global_queue)


class ForkedProducer(multiprocessing.get_context("fork").Process):
    def __init__(self, q):
        super().__init__(daemon=True)
        self.q = q

    def run(self):
        idle(self.q)


def replacements(q):
    """A process for each way of giving a child a queue. None of them ever uses it."""
    fork, spawn = (multiprocessing.get_context(method).Process for method in ("fork", "spawn"))
    return {
        "forked, by argument": fork(target=idle, args=(q,)),
        "forked, by keyword": fork(target=idle, kwargs={"output": q}),
        "forked, in containers": fork(target=idle, args=({"outputs": [types.SimpleNamespace(q=q)]},)),
        "forked, in a closure": fork(target=lambda: idle(q)),
        "forked, in a global": fork(target=idle_beside_a_global),
        "forked, in the process object": ForkedProducer(q),
        "spawned": spawn(target=idle, args=([q],)),
        "cump's": cump.Process(target=idle, args=(q,)),
    }


@in_fresh_interpreter
def test_a_replacement_counts_from_its_start_however_it_was_given_the_queue_and_so_does_its_death():
    global global_queue
    q = global_queue = cump.Queue()
    with Children() as children:
        for way, replacement in replacements(q).items():
            lose_a_producer(children, q, "fork")
            replacement.daemon = True
            replacement.start()
            with pytest.raises(queue.Empty) as caught:
                q.get_nowait()
            assert caught.type is queue.Empty, way
            assert_plainly_empty(q)
            replacement.kill()
            replacement.join()
            with pytest.raises(cump.ProducerDied):
                q.get(timeout=10)


def report_and_idle(pipe, q):
    pipe.send(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
    sleep_forever()


@pytest.mark.parametrize("is_killed", [False, True])
@in_fresh_interpreter
def test_a_fork_that_never_called_cump_and_is_reaped_before_the_keeper_looks_is_judged_alike(is_killed):
    q, keeper = cump.Queue(), cump.stats()["keeper_pid"]
    with Children() as children:
        process, pipe = children.converse(report_and_idle, q, method="fork")
        assert pipe.recv() == signal.pthread_sigmask(signal.SIG_BLOCK, ()) == set()
        pid = process.pid
        os.kill(keeper, signal.SIGSTOP)
        process.kill() if is_killed else process.terminate()
        process.join(PATIENCE)
        os.kill(keeper, signal.SIGCONT)
    if is_killed:
        with pytest.raises(cump.ProducerDied, match=f"pid {pid}"):
            q.get(timeout=10)
    elif KERNEL_KEEPS_EXIT_STATUS:
        assert_plainly_empty(q)


@in_fresh_interpreter
def test_a_fork_that_is_killed_as_it_starts_is_reported():
    with Children() as children:
        for _ in range(30):
            q = cump.Queue()
            process = children.start(idle, q, method="fork")
            process.kill()
            process.join(PATIENCE)
            with pytest.raises(cump.ProducerDied):
                q.get(timeout=10)


def refuse_forks():
    """For this thread, as a limit on processes does for anyone but root."""
    clone = {"x86_64": 56, "aarch64": 220}[os.uname().machine]
    load_number, jump_if_equal, answer, fail, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, clone), (answer, 0, 0, fail | errno.EAGAIN)]
    code = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", *s) for s in [*steps, (answer, 0, 0, allow)])
    )
    no_new_privileges, set_filter = (38, 1, 0), (22, 2, struct.pack("HP", 4, ctypes.addressof(code)))
    for arguments in (no_new_privileges, set_filter):
        assert ctypes.CDLL(None).prctl(*arguments, 0, 0) == 0


@in_fresh_interpreter
def test_a_fork_that_fails_is_no_failed_producer():
    q = cump.Queue()
    refuse_forks()
    with pytest.raises(BlockingIOError):
        multiprocessing.get_context("fork").Process(target=idle, args=(q,)).start()
    assert_plainly_empty(q)


def test_a_fork_hook_that_blocks_signals_for_a_moment_leaves_none_blocked_in_the_child():
    program = """if True:
        import functools, multiprocessing, os, signal
        block, unblock = (
            functools.partial(signal.pthread_sigmask, how, {signal.SIGINT, signal.SIGTERM})
            for how in (signal.SIG_BLOCK, signal.SIG_UNBLOCK)
        )
        os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)
        import cump
        q = cump.Queue()
        report = lambda: q.put(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
        multiprocessing.get_context("fork").Process(target=report).start()
        print(q.get())
    """
    assert run_python("-c", program).stdout == "set()\n"


def put_one(q):
    q.put("replaced")


def test_a_death_is_not_reported_after_its_replacement_has_finished(children):
    q = cump.Queue()
    lose_a_producer(children, q, "spawn")
    children.run(put_one, q)
    assert q.get(timeout=PATIENCE) == "replaced"
    assert_plainly_empty(q)


@in_fresh_interpreter
def test_a_forked_child_that_was_not_given_the_queue_does_not_hide_a_death():
    q = cump.Queue()
    with Children() as children:
        lose_a_producer(children, q, "fork")
        children.start(sleep_forever, method="fork")
        with pytest.raises(cump.ProducerDied):
            q.get(timeout=10)


def report_gets(pipe, q):
    for timeout in iter(pipe.recv, None):
        try:
            pipe.send(q.get(timeout=timeout))
        except queue.Empty as error:
            pipe.send(error)


def replica(pipe, q, fate):
    if fate == "puts":
        q.put("one message")
    if fate == "raises":
        raise SystemExit(3)
    if fate != "serves":
        die()
    report_gets(pipe, q)


def start_by_cump(target, *args):
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        process = cump.Process(target=target, args=(theirs, *args), daemon=True)
        process.start()
    return process, ours


def check_that_only_strangers_hear_of_a_failed_replica(start, fate):
    q = cump.Queue()
    (fellow, to_fellow), (stranger, to_stranger) = start(replica, q, "serves"), start(report_gets, q)
    assert [type(ask(pipe, 0)) for pipe in (to_fellow, to_stranger)] == [queue.Empty] * 2
    start(replica, q, fate)[0].join(PATIENCE)
    with pytest.raises(cump.ProducerDied, match=r"was given .* before it put"):
        q.get(timeout=10)
    assert type(ask(to_stranger, 10)) is cump.ProducerDied
    assert type(ask(to_fellow, 0.3)) is queue.Empty
    for process, pipe in ((fellow, to_fellow), (stranger, to_stranger)):
        pipe.send(None)
        process.join(PATIENCE)


@pytest.mark.parametrize("fate", ["raises", "is killed"])
def test_a_replica_that_fails_before_it_uses_the_queue_is_reported_only_to_other_kinds_of_reader(fate):
    check_that_only_strangers_hear_of_a_failed_replica(start_by_cump, fate)


@pytest.mark.parametrize("method", ["spawn", "fork"])
@in_fresh_interpreter
def test_the_standard_librarys_processes_are_replicas_too(method):
    with Children() as children:
        check_that_only_strangers_hear_of_a_failed_replica(
            lambda *arguments: children.converse(*arguments, method=method), "is killed"
        )


def test_a_replica_that_has_put_is_reported_to_its_fellows(children):
    q = cump.Queue()
    _, pipe = children.converse(replica, q, "serves")
    assert type(ask(pipe, 0)) is queue.Empty
    children.run(replica, None, q, "puts", exitcode=KILLED)
    assert ask(pipe, PATIENCE) == "one message"
    error = ask(pipe, 10)
    assert type(error) is cump.ProducerDied and "before it put" not in str(error)
