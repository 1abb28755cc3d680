"""The module's names, its start methods, and spawn."""

import multiprocessing
import multiprocessing.pool
import os
import pickle
import time
import types
import unittest
import warnings
from unittest import mock

import pytest

import cump
import cump.multiprocessing as mp
from tests.support.processes import (
    PATIENCE,
    in_fresh_interpreter,
    is_gone,
    run_script,
    sleep_forever,
    wait_until,
)

METHODS = ["spawn", "fork", "forkserver"]

inherited = False


def in_child(context, function):
    q = context.SimpleQueue()
    process = context.Process(target=put_result, args=(q, function))
    process.start()
    process.join(PATIENCE)
    assert process.exitcode == 0
    return q.get()


def put_result(q, function):
    q.put(function())


def describe():
    return mp.get_start_method(), inherited


def test_every_public_name_of_torchs_module_is_there(torch):
    theirs = vars(torch.multiprocessing)
    names = {name for name in theirs if not isinstance(theirs[name], types.ModuleType) and name[0] != "_"}
    assert [name for name in [*names, "reductions"] if not hasattr(mp, name)] == []
    assert set(torch.multiprocessing.__all__) <= set(mp.__all__) <= set(vars(mp))


def test_it_works_where_torch_is_not_installed():
    result = run_script("""
        import sys
        sys.modules["torch"] = None
        from cump.multiprocessing import *

        if __name__ == "__main__":
            set_sharing_strategy("file_system")
            with Pool(1) as pool:
                print(pool.apply(abs, (-1,)), get_sharing_strategy())
    """)
    assert (result.stdout, result.stderr) == ("1 file_system\n", "")


@pytest.mark.usefixtures("torch")
@in_fresh_interpreter
def test_the_sharing_strategy_is_torchs_even_if_it_is_set_before_torch_is_imported():
    mp.set_sharing_strategy("file_system")
    import torch

    assert torch.multiprocessing.get_sharing_strategy() == "file_system"
    torch.multiprocessing.set_sharing_strategy("file_descriptor")
    assert mp.get_sharing_strategy() == "file_descriptor"
    assert mp.get_all_sharing_strategies() == torch.multiprocessing.get_all_sharing_strategies()
    with pytest.raises(AssertionError, match="invalid sharing strategy 'pipe'"):
        mp.set_sharing_strategy("pipe")


@in_fresh_interpreter
def test_spawn_is_the_default_even_after_the_standard_library_has_settled_on_its_own():
    global inherited
    inherited = True
    multiprocessing.RLock()
    assert mp.get_start_method(allow_none=True) is None
    assert in_child(mp, describe) == ("spawn", False)


@in_fresh_interpreter
def test_an_explicit_fork_is_honoured_once_and_reaches_the_standard_library():
    global inherited
    inherited = True
    mp.set_start_method("fork")
    assert in_child(mp, describe) == ("fork", True)
    with mp.Pool(1) as pool:
        assert pool.apply(describe) == ("fork", True)
    with pytest.raises(RuntimeError, match="context has already been set"):
        mp.set_start_method("spawn")
    mp.set_start_method("spawn", force=True)
    assert multiprocessing.get_start_method() == mp.get_context().get_start_method() == "spawn"


def test_an_unknown_start_method_is_refused_and_changes_nothing():
    for call in (mp.get_context, mp.set_start_method):
        with pytest.raises(ValueError, match="cannot find context for 'thread'"):
            call("thread")
    assert mp.get_start_method(allow_none=True) is None


@pytest.mark.parametrize("method", METHODS)
@in_fresh_interpreter
def test_a_context_starts_processes_and_pools_by_its_own_method(method):
    global inherited
    inherited = True
    context = mp.get_context(method)
    assert isinstance(context, multiprocessing.context.BaseContext)
    assert pickle.loads(pickle.dumps(context)) is context
    assert in_child(context, describe) == (method, method == "fork")
    with context.Pool(1, maxtasksperchild=1) as pool:
        assert pool.apply(describe) == (method, method == "fork")
        name = pool.apply(own_name)
        with pytest.raises(cump.WorkerDied, match="exited with code 3"):
            pool.apply(os._exit, (3,))
    assert name.lower() == f"{method}poolworker-3"
    assert mp.get_start_method(allow_none=True) is None


def own_name():
    return mp.current_process().name


def test_a_forked_pool_takes_an_unguarded_scripts_globals_and_classes_from_the_fork():
    result = run_script("""
        import threading
        import cump.multiprocessing as mp

        lock = threading.Lock()  # It can't be pickled.

        class Answer(Exception):
            pass

        def load():
            global offset
            offset = 1

        def work(number):
            with lock:
                if number:
                    return Answer(number + offset)
                raise Answer(0)

        with mp.get_context("fork").Pool(1, load) as pool:
            answer = pool.apply(work, (1,))
            print(type(answer) is Answer, answer, pool.apply(lambda: 3))
            try:
                pool.apply(work, (0,))
            except Answer:
                print("caught")
    """)
    assert result.stdout == "True 2 3\ncaught\n"


