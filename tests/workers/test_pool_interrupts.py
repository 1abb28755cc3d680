"""Ctrl-C at any instant leaves a pool usable."""

import concurrent.futures
import contextlib
import itertools
import signal
import sys
import threading
import time

import psutil
import pytest

import cump
from tests.support.processes import PATIENCE, in_fresh_interpreter, is_gone, wait_until
from tests.transport.common import in_thread
from tests.workers import pool_tasks as tasks


def interrupt_at(step, call, kept):
    """Raise at one of the points where Python runs signal handlers, and say whether the call got that far.

    The exception is kept, and with it every frame's variables, as a notebook keeps it.
    """
    steps, struck = itertools.count(), []

    def strike(frame, event, argument):
        if event in ("call", "c_return") and next(steps) == step:
            struck.append(step)
            del argument  # A real handler's frame would not keep the callee alive.
            raise KeyboardInterrupt

    try:
        sys.setprofile(strike)
        call()
    except KeyboardInterrupt as error:
        kept.append(error)
    finally:
        sys.setprofile(None)
    return bool(struck)


def some_futures(pool):
    return [pool.submit(tasks.nap, number) for number in range(2)]


CALLS = {
    "apply": lambda pool: pool.apply(tasks.nap, (1,)),
    "map": lambda pool: pool.map(abs, range(3), 1),
    "map_async": lambda pool: pool.map_async(tasks.nap, range(2), 1, id).get(),
    "imap": lambda pool: list(pool.imap(abs, range(2))),
    "imap_unordered": lambda pool: list(pool.imap_unordered(abs, range(2))),
    "a future as an argument": lambda pool: pool.submit(abs, pool.submit(abs, 1)).result(),
    "add_done_callback": lambda pool: pool.submit(tasks.nap, 1).add_done_callback(id),
    "cancel": lambda pool: some_futures(pool)[1].cancel(),
    "wait": lambda pool: concurrent.futures.wait(some_futures(pool)),
    "as_completed": lambda pool: list(concurrent.futures.as_completed(some_futures(pool))),
    "cump.wait": lambda pool: cump.wait(some_futures(pool)),
}


@in_fresh_interpreter
def test_ctrl_c_at_each_instant_of_each_call_leaves_results_callbacks_and_join_working():
    sys.unraisablehook = id
    pool, kept = cump.Pool(1), []
    for name, call in CALLS.items():
        call(pool)
        for step in itertools.count():
            has_struck = interrupt_at(step, lambda call=call: call(pool), kept)
            assert pool.apply_async(abs, (-step,), callback=id).get(PATIENCE / 3) == step, name
            if not has_struck:
                break
        assert step > 10, name
    pool.close()
    in_thread(pool.join).result(PATIENCE / 3)


@pytest.mark.parametrize("reader", [None, "next", "__next__"])
@pytest.mark.parametrize("method", ["imap", "imap_unordered"])
def test_a_loop_over_imap_can_go_on_after_ctrl_c_and_misses_nothing(method, reader, monkeypatch):
    def read():
        for _ in range(4 if reader else 0):
            value = getattr(results, reader)(timeout=PATIENCE)
            seen.extend([value])
        for value in results:
            seen.extend([value])

    monkeypatch.setattr(sys, "unraisablehook", id)  # A finalizer may be struck, and pytest would keep that.
    with cump.Pool(1) as pool:
        for step in itertools.count():
            results, seen = getattr(pool, method)(abs, range(4), 2), []
            has_struck = interrupt_at(step, read, [])
            assert seen + list(results) == [0, 1, 2, 3], step
            if not has_struck:
                break


@contextlib.contextmanager
def ctrl_c_soon():
    """Interrupts the block once it has had time to reach a wait, however busy the machine is."""
    ident, thread, entered = threading.get_ident(), psutil.Process(threading.get_native_id()), []

    def strike():
        wait_until(lambda: entered)
        for _ in range(10):
            time.sleep(0.01)
            wait_until(lambda: thread.status() == psutil.STATUS_SLEEPING)
        signal.pthread_kill(ident, signal.SIGINT)

    threading.Thread(target=strike).start()
    with pytest.raises(KeyboardInterrupt):
        entered.append(True)
        yield


def test_join_waits_again_after_ctrl_c():
    started, release = cump.Queue(), cump.Event()
    pool = cump.Pool(1)
    future = pool.submit(tasks.hold, started, release)
    pid = started.get(timeout=PATIENCE)
    pool.close()
    with ctrl_c_soon():
        pool.join()
    threading.Timer(0.1, release.set).start()
    pool.join()
    assert future.done() and is_gone(pid)


class Interrupting:
    def __reduce__(self):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("moment", ["waiting", "showing progress", "sending"])
def test_an_interrupted_map_never_starts_the_rest_of_its_tasks(moment):
    if progress := moment == "showing progress":
        pytest.importorskip("tqdm.auto")
    items = [("mark", "ran")] * 8 + [("mark", Interrupting())] * (moment == "sending")
    started, release = cump.Queue(), cump.Event()
    with cump.Pool(1, tasks.remember, ("mark", "none")) as pool:
        pool.submit(tasks.hold, started, release)
        with pytest.raises(KeyboardInterrupt) if moment == "sending" else ctrl_c_soon():
            pool.starmap(tasks.remember, items, progress=progress)
        release.set()
        assert pool.apply(tasks.recall, ("mark",)) == "none"


def test_a_worker_whose_exit_is_cut_short_is_logged(monkeypatch, caplog):
    monkeypatch.setattr("cump._tasks.crew.TIME_TO_LEAVE", 0.1)
    with cump.Pool(1) as pool:
        pool.apply(exec, ("import atexit, time; atexit.register(time.sleep, 1000)",))
    assert "was killed, since its exit took over" in caplog.text


def test_an_interrupted_apply_never_starts_its_task():
    started, release = cump.Queue(), cump.Event()
    with cump.Pool(1, tasks.remember, ("mark", "none")) as pool:
        pool.submit(tasks.hold, started, release)
        with ctrl_c_soon():
            pool.apply(tasks.remember, ("mark", "ran"))
        release.set()
        assert pool.apply(tasks.recall, ("mark",)) == "none"
