"""Workers forked from a warm server."""

import contextlib
import ctypes
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest

import cump
from cump._process import preload, settings
from cump._process.process import SupervisedProcess
from tests.support.processes import PATIENCE, sleep_forever
from tests.workers.harness import call, death_of, receive, running, wait_until_gone
from tests.workers.test_process import crash

pytestmark = pytest.mark.usefixtures("preload_servers")


def warm(*modules, **options):
    return settings.plan(1, preload=modules, **options)[0]


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module called `heavy` where a server will find it."""
    monkeypatch.syspath_prepend(tmp_path)
    return (tmp_path / "heavy.py").write_text


def test_one_import_serves_every_worker(module):
    module("import os; IMPORTER = os.getpid()")
    plans = settings.plan(2, preload=["heavy"], devices=[1])
    seen = [
        call(lambda: (sys.modules["heavy"].IMPORTER, os.getppid(), cump.worker_info()), plan=p) for p in plans
    ]
    assert len({pid for importer, parent, _ in seen for pid in (importer, parent)}) == 1
    assert [(info.index, info.device) for *_, info in seen] == [(0, "cuda:1"), (1, "cuda:1")]


def test_a_module_is_imported_under_its_workers_environment(module):
    module("import os; SEEN = os.environ['OMP_NUM_THREADS'], os.environ.get('CUDA_VISIBLE_DEVICES')")

    def seen(**options):
        return call(lambda: sys.modules["heavy"].SEEN, plan=warm("heavy", **options))

    assert seen(threads=1, devices=["cpu"]) == ("1", "")
    assert seen(threads=2) == ("2", os.environ.get("CUDA_VISIBLE_DEVICES"))


def test_handles_arrays_output_and_hundreds_of_pipes_reach_a_forked_worker(capfd):
    def work(queue, array, pipes):
        queue.put(array * 2)
        print("printed")
        for number, pipe in enumerate(pipes):
            pipe.send(number)

    queue = cump.Queue()
    with contextlib.ExitStack() as stack:
        pipes = [[*map(stack.enter_context, multiprocessing.Pipe(duplex=False))] for _ in range(300)]
        call(work, queue, np.arange(3), [theirs for _, theirs in pipes], plan=warm("json"))
        assert [receive(ours) for ours, _ in pipes] == list(range(300))
    assert queue.get(timeout=PATIENCE).tolist() == [0, 2, 4]
    assert capfd.readouterr() == ("printed\n", "")


def test_the_exit_code_and_fault_of_a_forked_worker_reach_its_parent():
    assert death_of(sys.exit, 5, plan=warm("json")).exitcode == 5
    death = death_of(crash, plan=warm("json"))
    assert death.signal_name == "SIGSEGV"
    assert "in crash" in death.fault


def test_a_killed_server_takes_its_workers_along_and_is_replaced():
    server = call(os.getppid, plan=warm("json"))
    with running(SupervisedProcess(warm("json"), sleep_forever)) as worker:
        os.kill(server, signal.SIGKILL)
        assert worker.death().signal_name == "SIGKILL"
        wait_until_gone([worker.pid, server])
    assert call(os.getppid, plan=warm("json")) != server


def test_a_retired_server_stays_until_its_last_worker_ends(monkeypatch):
    monkeypatch.setattr(preload, "_KEPT_WARM", 1)
    release = cump.Event()
    server = call(os.getppid, plan=warm("json"))
    with running(SupervisedProcess(warm("json"), release.wait)) as worker:
        call(int, plan=warm("csv"))
        release.set()
        assert worker.death().exitcode == 0
    wait_until_gone([server])


def test_a_failed_import_is_raised_by_start(module):
    module("import a_module_that_is_missing")
    with pytest.raises(ModuleNotFoundError, match="a_module_that_is_missing") as caught:
        call(int, plan=warm("heavy"))
    assert "heavy.py" in str(caught.value.__cause__)


def test_an_import_that_kills_the_server_is_raised_by_start(module):
    module("import os; os.kill(os.getpid(), 9)")
    with pytest.raises(cump.WorkerDied, match="preloads heavy was killed by SIGKILL"):
        call(int, plan=warm("heavy"))


def test_a_module_may_load_a_simulated_driver_but_not_initialise_it(module, tmp_path):
    driver = tmp_path / "libcuda.so.1"
    source = (
        "int status = 3; int cuInit(int f) { return status = 0; } int cuDeviceGetCount() { return status; }"
    )
    compiler = [*shlex.split(os.environ.get("CC", "cc")), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*compiler, "-xc", "-", "-o", driver], input=source, text=True, check=True)
    module(f"import ctypes; driver = ctypes.CDLL({str(driver)!r})")
    (tmp_path / "eager.py").write_text("import heavy; heavy.driver.cuInit(0)")
    assert call(int, plan=warm("heavy")) == 0
    with pytest.raises(cump.DeviceError, match="can't preload eager: importing it initialises CUDA"):
        call(int, plan=warm("heavy", "eager"))


def multiply_and_draw():
    torch = sys.modules["torch"]
    return (torch.ones(1 << 20) * 2).sum().item(), torch.rand(1).item(), np.random.rand()


def test_forked_workers_can_use_openmp_and_have_random_numbers_of_their_own(module, torch):
    can_pause = hasattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all")
    module("import numpy.random, torch" + "; (torch.ones(1 << 20) * 2).sum()" * can_pause)
    first, second = (call(multiply_and_draw, plan=warm("heavy", threads=2)) for _ in range(2))
    assert first[0] == second[0] == 2 << 20
    assert first[1] != second[1]
    assert first[2] != second[2]


def test_openmp_threads_that_cannot_be_stopped_are_refused_and_an_idle_openmp_is_not(module, tmp_path):
    if hasattr(ctypes.CDLL("libgomp.so.1"), "kmp_get_stacksize"):
        pytest.skip("LLVM's OpenMP stands in for GNU's here, and survives a fork by itself")
    module("""
import ctypes, signal
from cump._process import openmp
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
openmp._PAUSE = "missing"
gomp = ctypes.CDLL("libgomp.so.1")
""")
    (tmp_path / "eager.py").write_text("""
from heavy import gomp, openmp
openmp._PATIENCE = 1
gomp.GOMP_parallel(gomp.omp_get_thread_num, None, 2, 0)
""")
    assert call(int, plan=warm("heavy")) == 0
    with pytest.raises(RuntimeError, match="can't preload eager: the import computes on OpenMP threads"):
        call(int, plan=warm("eager"))


@pytest.mark.gpu
def test_workers_forked_from_torch_use_the_gpu(torch):
    tensor = torch.arange(3, device="cuda")
    for _ in range(2):
        assert call(lambda t: (t.is_cuda, (t + 1).tolist()), tensor, plan=warm("torch")) == (True, [1, 2, 3])


@pytest.mark.gpu
def test_a_module_that_initialises_cuda_is_refused(module):
    module("import ctypes; assert ctypes.CDLL('libcuda.so.1').cuInit(0) == 0")
    with pytest.raises(cump.DeviceError, match="can't preload heavy"):
        call(int, plan=warm("heavy"))
