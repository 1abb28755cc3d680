"""CPython's own tests of Process, the queues, Event and Pool, with cump's classes in their place."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import run_python

PARTS = 3  # The tests sleep a lot, so they run side by side.

EXCLUDED = {
    # Private attributes.
    "TestSimpleQueue.test_closed": "reads _reader.closed and _writer.closed",
    "TestPool.test_resource_warning": "sets _state",
    "TestPoolWorkerLifetime.test_pool_worker_lifetime": "calls _repopulate_pool",
    # Differences that docs/porting.md lists.
    "TestQueue.test_queue_feeder_donot_stop_onexc": "put raises a pickling error, where the test has it lost",
    "TestQueue.test_closed_queue_empty_exceptions": "empty() of a closed queue always raises ValueError",
    "TestPool.test_traceback": "the remote traceback's class is not multiprocessing.pool's",
    "TestPoolWorkerErrors.test_unpickleable_result": "its unpicklable result is a lambda, which cump sends",
}


def has_cpythons_tests():
    return importlib.util.find_spec("test") and importlib.util.find_spec("test._test_multiprocessing")


@pytest.mark.skipif(not has_cpythons_tests(), reason="this Python was installed without its test package")
@pytest.mark.timeout(300)
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_cpythons_tests_pass(method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # They write their files here.

    def run(part):
        return run_python("-m", "tests.dropin.cpython_runner", method, part, PARTS, *EXCLUDED, timeout=280)

    with ThreadPoolExecutor(PARTS) as threads:
        passed = sum(int(result.stdout.split()[-1]) for result in threads.map(run, range(PARTS)))
    assert passed >= 55
