"""A forked child keeps what it inherited. Each test forks a fresh interpreter, not the test runner."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import cump
from tests.support.processes import PATIENCE, Children, in_fresh_interpreter, run_script, sleep_forever
from tests.support.tensors import MIB, filled, value_of
from tests.support.usage import Usage
from tests.transport.common import ask, get_values, in_thread, put_values, round_trip


def read_inherited(pipe, inherited):
    while pipe.recv() == "read":
        pipe.send(value_of(inherited[0]))
    inherited.clear()
    pipe.send("dropped")
    sleep_forever()


def reuse_free_memory(device="cpu"):
    cump.empty_cache()
    put_values(cump.Queue(), [-1] * 4, device, MIB)


@pytest.mark.parametrize("ending", ["drops it", "is killed"])
@in_fresh_interpreter
def test_a_child_keeps_a_tensor_that_its_parent_drops(ending):
    usage = Usage()
    inherited = [round_trip(filled(1, "cpu", MIB))]
    with Children() as children:
        child, pipe = children.converse(read_inherited, inherited, method="fork")
        inherited.clear()
        reuse_free_memory()
        assert ask(pipe, "read") == 1
        if ending == "drops it":
            assert ask(pipe, "drop") == "dropped"
        else:
            children.kill(child)
        usage.wait_until_released()


@in_fresh_interpreter
def test_a_parent_keeps_a_tensor_and_a_queue_that_its_child_drops():
    q = cump.Queue()
    put_values(q, [1, 2], "cpu", MIB)
    tensor = q.get()
    if (pid := os.fork()) == 0:
        del tensor
        q.close()
        reuse_free_memory()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
    reuse_free_memory()
    assert (value_of(tensor), get_values(q, 1)) == (1, [2])


def add_one(array):
    array += 1


@in_fresh_interpreter
def test_a_shared_array_is_still_shared_after_a_fork():
    shared = cump.empty(8, np.float32)
    shared[:] = 1
    with Children() as children:
        children.run(add_one, shared, method="fork")
    assert value_of(shared) == 2


@in_fresh_interpreter
def test_a_child_that_execs_holds_nothing():
    usage = Usage()
    tensor = round_trip(filled(1, "cpu", MIB))
    # preexec_fn makes subprocess use a real fork, with its handlers.
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=lambda: None, close_fds=False):
        del tensor
        usage.wait_until_released()


@in_fresh_interpreter
def test_forking_while_other_threads_use_a_queue_leaves_nothing_locked():
    busy, results, stop = cump.Queue(), cump.Queue(), threading.Event()

    def keep_busy():
        while not stop.is_set():
            put_values(busy, [1])
            assert get_values(busy, 1) == [1]

    threads = [in_thread(keep_busy) for _ in range(2)]
    with Children() as children:
        for number in range(20):
            children.run(put_values, results, [number], method="fork")
    stop.set()
    for thread in threads:
        thread.result(PATIENCE)
    assert get_values(results, 20) == list(range(20))


def get_and_report(pipe, q):
    pipe.recv()
    pipe.send(get_values(q, 1))


@in_fresh_interpreter
def test_a_child_keeps_a_queue_that_its_parent_closes():
    q = cump.Queue()
    put_values(q, [1])
    with Children() as children:
        _, pipe = children.converse(get_and_report, q, method="fork")
        q.close()
        assert ask(pipe, "get") == [1]


def read_host_and_drop_all(pipe, q, inherited):
    values = [value_of(inherited[0].numpy()), value_of(q.get(timeout=PATIENCE).numpy())]
    inherited.clear()
    put_values(q, [4])
    pipe.send(values)


@pytest.mark.gpu
@in_fresh_interpreter
def test_a_child_forked_after_a_gpu_to_host_put_reads_the_host_memory_and_leaves_the_gpu_alone():
    """The driver's pinning of host memory must not hide that memory from a forked child."""
    q = cump.Queue(device="cpu")
    put_values(q, [1, 2], "cuda", MIB)
    inherited = [q.get(timeout=PATIENCE), round_trip(filled(3, "cuda", MIB))]
    with Children() as children:
        child, pipe = children.converse(read_host_and_drop_all, q, inherited, method="fork")
        assert pipe.recv() == [1, 2]
        children.join(child)
    reuse_free_memory("cuda")
    put_values(q, [5], "cuda", MIB)
    assert [value_of(tensor) for tensor in inherited] + get_values(q, 2) == [1, 3, 4, 5]


FORKS_WITH_GARBAGE = """
import gc, os, sys, types
os.register_at_fork(after_in_child=lambda: [[] for _ in range(100_000)])  # It sets the collector off.
import cump

class Witness:
    def __del__(self):
        if os.getpid() != parent:
            os._exit(1)

parent, kind = os.getpid(), sys.argv[1]
if kind == "cuda":
    import torch
    garbage = [torch.cuda.current_stream().record_event(), torch.ones(1, device="cuda")]
    garbage[1].record_stream(torch.cuda.Stream())
else:
    sys.modules["torch.cuda"] = types.SimpleNamespace(is_initialized=lambda: kind == "as with CUDA")
    garbage = []
gc.collect()
cycle = [Witness(), *garbage]
cycle.append(cycle)
del cycle, garbage
if not (child := os.fork()):
    gc.collect()
    os._exit(0 if gc.isenabled() else 2)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), gc.isenabled())
"""


@pytest.mark.parametrize("kind", ["plain", "as with CUDA", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_fork_collects_its_parents_garbage_unless_cuda_has_started(kind):
    assert run_script(FORKS_WITH_GARBAGE, kind).stdout == f"{int(kind == 'plain')} True\n"


FORKS_AND_EXITS = """
import os, sys, types
import cump

def note():
    log.write("kept")

sys.modules["torch.cuda"] = types.SimpleNamespace(is_initialized=lambda: True)
if child := os.fork():
    os.waitpid(child, 0)
else:
    log = open(sys.argv[1], "w")
    note()
"""


def test_a_fork_after_cuda_has_started_flushes_its_own_files_as_it_exits(tmp_path):
    run_script(FORKS_AND_EXITS, tmp_path / "log")
    assert (tmp_path / "log").read_text() == "kept"
