"""The simulator catches what the other tests rely on it to catch."""

import ctypes
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import pytest

from tests.sim import arrays, control
from tests.sim.control import MIB, CudaError, Persistence, check
from tests.sim.machine import Peer, PeerFailed, simulated
from tests.support.processes import wait_until

CUDA_ERROR_NOT_READY = 600
RELAXED = 2
GRANULE = c_size_t(2 * MIB)


def find(name, version=12050):
    address = c_void_p()
    control.library().cuGetProcAddress_v2(name.encode(), byref(address), version, c_uint64(0), None)
    return address.value and ctypes.CFUNCTYPE(ctypes.c_int)(address.value)


def call(name, *args):
    check(find(name)(*args))


def result_of(name, *args, kind=c_void_p):
    result = kind()
    call(name, byref(result), *args)
    return result


def context_event():
    event = result_of("cuEventCreate", 0)
    call("cuCtxRecordEvent", result_of("cuCtxGetCurrent"), event)
    return event


def exported_allocation(for_rdma=False):
    pinned, as_descriptor, on_device = 1, 1, 1
    properties = (ctypes.c_int * 8)(pinned, as_descriptor, on_device, 0, 0, 0, for_rdma << 8)
    handle = result_of("cuMemCreate", GRANULE, properties, c_uint64(0))
    fd = result_of("cuMemExportToShareableHandle", handle, as_descriptor, c_uint64(0), kind=ctypes.c_int)
    call("cuMemRelease", handle)
    return fd.value


@simulated
def test_a_held_stream_runs_nothing_until_its_gate_opens():
    array = arrays.empty(4).write(1)
    array.read()
    with arrays.Stream() as side:
        side.hold("write")
        array.write(2)
    assert array.read().tolist() == [1] * 4
    control.open_gate("write")
    side.synchronize()
    assert array.peek().tolist() == [2] * 4


@simulated
def test_a_context_event_waits_for_every_stream():
    arrays.set_device(0)
    side = arrays.Stream()
    side.hold("kernel")
    event = context_event()
    assert find("cuEventQuery")(event) == CUDA_ERROR_NOT_READY
    control.open_gate("kernel")
    side.synchronize()
    call("cuEventQuery", event)


@simulated
def test_a_context_event_breaks_another_threads_capture():
    def record():
        arrays.set_device(0)
        with pytest.raises(CudaError, match="STREAM_CAPTURE_UNSUPPORTED"):
            context_event()

    with pytest.raises(CudaError, match="invalidated"), arrays.Stream().capture():
        thread = threading.Thread(target=record)
        thread.start()
        thread.join()


@simulated
def test_freeing_waits_for_a_green_context_and_breaks_no_capture_from_a_relaxed_thread():
    def free():
        arrays.set_device(0)
        call("cuThreadExchangeStreamCaptureMode", byref(ctypes.c_int(RELAXED)))
        call("cuMemFree", result_of("cuMemAlloc", c_size_t(1)))
        return array.peek().tolist()

    with arrays.GreenContext():
        arrays.current_stream().hold("write")
        array = arrays.empty(1).write(7)
    assert array.read().tolist() == [0]  # The primary context's default stream is another one.
    with arrays.Stream().capture(), ThreadPoolExecutor() as pool:
        freeing = pool.submit(free)
        wait_until(lambda: "cuMemFree" in control.calls(), "the thread to call cuMemFree")
        control.open_gate("write")
        assert freeing.result() == [7]


@simulated
def test_rdma_memory_is_refused_where_the_gpu_has_none():
    call("cuInit", 0)
    with pytest.raises(CudaError, match="INVALID_DEVICE"):
        exported_allocation(for_rdma=True)


@simulated(SIM_PLATFORM="peers")
def test_peer_access_covers_ordinary_allocations():
    array = arrays.empty(1).write(7)
    array.read()
    arrays.enable_peer_access(1, 0)
    copies = [array.to(1), arrays.empty(1, device=1)]
    contexts = [result_of("cuDevicePrimaryCtxRetain", device) for device in (0, 1)]
    arrays.set_device(1)
    to, source = c_void_p(copies[1].data.ptr), c_void_p(array.data.ptr)
    call("cuMemcpyPeerAsync", to, contexts[1], source, contexts[0], c_size_t(4), None)
    assert [copy.read().tolist() for copy in copies] == [[7], [7]]


