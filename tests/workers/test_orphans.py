"""No worker, and nothing that it started, outlives the job."""

import os
import signal

import pytest

from tests.support.processes import PATIENCE, is_gone
from tests.workers.harness import job, wait_until_gone

# Two workers: one ignores SIGTERM and SIGINT in native code that holds the GIL; one has a child of its own.
PRELUDE = """
import ctypes, os, signal, sys, time
import cump
from cump._process import lifeline, settings
from cump._process.process import SupervisedProcess
from tests.workers.harness import announce, start_outsider

def work(rank):
    if rank == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        announce()
        ctypes.PyDLL(None).sleep(600)
    announce(os.getpid(), start_outsider())
    time.sleep(600)

def start(make):
    workers = [make(rank) for rank in range(2)]
    for worker in workers:
        worker.start()
    workers[0].join()
"""
PROCESSES = "start(lambda rank: cump.Process(target=work, args=(rank,)))"
PROGRAMS = {
    "Process": PROCESSES,
    "spawn": "cump.spawn(work, nprocs=2)",
    "preload": "start(lambda rank: SupervisedProcess(settings.plan(1, preload=['json'])[0], work, (rank,)))",
    "no pidfd": f"cump._core.open_pidfd = lambda pid: -1; lifeline.has_pidfd.cache_clear(); {PROCESSES}",
}


def read_pids(process, count):
    return [int(process.stdout.readline()) for _ in range(count)]


@pytest.mark.parametrize("name", PROGRAMS)
def test_workers_die_with_a_killed_parent(tmp_path, name):
    with job(PRELUDE + PROGRAMS[name], tmp_path) as parent:
        pids = read_pids(parent, 3)
        parent.kill()
        wait_until_gone(pids)


@pytest.mark.parametrize("name", ["Process", "spawn", "preload"])
def test_ctrl_c_ends_everything_with_one_keyboard_interrupt(tmp_path, name):
    with job(PRELUDE + PROGRAMS[name], tmp_path) as parent:
        pids = read_pids(parent, 3)
        os.killpg(parent.pid, signal.SIGINT)
        _, errors = parent.communicate(timeout=PATIENCE)
        wait_until_gone(pids)
    assert (errors.count("Traceback"), errors.splitlines()[-1]) == (1, "KeyboardInterrupt")


def test_a_worker_whose_parent_dies_before_it_is_up_never_runs(tmp_path):
    source = """
        import os, time, cump
        worker = cump.Process(target=time.sleep, args=(600,))
        worker.start()
        print(worker.pid)
        os.kill(os.getpid(), 9)
        """
    with job(source, tmp_path) as parent:
        wait_until_gone(read_pids(parent, 1))


def test_a_normal_exit_waits_for_a_worker_and_ends_a_daemon_that_ignores_sigterm(tmp_path):
    source = """
        import os, signal, time, cump
        from tests.workers.harness import wait_until_gone

        def linger():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ready.set()
            time.sleep(600)

        def outlast(pid):
            wait_until_gone([pid])
            print("finished")

        ready = cump.Event()
        daemon = cump.Process(target=linger, daemon=True)
        daemon.start()
        cump.Process(target=outlast, args=(daemon.pid,)).start()
        ready.wait()
        """
    with job(source, tmp_path) as parent:
        assert parent.communicate(timeout=PATIENCE) == ("finished\n", "")


def test_a_failing_worker_shows_its_error_instead_of_waiting_for_its_helper(tmp_path):
    source = """
        import multiprocessing, time, cump

        def fail():
            helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            helper.start()
            print(helper.pid)
            raise ValueError("bad model")

        cump.Process(target=fail).start()
        """
    with job(source, tmp_path) as parent:
        pid, errors = parent.communicate(timeout=PATIENCE)
        assert errors.endswith("ValueError: bad model\n")
        assert is_gone(int(pid))
