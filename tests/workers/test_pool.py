"""A pool whose workers behave."""

import asyncio
import concurrent.futures
import itertools
import multiprocessing
import os
import pickle
import threading

import numpy as np
import pytest

import cump
from tests.support.gpu import stall_stream
from tests.support.processes import PATIENCE, is_gone, run_script, wait_until
from tests.support.tensors import filled, value_of
from tests.workers import pool_tasks as tasks


def test_every_method_of_the_standard_pool_gives_the_standard_result():
    seen = []
    with cump.Pool(2) as pool:
        assert pool.apply(tasks.add, (1,), {"b": 2}) == 3
        assert pool.map(tasks.add, range(50)) == list(range(1, 51))
        assert pool.map(tasks.add, []) == []
        assert pool.starmap(tasks.add, [(1, 2), (3, 4)], chunksize=5) == [3, 7]
        assert list(pool.imap(tasks.add, range(50), 7)) == list(range(1, 51))
        assert sorted(pool.imap_unordered(tasks.add, range(50))) == list(range(1, 51))
        assert pool.apply_async(tasks.add, (1,), callback=seen.append).get(PATIENCE) == 2
        assert pool.map_async(tasks.add, [1], callback=seen.append).get(PATIENCE) == [2]
        failed = pool.starmap_async(tasks.add, [(1, "a")], error_callback=lambda e: seen.append(type(e)))
        failed.wait(PATIENCE)
        assert not failed.successful()
    assert seen == [2, [2], TypeError]


def test_futures_work_with_as_completed_and_asyncio():
    async def through_asyncio(pool):
        return await asyncio.get_running_loop().run_in_executor(pool, tasks.add, 4)

    with cump.Pool(2) as pool:
        futures = [pool.submit(lambda x, fn: x * fn, number, fn=2) for number in range(8)]
        done = concurrent.futures.as_completed(futures, PATIENCE)
        assert sorted(future.result() for future in done) == list(range(0, 16, 2))
        assert asyncio.run(through_asyncio(pool)) == 5


def test_submit_to_and_submit_all_choose_the_worker_and_see_the_initializers_work():
    with cump.Pool(3, tasks.remember, ("model", 5)) as pool:
        assert pool.ready(PATIENCE)
        assert [future.result()[0] for future in pool.submit_all(tasks.where)] == [0, 1, 2]
        assert [pool.submit_to(1, tasks.where).result()[0] for _ in range(5)] == [1] * 5
        assert pool.apply(tasks.recall, ("model",)) == 5
        with pytest.raises(IndexError, match="no worker 3"):
            pool.submit_to(3, tasks.where)


def test_threads_that_call_apply_at_once_each_get_their_own_results():
    with cump.Pool(2) as pool, concurrent.futures.ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda n: pool.apply(tasks.add, (n,)), range(600))) == list(range(1, 601))


def test_tensors_are_snapshots_both_ways_and_results_outlive_recycled_workers(device, capfd):
    with cump.Pool(2, maxtasksperchild=1) as pool:
        tensor = filled(0, device)
        futures = []
        for _ in range(3):
            futures.append(pool.submit(lambda t: (os.getpid(), t + 10), tensor))
            tensor += 1
    pids, results = zip(*[future.result(0) for future in futures], strict=True)
    assert [value_of(result) for result in results] == [10, 11, 12]
    assert len(set(pids)) == 3 and all(map(is_gone, pids))
    assert capfd.readouterr().err == ""


def test_a_queue_can_be_a_tasks_argument():
    q = cump.Queue()
    with cump.Pool(1) as pool:
        pool.apply(lambda queue: queue.put(np.arange(3)), (q,))
    assert q.get(timeout=PATIENCE).tolist() == [0, 1, 2]


def test_a_waiting_task_can_be_cancelled_and_a_running_one_cannot():
    started, release = cump.Queue(), cump.Event()
    with cump.Pool(1) as pool:
        running = pool.submit(tasks.hold, started, release)
        waiting = [pool.submit(tasks.hold, started, release) for _ in range(3)]
        started.get(timeout=PATIENCE)
        assert running.running() and not running.cancel()
        assert not waiting[1].running() and waiting[1].cancel() and waiting[2].cancel()
        assert concurrent.futures.wait(waiting[1:], 0).not_done == set()
        release.set()
    assert running.result(0) and waiting[0].result(0)
    assert started.qsize() == 1


def test_imap_reads_an_endless_input_only_a_little_ahead():
    source = itertools.count()
    with cump.Pool(2) as pool:
        assert list(itertools.islice(pool.imap(tasks.add, source), 200)) == list(range(1, 201))
        pool.close()
        pool.join()
    assert next(source) < 250


def test_imap_raises_each_error_in_its_place_and_goes_on():
    def source():
        yield from (1, "a", 3)
        raise LookupError("no more")

    with cump.Pool(1) as pool:
        results = pool.imap(tasks.add, source())
        assert next(results) == 2
        with pytest.raises(TypeError):
            next(results)
        assert next(results) == 4
        with pytest.raises(LookupError, match="no more"):
            next(results)
        assert list(results) == []
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(pool.imap(next, [iter(())]))


