"""A program closes cump's descriptors, and its own files get their numbers."""

import contextlib
import ctypes
import io
import multiprocessing
import os
import signal
import sys
import tempfile
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from types import SimpleNamespace
from unittest import mock

import pytest

import cump
from cump import _core
from cump._process import lifeline, output, preload, settings
from cump._process.descriptor import Descriptor
from cump._process.process import SupervisedProcess
from tests.support.processes import PATIENCE, in_fresh_interpreter, sleep_forever, wait_until
from tests.workers.harness import call, death_of


@contextlib.contextmanager
def taken_over(*numbers):
    """Put a file at these numbers. Nothing may read, write or close it, here or in a forked child."""
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(b"mine")
        file.seek(0)
        for number in numbers:
            os.dup2(file.fileno(), number)

        def is_untouched():
            same = all(os.path.sameopenfile(file.fileno(), number) for number in numbers)
            return same and file.tell() == 0 and os.pread(file.fileno(), 100, 0) == b"mine"

        yield
        assert is_untouched()
        if (pid := os.fork()) == 0:
            with contextlib.suppress(OSError):
                os._exit(not is_untouched())
            os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.skipif(not lifeline.has_pidfd(), reason="needs pidfds")
def test_a_pidfd_is_told_from_an_eventfd_and_from_another_pidfd():
    for other in (os.eventfd(0), _core.open_pidfd(os.getppid())):
        ours = Descriptor(_core.open_pidfd(os.getpid()))
        assert ours.is_ours()
        os.dup2(other, ours.number)
        assert not ours.is_ours()
        ours.close()
        os.close(ours.number)
        os.close(other)


@pytest.mark.parametrize("kind", ["pidfd", "pipe", "preloaded"])
@in_fresh_interpreter
def test_a_worker_whose_sentinel_was_closed_can_be_waited_for_and_joined(kind):
    plan = settings.plan(1, preload=["json"] if kind == "preloaded" else [])[0]
    worker = SupervisedProcess(plan, sleep_forever)
    with mock.patch.object(lifeline, "has_pidfd", return_value=kind == "pidfd" and lifeline.has_pidfd()):
        worker.start()
    with taken_over(*(owned.number for owned in worker._popen._owned)):
        worker.join(0.01)
        assert worker.is_alive()
        assert not wait([worker.sentinel], 0)
        worker.kill()
        assert wait([worker.sentinel], PATIENCE)
        assert worker.death().exitcode == (255 if kind == "preloaded" else -signal.SIGKILL)
        worker.close()


@in_fresh_interpreter
def test_workers_still_start_after_the_lifeline_tracker_and_server_socket_were_closed():
    plan = settings.plan(1, preload=["json"])[0]
    assert call(abs, -1, plan=plan) == 1
    (server,) = preload._servers.values()
    lifelines = [end.number for end in lifeline._own_pipe()]
    with taken_over(server.socket.number, resource_tracker._resource_tracker._fd, *lifelines):
        assert call(abs, -2, plan=plan) == 2
        with mock.patch.object(_core, "open_pidfd", return_value=-1):
            fd = lifeline.open_own()
        assert not wait([fd], 0)


@in_fresh_interpreter
def test_a_notebook_gets_a_new_relay():
    sys.modules["IPython"] = SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None))
    numbers = [*output.notebook_streams(), *(source.number for source in output._relay._sources)]
    with taken_over(*numbers), contextlib.redirect_stdout(io.StringIO()) as cell:
        output.drain()
        call(print, "hello")
        wait_until(lambda: cell.getvalue() == "hello\n")


def close_all_and_fail(path, crashes):
    os.closerange(3, 1 << 15)
    for _ in range(100):
        os.open(path, os.O_WRONLY)
    if crashes:
        ctypes.string_at(0)
    raise KeyError("after closing")


@pytest.mark.parametrize("crashes", [False, True])
def test_a_failing_worker_writes_no_report_to_its_own_files(tmp_path, crashes):
    (path := tmp_path / "data").touch()
    assert death_of(close_all_and_fail, str(path), crashes).exitcode != 0
    assert path.read_bytes() == b""


def test_a_preloaded_module_that_closes_descriptors_is_refused(tmp_path, monkeypatch, preload_servers):
    (tmp_path / "closes.py").write_text("import os; os.closerange(3, 1 << 15)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(cump.WorkerDied, match="preloads closes"):
        call(int, plan=settings.plan(1, preload=["closes"])[0])
    assert not multiprocessing.active_children()
