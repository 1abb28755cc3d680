"""Only its owner ends a worker: not a fork of the owner, and not a signal to the whole job."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

import cump
from tests.support.processes import PATIENCE, in_fresh_interpreter, run_script, sleep_forever
from tests.transport.common import assert_plainly_empty

SIGNALS = ["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGXCPU"]


class Service:
    def pid(self):
        return os.getpid()


def signal_the_job():
    """As a scheduler does: every process, whatever its group."""
    pids = [child.pid for child in psutil.Process().children(recursive=True)] + [cump.stats()["keeper_pid"]]
    for name in SIGNALS:
        for pid in pids:
            os.kill(pid, getattr(signal, name))


@pytest.mark.parametrize("preload", [(), ("json",)])
@in_fresh_interpreter
def test_workers_outlive_the_jobs_signals_from_their_first_instant(preload):
    with cump.Pool(1, preload=preload) as pool, cump.Actor(Service, preload=preload) as actor:
        signal_the_job()
        pids = pool.apply(os.getpid), actor.remote.pid().result(PATIENCE)
        signal_the_job()
        assert (pool.apply(os.getpid), actor.remote.pid().result(PATIENCE)) == pids
        assert [row["restarts"] for row in cump.stats()["pools"]] == [0, 0]


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.usefixtures("torch")
@in_fresh_interpreter
def test_a_loaders_workers_outlive_them_and_run_none_of_the_trainers_handlers(method):
    from cump.data import DataLoader

    for name in SIGNALS:
        signal.signal(getattr(signal, name), lambda *_: os._exit(3))
    batches = iter(DataLoader(range(40), num_workers=2, multiprocessing_context=method))
    signal_the_job()
    assert [batch.item() for batch in batches] == list(range(40))


def test_the_owner_ends_a_busy_worker_by_sigterm():
    pool = cump.Pool(1)
    assert pool.ready(PATIENCE)
    pool.submit(sleep_forever)
    (worker,) = pool._pool
    pool.terminate()
    assert worker.exitcode == -signal.SIGTERM


def terminate_what_it_starts():
    program = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(1000)"])
    program.terminate()
    q = cump.Queue()
    for _ in range(10):
        fork = multiprocessing.get_context("fork").Process(target=lambda _: sleep_forever(), args=(q,))
        fork.start()
        fork.terminate()
        fork.join(PATIENCE)
        assert fork.exitcode == -signal.SIGTERM
    assert_plainly_empty(q)
    signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_IGN))  # As libraries do.
    if (pid := os.fork()) == 0:
        os._exit(signal.getsignal(signal.SIGTERM) != signal.SIG_DFL)
    return program.wait(PATIENCE), os.waitpid(pid, 0)[1]


def test_what_a_worker_starts_has_the_usual_signals():
    with cump.Pool(1) as pool:
        assert pool.apply(terminate_what_it_starts) == (-signal.SIGTERM, 0)


def pass_the_limit_on_time():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (1, resource.getrlimit(resource.RLIMIT_CPU)[1]))
    while True:
        pass


def test_a_worker_ends_at_its_own_limit_on_processor_time():
    with cump.Pool(1) as pool, pytest.raises(cump.WorkerDied, match="SIGXCPU"):
        pool.apply(pass_the_limit_on_time)


def test_a_fork_that_exits_normally_leaves_the_owners_workers_alone():
    result = run_script("""
        import os, sys, warnings, cump
        from tests.workers.test_owners import Service

        if __name__ == "__main__":
            warnings.filterwarnings("ignore", "This process .* is multi-threaded")
            process = cump.Process(target=(stop := cump.Event()).wait, daemon=True)
            process.start()
            with cump.Pool(1) as pool, cump.Actor(Service) as actor:
                pids = pool.apply(os.getpid), actor.remote.pid().result()
                if (child := os.fork()) == 0:
                    sys.exit()
                assert os.waitpid(child, 0)[1] == 0
                assert (pool.apply(os.getpid), actor.remote.pid().result()) == pids
            stop.set()
            process.join()
            assert process.exitcode == 0
    """)
    assert result.stderr == ""


def check_mask():
    assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == {signal.SIGUSR2}


@in_fresh_interpreter
def test_a_process_begins_with_the_signals_blocked_that_its_parent_has_blocked():
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})
    (process := cump.Process(target=check_mask)).start()
    process.join(PATIENCE)
    assert process.exitcode == 0
