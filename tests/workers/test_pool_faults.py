"""A pool whose workers don't behave: each fault costs one task, and nothing hangs."""

import multiprocessing
import os
import signal
import threading

import numpy as np
import pytest

import cump
from tests.support.processes import PATIENCE, is_gone, run_script, wait_until
from tests.support.tensors import filled
from tests.workers import harness
from tests.workers import pool_tasks as tasks

CALLS = {
    "unpickle": lambda fault: (tasks.add, tasks.StrikesWhenUnpickled(fault)),
    "run": lambda fault: (tasks.strike, fault),
    "return": lambda fault: (tasks.return_a_trap, fault),
}
OUTCOMES = {
    "raise": (KeyError, "struck"),
    "exit": (cump.WorkerDied, "exited with code 7"),
    "SIGSEGV": (cump.WorkerDied, r"(?s)killed by SIGSEGV.*in strike"),
    "SIGKILL": (cump.WorkerDied, "killed by SIGKILL"),
}


@pytest.mark.parametrize("fault", OUTCOMES)
@pytest.mark.parametrize("stage", CALLS)
def test_a_fault_in_a_worker_fails_its_own_task_alone(stage, fault):
    function, argument = CALLS[stage](fault)
    kind, words = OUTCOMES[fault]
    with cump.Pool(1, tasks.remember, ("model", 5)) as pool:
        before, struck = pool.submit(tasks.add, 1), pool.submit(function, argument)
        after = pool.submit(tasks.recall, "model")
        with pytest.raises(kind, match=words):
            struck.result(PATIENCE)
        with pytest.raises(kind, match=words):
            pool.apply(function, (argument,))
        assert (before.result(PATIENCE), after.result(PATIENCE)) == (2, 5)


def test_what_cannot_be_pickled_or_unpickled_in_the_parent_fails_its_own_task_alone():
    with cump.Pool(1) as pool:
        going = pool.submit(tasks.add, [np.ones(3), tasks.StrikesWhenPickled("raise")])
        coming = pool.submit(tasks.StrikesWhenUnpickled, "raise")
        assert [type(future.exception(PATIENCE)) for future in (going, coming)] == [KeyError, KeyError]
        with pytest.raises(KeyError):
            pool.apply(tasks.StrikesWhenUnpickled, ("raise",))
        assert pool.apply(tasks.add, (1,)) == 2


@pytest.mark.parametrize("fault", ["exit", "SIGSEGV", "SIGKILL"])
def test_a_parent_that_dies_while_pickling_a_task_takes_its_workers_along(fault, tmp_path):
    script = f"""
        import os, cump
        from tests.workers import pool_tasks
        pool = cump.Pool(1)
        print(pool.apply(os.getpid))
        pool.submit(id, pool_tasks.StrikesWhenPickled({fault!r}))
    """
    with harness.job(script, tmp_path) as parent:
        worker = int(parent.stdout.readline())
        assert parent.wait(PATIENCE) != 0
        harness.wait_until_gone([worker])


def test_a_worker_killed_while_idle_costs_no_task_and_its_replacement_keeps_its_index():
    with cump.Pool(2) as pool:
        _, pid = pool.submit_to(1, tasks.where).result(PATIENCE)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: is_gone(pid))
        index, replacement = pool.submit_to(1, tasks.where).result(PATIENCE)
        assert index == 1 and replacement != pid


def test_a_death_names_the_task_and_spares_the_other_workers():
    started, release = cump.Queue(), cump.Event()
    with cump.Pool(2) as pool:
        spared = pool.submit_to(0, tasks.hold, cump.Queue(), release)
        doomed = pool.submit_to(1, tasks.hold, started)
        os.kill(started.get(timeout=PATIENCE), signal.SIGKILL)
        error = doomed.exception(PATIENCE)
        release.set()
    assert "task hold, worker 1" in str(error) and error.exitcode == -signal.SIGKILL
    assert spared.result(0)


def test_a_retry_sees_closures_globals_and_pipes_as_they_were_submitted():
    script = """
        import multiprocessing, os, numpy as np, cump
        def report(attempts, pipe, recall):
            attempts[0] += 1
            if attempts[0] == 1:
                release.wait()
                os._exit(1)
            pipe.send((rate, weights.tolist(), recall()))
        def main():
            global rate
            step = 1
            with cump.Pool(1, retries=1) as pool:
                future = pool.submit(report, attempts, theirs, lambda: step)
                rate = step = weights[0] = 9
                release.set()
            future.result()
        rate, weights, release, attempts = 1, np.ones(1, int), cump.Event(), cump.empty(1, int)
        attempts[0] = 0
        ours, theirs = multiprocessing.Pipe()
        main()
        print(ours.recv(), attempts)
    """
    assert run_script(script).stdout == "(1, [1], 1) [2]\n"


def test_with_retries_a_task_takes_a_subscription_and_is_unpickled_only_in_the_worker():
    news = cump.Broadcast()
    subscription = news.subscribe()
    news.put("first")
    with cump.Pool(1, retries=1) as pool:
        assert pool.apply(cump.Subscription.get, (subscription,)) == "first"
        with pytest.raises(cump.WorkerDied):
            pool.apply(tasks.add, (tasks.StrikesWhenUnpickled("exit"),))