@simulated
def test_a_poisoned_context_runs_nothing_more():
    array = arrays.empty(4)
    arrays.current_stream().hold("fault")
    arrays.current_stream().poison()
    array.write(1)
    control.open_gate("fault")
    with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
        array.read()
    assert not array.peek().any()


@simulated(SIM_MEMORY=str(3 * MIB))
def test_an_allocation_lasts_as_long_as_its_descriptor():
    call("cuInit", 0)
    fd = exported_allocation()
    assert Peer(control.memory_used).join() == 2 * MIB
    with pytest.raises(CudaError, match="OUT_OF_MEMORY"):
        exported_allocation()
    os.close(fd)
    assert control.memory_used() == 0
    assert control.contexts_ever() == []


@pytest.mark.parametrize(
    ("visible", "gpus"), [("0,1", [0, 1]), ("1,0", [1, 0]), ("1", [1, -1]), ("", [-1, -1])]
)
@simulated
def test_visible_devices_reorder_and_hide_gpus(visible, gpus):
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    assert [control.library().sim_physical_gpu(ordinal) for ordinal in (0, 1)] == gpus


@simulated(SIM_PLATFORM="old-driver")
def test_an_old_driver_has_no_context_events():
    assert find("cuEventRecord", 12000)
    assert not find("cuCtxRecordEvent", 12000)
    assert not find("cuCtxRecordEvent", 12050)


@pytest.mark.parametrize(
    ("persistence", "failures"),
    [
        (Persistence.ONCE, [False, True, False, False]),
        (Persistence.THAT_FUNCTION, [False, True, True, False]),
        (Persistence.EVERY_FUNCTION, [False, True, True, True]),
    ],
)
@simulated
def test_the_chosen_call_fails(persistence, failures):
    with control.failing("cuInit", 2, persistence) as fault:
        codes = [find("cuInit")(0) for _ in range(3)] + [find("cuCtxSetCurrent")(None)]
    assert fault.fired
    assert [code != 0 for code in codes] == failures
    assert control.calls() == {"cuInit": 3, "cuCtxSetCurrent": 1}


@simulated
def test_a_view_keeps_its_memory():
    array = arrays.asarray(np.arange(6), device=1)[2:]
    assert (array.gpu, array.read().tolist()) == (1, [2, 3, 4, 5])
    del array
    assert control.memory_used(1) == 0


def create_an_event_with_no_context():
    call("cuInit", 0)
    result_of("cuEventCreate", 0)


def free_the_source_of_a_queued_copy():
    arrays.current_stream().hold("copy")
    copy = arrays.empty(4).clone()
    control.open_gate("copy")
    copy.read()


def copy_from_a_mapping_that_names_no_peer():
    arrays.enable_peer_access(1, 0)
    handle = result_of("cuMemImportFromShareableHandle", c_void_p(exported_allocation()), 1)
    address = result_of("cuMemAddressReserve", GRANULE, c_size_t(0), None, c_uint64(0))
    call("cuMemMap", address, GRANULE, c_size_t(0), handle, c_uint64(0))
    on_device, read_and_write = 1, 3
    call("cuMemSetAccess", address, GRANULE, (ctypes.c_int * 3)(on_device, 0, read_and_write), c_size_t(1))
    copy = arrays.empty(1, device=1)
    arrays.current_stream(1).copy(copy.data.ptr, address, 4)
    copy.read()


@pytest.mark.parametrize(
    ("misuse", "reason"),
    [
        (create_an_event_with_no_context, "no current context"),
        (free_the_source_of_a_queued_copy, "unmapped"),
        (copy_from_a_mapping_that_names_no_peer, "GPU 1 has no access"),
    ],
)
@simulated(SIM_PLATFORM="peers")
def test_misuse_aborts(misuse, reason):
    with pytest.raises(PeerFailed, match=f"ended with {-signal.SIGABRT}"):
        Peer(misuse).join()
    log = Path(os.environ["SIM_MACHINE"], "stderr")
    assert reason in log.read_text()
    log.write_text("")