def test_a_forked_process_refuses_settings_that_only_a_fresh_interpreter_can_have():
    with pytest.raises(ValueError, match='need the "spawn" start method'):
        mp.get_context("fork").Process(target=int, env={"NAME": "value"}).start()


@pytest.mark.gpu
@in_fresh_interpreter
def test_a_fork_after_cuda_is_up_explains_itself_and_still_runs():
    import torch

    torch.ones(1, device="cuda").item()
    with pytest.warns(RuntimeWarning, match='has initialised CUDA.*use "spawn"'):
        assert in_child(mp.get_context("fork"), describe) == ("fork", False)


@in_fresh_interpreter
def test_only_a_fork_warns_of_cuda():
    with mock.patch("cump._process.gpu.is_initialised", return_value=True):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert in_child(mp, describe) == ("spawn", False)
        with pytest.warns(RuntimeWarning, match="has initialised CUDA"):
            assert in_child(mp.get_context("fork"), describe) == ("fork", False)


def use_the_rest(lock, value, barrier, shared):
    with lock:
        value.value += 1
    shared["child"] = True
    barrier.wait(PATIENCE)


@in_fresh_interpreter
def test_the_standard_librarys_locks_values_and_managers_reach_a_spawned_child():
    value, barrier = mp.Value("i", 1), mp.Barrier(2)
    with mp.Manager() as manager:
        arguments = (mp.Lock(), value, barrier, manager.dict())
        process = mp.Process(target=use_the_rest, args=arguments)
        process.start()
        barrier.wait(PATIENCE)
        process.join(PATIENCE)
        assert (process.exitcode, value.value, dict(arguments[-1])) == (0, 2, {"child": True})


def report_rank(rank, q):
    q.put(rank)


def test_spawn_ignores_another_start_method_with_a_warning():
    q = mp.Queue()
    with pytest.warns(FutureWarning, match="start_processes"):
        assert mp.spawn(report_rank, (q,), 2, start_method="fork") is None
    assert {q.get_nowait(), q.get_nowait()} == {0, 1}


def test_spawn_of_no_ranks_does_nothing():
    assert mp.spawn(report_rank, nprocs=0, join=False).join()


def report_and_sleep(rank, pipe):
    pipe.send(os.getpid())
    sleep_forever()


def fork_ranks_and_a_pool(pipe):
    pool = mp.get_context("fork").Pool(1)
    pipe.send(pool.apply(os.getpid))
    mp.start_processes(report_and_sleep, (pipe,), start_method="fork")


def test_forked_ranks_and_pool_workers_die_with_their_parent(children):
    parent, pipe = children.converse(fork_ranks_and_a_pool)
    pids = [pipe.recv(), pipe.recv()]
    children.kill(parent)
    wait_until(lambda: all(map(is_gone, pids)), "the orphans' end")


def fail_first(rank):
    sleep_forever() if rank else os._exit(1)


def test_ending_the_other_ranks_is_logged_where_torch_logs_it():
    with (
        unittest.TestCase().assertLogs("torch.multiprocessing.spawn", "WARNING") as logs,
        pytest.raises(mp.ProcessExitedException),
    ):
        mp.spawn(fail_first, nprocs=2)
    assert ["SIGTERM" in line for line in logs.output] == [True]


def test_a_tasks_error_has_the_standard_librarys_cause():
    with mp.Pool(1) as pool, pytest.raises(ValueError) as caught:
        pool.apply(int, ("x",))
    assert type(caught.value.__cause__) is multiprocessing.pool.RemoteTraceback
    assert "ValueError: invalid literal" in caught.value.__cause__.tb


def test_the_start_method_named_cump_is_the_spawn_context():
    assert multiprocessing.get_context("cump") is mp.get_context("cump") is mp.get_context("spawn")
    assert multiprocessing.get_all_start_methods().count("cump") == 1


@in_fresh_interpreter
def test_the_standard_librarys_own_classes_work_once_cump_is_its_start_method():
    global inherited
    inherited = True
    multiprocessing.set_start_method("cump")
    assert in_child(multiprocessing, describe) == ("spawn", False)
    with multiprocessing.Pool(2, maxtasksperchild=1) as pool:
        assert pool.map(abs, range(-3, 0)) == [3, 2, 1]
        pool.map_async(time.sleep, [PATIENCE] * 8, 1)  # Still queued when the pool is terminated.
    pool = multiprocessing.pool.Pool(1, context=mp.get_context("fork"))
    result = pool.apply_async(abs, (-1,))
    pool.close()
    pool.join()
    assert result.get(0) == 1