def test_a_retry_sees_a_tensor_as_it_was_submitted(device):
    tensor, attempts = filled(1, device, 16), cump.empty(1, np.int64)
    submitted, attempts[0] = tensor.tolist(), 0
    with cump.Pool(1, retries=1) as pool:
        future = pool.submit(tasks.spoil_and_die_once, tensor, attempts)
        tensor += 1
        assert future.result(PATIENCE) == submitted


def test_retries_run_out_and_do_not_cover_exceptions():
    def count_and_strike(attempts, fault):
        attempts[0] += 1
        tasks.strike(fault)

    attempts = cump.empty(2, np.int64)
    attempts[:] = 0
    with cump.Pool(1, retries=2) as pool:
        with pytest.raises(cump.WorkerDied):
            pool.apply(count_and_strike, (attempts, "SIGKILL"))
        with pytest.raises(KeyError):
            pool.apply(count_and_strike, (attempts[1:], "raise"))
    assert attempts.tolist() == [3, 1]


def test_a_task_that_overruns_is_killed_once_and_time_spent_waiting_does_not_count():
    started = cump.Queue()
    with cump.Pool(1, tasks.remember, ("model", 5), task_timeout=2, retries=3) as pool:
        stuck, behind = pool.submit(tasks.hold, started), pool.submit(tasks.add, 1)
        with pytest.raises(TimeoutError, match="task hold ran past the task_timeout of 2 s"):
            stuck.result(PATIENCE)
        assert behind.result(PATIENCE) == 2
    assert started.qsize() == 1


def test_under_a_task_timeout_each_item_of_a_map_is_a_task_of_its_own():
    with cump.Pool(1, maxtasksperchild=4, task_timeout=PATIENCE) as pool:
        pids = pool.map(lambda _: os.getpid(), range(5))
    assert len(set(pids)) == 2


def test_a_worker_that_can_never_take_a_task_fails_the_pool():
    with cump.Pool(1, tasks.break_the_worker_loop) as pool, pytest.raises(KeyError, match="struck"):
        pool.submit(tasks.add, 1).result(PATIENCE)


def test_an_imap_whose_input_has_stalled_learns_that_the_pool_has_ended():
    inputs = cump.Queue()
    inputs.put(1)
    with cump.Pool(1) as pool:
        results = pool.imap(tasks.add, inputs)
        assert results.next(PATIENCE) == 2
        with pytest.raises(multiprocessing.TimeoutError):
            results.next(0)
    with pytest.raises(cump.Error, match="terminated"):
        results.next(PATIENCE)
    assert list(results) == []
    inputs.shutdown()
    wait_until(lambda: not any("cump-pool" in thread.name for thread in threading.enumerate()))


def test_a_pool_can_be_joined_after_ctrl_c_has_struck_while_apply_unpickled_its_result():
    with cump.Pool(1) as pool:
        with pytest.raises(KeyboardInterrupt):
            pool.apply(tasks.StrikesWhenUnpickled, ("interrupt",))
        pid = pool.apply(os.getpid)
        pool.close()
        wait_until(lambda: is_gone(pid))


def test_an_exception_that_is_false_is_still_raised():
    with cump.Pool(1) as pool, pytest.raises(tasks.NoProblems):
        pool.submit(tasks.strike, "empty").result(PATIENCE)


@pytest.mark.parametrize(("fault", "starts"), [("raise", 1), ("exit", 1), ("SIGSEGV", 3)])
def test_a_failing_initializer_fails_the_pool_and_is_not_respawned_for_ever(fault, starts):
    started = cump.Queue()
    kind, words = OUTCOMES[fault]
    with cump.Pool(1, lambda q: q.put(1) or tasks.strike(fault), (started,)) as pool:
        for attempt in (lambda: pool.apply(tasks.add, (1,)), pool.ready, lambda: pool.submit(tasks.add, 1)):
            with pytest.raises(kind, match=words):
                attempt()
    assert started.qsize() == starts


def test_an_initializer_that_fails_after_starting_a_thread_still_fails_the_pool():
    def initialize():
        threading.Thread(target=threading.Event().wait).start()
        tasks.strike("raise")

    with cump.Pool(1, initialize) as pool, pytest.raises(KeyError, match="struck"):
        pool.ready(PATIENCE)


def test_ctrl_c_raises_once_and_ends_the_workers(tmp_path):
    script = """
        import os, signal, time, cump
        def stay():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            print(os.getpid(), flush=True)
            time.sleep(3600)
        with cump.Pool(1) as pool:
            pool.apply(stay)
    """
    with harness.job(script, tmp_path) as parent:
        worker = int(parent.stdout.readline())
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.communicate(timeout=PATIENCE)[1].count("KeyboardInterrupt") == 1
        harness.wait_until_gone([worker])


@pytest.mark.gpu
@pytest.mark.parametrize("wait", [True, False])
def test_a_device_side_assert_fails_one_task_and_the_worker_is_replaced(torch, wait):
    with cump.Pool(devices=["cuda:0"]) as pool:
        first = pool.submit(os.getpid)
        poisoning = pool.submit(tasks.index_out_of_range, wait)
        after = pool.submit(lambda t: (os.getpid(), t + 1), torch.ones(2, device="cuda"))
        with pytest.raises(RuntimeError, match=r"(?i)assert"):
            poisoning.result(PATIENCE)
        pid, tensor = after.result(PATIENCE)
        assert pid != first.result() and tensor.tolist() == [2, 2]
