"""cump.spawn: its results, its exceptions, and what a failure ends."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading

import pytest

import cump
from cump._process.spawn import ProcessExitedException, ProcessRaisedException
from tests.support.processes import PATIENCE, is_gone, run_script, sleep_forever
from tests.workers.harness import receive, start_outsider, wait_until_gone
from tests.workers.test_process import crash


def test_each_rank_gets_its_index_and_device():
    queue = cump.Queue()
    assert (
        cump.spawn(lambda rank, tag: queue.put((rank, tag, cump.worker_info())), ["a"], 3, devices=["cpu", 1])
        is None
    )
    seen = [(rank, tag, info.index, info.count, info.device) for rank, tag, info in queue.get_many(3)]
    assert sorted(seen) == [(0, "a", 0, 3, "cpu"), (1, "a", 1, 3, "cuda:1"), (2, "a", 2, 3, "cpu")]


def test_without_join_a_context_follows_the_ranks():
    release = cump.Event()
    context = cump.spawn(lambda rank: release.wait(), nprocs=2, join=False)
    assert context.pids() == [process.pid for process in context.processes]
    assert context.join(timeout=0) is False
    release.set()
    while not context.join(PATIENCE):
        pass
    assert [process.exitcode for process in context.processes] == [0, 0]
    assert context.join() is True


def fail_on_rank_1(rank, fault):
    fault() if rank == 1 else sleep_forever()


def failure_of(fault):
    context = cump.spawn(fail_on_rank_1, (fault,), nprocs=2, join=False)
    with pytest.raises(cump.Error) as caught:
        context.join(PATIENCE)
    assert (caught.value.error_index, caught.value.error_pid) == (1, context.pids()[1])
    assert context.processes[0].exitcode == -signal.SIGTERM
    return caught.value


def test_an_exception_arrives_in_torchs_words(capfd):
    error = failure_of(lambda: 1 / 0)
    assert isinstance(error, ProcessRaisedException)
    assert error.msg.startswith("\n\n-- Process 1 terminated with the following error:\nTraceback")
    assert str(error).endswith("ZeroDivisionError: division by zero\n")
    assert capfd.readouterr().err == ""


def test_an_exit_code_arrives_in_torchs_words():
    error = pickle.loads(pickle.dumps(failure_of(lambda: sys.exit(4))))
    assert isinstance(error, ProcessExitedException)
    assert (str(error), error.exit_code, error.signal_name) == (
        "process 1 terminated with exit code 4",
        4,
        None,
    )


def test_a_crash_arrives_in_torchs_words_with_its_place_as_the_cause():
    error = failure_of(crash)
    assert str(error) == "process 1 terminated with signal SIGSEGV"
    assert (error.exit_code, error.signal_name) == (-signal.SIGSEGV, "SIGSEGV")
    assert "in crash" in str(error.__cause__)


@pytest.mark.usefixtures("torch")
def test_a_failure_is_torchs_exception_only_once_torch_is_imported():
    run_script(
        """
        import sys, cump

        def failure(fn):
            try:
                cump.spawn(fn)
            except cump.Error as error:
                return error

        assert type(failure(lambda rank: 1 / 0)).__name__ == "ProcessRaisedException"
        assert "torch" not in sys.modules

        import torch.multiprocessing as mp

        assert isinstance(failure(lambda rank: 1 / 0), mp.ProcessRaisedException)
        error = failure(lambda rank: sys.exit(2))
        assert isinstance(error, mp.ProcessExitedException)
        assert (error.error_index, error.exit_code) == (0, 2)
        """
    )


def grow_a_stubborn_tree(rank, pipe, everyone_is_ready):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    helper = multiprocessing.get_context("fork").Process(target=sleep_forever)
    helper.start()
    threading.Thread(target=sleep_forever).start()
    pipe.send([os.getpid(), helper.pid, start_outsider()])
    everyone_is_ready.wait()
    if rank == 0:
        raise ValueError("bad model")
    sleep_forever()


def test_an_error_ends_the_whole_tree_and_nothing_else(children):
    bystander = children.start(sleep_forever)
    ours, theirs = multiprocessing.Pipe(duplex=False)
    barrier = multiprocessing.get_context("spawn").Barrier(2)
    with ours, theirs:
        with pytest.raises(ProcessRaisedException, match="bad model"):
            cump.spawn(grow_a_stubborn_tree, (theirs, barrier), nprocs=2)
        wait_until_gone(receive(ours) + receive(ours))
    assert not is_gone(bystander.pid)


def fail_in_turn(rank, first_has_failed):
    if rank == 1:
        threading.Thread(target=lambda: (threading.main_thread().join(), first_has_failed.set())).start()
        raise ValueError("the root cause")
    first_has_failed.wait()
    raise ConnectionError("its consequence")


def test_the_first_error_is_the_one_raised():
    first_has_failed = cump.Event()
    context = cump.spawn(fail_in_turn, (first_has_failed,), nprocs=2, join=False)
    for process in context.processes:
        process.join(PATIENCE)
    with pytest.raises(ProcessRaisedException, match="the root cause"):
        context.join()


def test_a_grace_period_lets_the_other_ranks_finish():
    def run(rank, pipe):
        if rank == 0:
            pipe.send(os.getpid())
            raise ValueError
        wait_until_gone([receive(ours)])

    ours, theirs = multiprocessing.Pipe(duplex=False)
    with ours, theirs:
        context = cump.spawn(run, (theirs,), nprocs=2, join=False)
        with pytest.raises(ProcessRaisedException):
            context.join(grace_period=PATIENCE)
    assert [process.exitcode for process in context.processes] == [1, 0]


def test_ranks_that_have_started_are_ended_if_a_later_one_cannot():
    class PicklesOnce:
        def __reduce__(self):
            if multiprocessing.active_children():
                raise pickle.PicklingError("only once")
            return int, ()

    with pytest.raises(pickle.PicklingError, match="only once"):
        cump.spawn(lambda rank, _: sleep_forever(), (PicklesOnce(),), nprocs=2)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(("arguments", "error"), [((None,), TypeError), ((print, (), 0), ValueError)])
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises(error, match="must be"):
        cump.spawn(*arguments)