def test_close_and_join_finish_everything_that_was_given():
    pool = cump.Pool(2)
    results = pool.imap(tasks.add, range(100))
    with pytest.raises(ValueError, match="still running"):
        pool.join()
    pool.close()
    with pytest.raises(ValueError, match="not running"):
        pool.apply(tasks.add, (1,))
    pool.join()
    assert list(results) == list(range(1, 101))


def test_an_exception_leaves_the_block_at_once_and_every_result_resolves():
    started = cump.Queue()
    with pytest.raises(LookupError), cump.Pool(1) as pool:
        futures = [pool.submit(tasks.hold, started), pool.submit(tasks.add, np.ones(9))]
        result = pool.apply_async(tasks.add, (1,))
        pid = started.get(timeout=PATIENCE)
        with pytest.raises(multiprocessing.TimeoutError):
            result.get(0)
        raise LookupError
    assert is_gone(pid)
    assert all("terminated" in str(future.exception(0)) for future in futures)
    assert result.ready() and not result.successful()


def test_a_pool_made_by_a_thread_that_has_ended_still_works():
    made = []
    thread = threading.Thread(target=lambda: made.append(cump.Pool(1)) or made[0].ready())
    thread.start()
    thread.join()
    with made.pop() as pool:
        first = pool.apply(os.getpid)
        assert pool.apply(os.getpid) == first


def test_a_dropped_pool_finishes_its_task_and_then_ends():
    pid = cump.Pool(1).submit(os.getpid).result(PATIENCE)
    wait_until(lambda: is_gone(pid) and not any("cump-pool" in t.name for t in threading.enumerate()))


def test_a_task_can_run_a_data_loader_and_a_pool_of_its_own(torch):
    with cump.Pool(1) as pool:
        assert pool.apply(tasks.run_loader_and_pool) == ([[0, 1], [2, 3], [4, 5]], 2)


def test_progress_counts_items(capfd):
    pytest.importorskip("tqdm")
    with cump.Pool(1) as pool:
        assert pool.map(tasks.add, range(7), 3, progress=True) == list(range(1, 8))
        assert list(pool.imap(tasks.add, range(5), progress=True)) == list(range(1, 6))
    shown = capfd.readouterr().err
    assert "7/7" in shown and "5/5" in shown


def test_an_unguarded_scripts_tasks_see_the_global_that_its_initializer_set():
    script = """
        import cump
        model = None
        def load():
            global model
            model = 40
        def predict(x):
            print("predicting")
            return model + x
        pool = cump.Pool(1, load)
        print(pool.map(predict, [2]))
    """
    assert run_script(script).stdout == "predicting\n[42]\n"


@pytest.mark.parametrize(
    "options",
    [{"processes": 0}, {"initializer": 3}, {"maxtasksperchild": 0}, {"task_timeout": -1}, {"retries": -1}],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        cump.Pool(**options)


def test_a_queue_given_as_args_without_the_comma_is_refused_and_keeps_its_messages():
    q = cump.Queue()
    q.put(1)
    q.shutdown()
    with cump.Pool(1) as pool:
        for mistake in (
            lambda: cump.Process(target=print, args=q),
            lambda: cump.spawn(print, q),
            lambda: cump.Pool(1, print, q),
            lambda: pool.apply(print, q),
            lambda: pool.apply_async(print, 3),
        ):
            with pytest.raises(TypeError, match=r"args must be a tuple.*comma"):
                mistake()
    assert list(q) == [1]


def test_a_pool_cannot_be_pickled():
    with cump.Pool(1) as pool, pytest.raises(NotImplementedError, match="cannot be passed"):
        pickle.dumps(pool)


@pytest.mark.gpu
def test_imap_copies_its_input_on_the_callers_stream(torch):
    tensor = torch.zeros(2, device="cuda")
    torch.cuda.synchronize()
    with cump.Pool(devices=["cpu"]) as pool, torch.cuda.stream(torch.cuda.Stream()):
        assert pool.apply(tasks.describe, (tensor + 0,)) == ("cpu", [0, 0])
        stall_stream()
        tensor += 1
        assert list(pool.imap(tasks.describe, [tensor])) == [("cpu", [1, 1])]


@pytest.mark.gpu
def test_in_a_mixed_pool_each_worker_gets_cuda_arguments_where_it_can_use_them(torch):
    started, release = cump.Queue(), cump.Event()
    tensor = torch.arange(3, device="cuda")
    with cump.Pool(devices=["cuda:0", "cpu"]) as pool:
        seen = [future.result() for future in pool.submit_all(tasks.describe, tensor)]
        assert seen == [("cuda:0", [0, 1, 2]), ("cpu", [0, 1, 2])]
        for busy in (0, 1):
            holding = pool.submit_to(busy, tasks.hold, started, release)
            started.get(timeout=PATIENCE)
            assert pool.apply(tasks.describe, (tensor,)) == seen[1 - busy]
            release.set()
            holding.result()
            release.clear()
