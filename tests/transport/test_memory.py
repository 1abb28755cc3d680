"""Memory is held as long as a reader needs it, and no longer."""

import os
import resource
from pathlib import Path

import numpy as np
import psutil
import pytest

import cump
from tests.support.gpu import card_used_bytes
from tests.support.processes import PATIENCE, Children, in_fresh_interpreter, wait_until
from tests.support.tensors import KIB, MIB, address_of, filled, finish_work, value_of
from tests.transport.common import (
    ask,
    blocked,
    get_values,
    hold_one,
    in_thread,
    put_and_idle,
    put_values,
    round_trip,
)


def test_a_view_holds_its_message_until_the_last_reference_goes(device, usage):
    q = cump.Queue()
    q.put([filled(1, device, MIB), filled(2, device, MIB)])
    view = q.get(timeout=PATIENCE)[1][10:20]
    for value in range(3, 10):
        q.put([filled(value, device, MIB), filled(value, device, MIB)])
        q.get(timeout=PATIENCE)
    assert value_of(view) == 2
    assert usage.used(device) >= 2 * MIB
    del view
    usage.wait_until_released()


def test_a_tensor_outlives_its_queue(device):
    tensor = round_trip(filled(1, device))
    cump.empty_cache()
    round_trip(filled(2, device))
    assert value_of(tensor) == 1


def test_a_tensor_may_be_dropped_by_any_thread(device, usage):
    kept = [round_trip(filled(1, device))]
    in_thread(kept.clear).result(PATIENCE)
    usage.wait_until_released()


@pytest.mark.parametrize("how", ["closed", "forgotten"])
def test_unread_messages_go_with_the_last_handle(device, usage, how):
    q = cump.Queue()
    put_values(q, range(3), device, MIB)
    assert usage.used(device) >= 3 * MIB
    if how == "closed":
        q.close()
    else:
        del q
    usage.wait_until_released()


def test_a_reader_that_drops_a_tensor_and_goes_idle_gives_it_back(children, device, usage):
    q = cump.Queue()
    put_values(q, [1], device, MIB)
    reader, pipe = children.converse(hold_one, q)
    assert pipe.recv() == 1
    (held,) = [entry["held_bytes"] for entry in cump.stats()["processes"] if entry["pid"] == reader.pid]
    assert MIB <= sum(held.values()) < 2 * MIB
    assert ask(pipe, "drop") == "dropped"
    usage.wait_until_released()


def test_empty_cache_returns_idle_segments_at_once(device, usage):
    round_trip(filled(1, device, 32 * MIB))
    usage.wait_until_released()
    assert usage.reserved(device) >= 32 * MIB
    cump.empty_cache()
    assert usage.reserved(device) <= 0


def mapped_memfd_bytes(pid):
    return sum(area.size for area in psutil.Process(pid).memory_maps() if "memfd:" in area.path)


@in_fresh_interpreter
def test_idle_segments_leave_every_process_while_all_are_idle_or_blocked():
    """Nothing here calls cump while it waits: the count is the kernel's."""
    q = cump.Queue()
    size = 128 * MIB
    with Children() as children:
        sender, pipe = children.converse(put_and_idle, q, [1], "cpu", size)
        pipe.recv()
        tensor = q.get()
        pids = os.getpid(), sender.pid
        before = {pid: mapped_memfd_bytes(pid) for pid in pids}
        del tensor
        blocked(q.get)
        for pid in pids:
            wait_until(lambda pid=pid: mapped_memfd_bytes(pid) <= before[pid] - size, "the unmapping", 10)
        assert sum(memory["reserved_bytes"] for memory in cump.stats()["memory"]) < size


def send_rounds(pipe, q, device, nbytes, rounds):
    tensor = filled(0, device, nbytes)
    for _ in range(rounds):
        tensor += 1
        q.put(tensor, timeout=PATIENCE)
    pipe.recv()


def test_rounds_of_large_messages_level_off_and_the_memory_returns_while_the_sender_idles(
    children, device, usage
):
    nbytes, rounds = (16 * MIB, 100) if device == "cpu" else (256 * MIB, 500)
    q = cump.Queue(16)
    children.converse(send_rounds, q, device, nbytes, rounds)
    wait_until(q.full, "the queue to fill")
    peak = 0
    for number in range(1, rounds + 1):
        assert float(q.get(timeout=PATIENCE)[-1]) == number
        peak = max(peak, usage.reserved(device))
    assert peak < 1.5 * (16 + 1) * nbytes
    wait_until(lambda: usage.reserved(device) < nbytes, "the segments to retire", 10)


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_gpu_memory_returns_to_the_driver_while_the_sender_idles(children):
    q = cump.Queue()
    _, pipe = children.converse(put_and_idle, q, range(8), "cuda", 256 * MIB)
    pipe.recv()
    assert get_values(q, 1) == [0]
    before = card_used_bytes()
    assert get_values(q, 7) == list(range(1, 8))
    wait_until(lambda: card_used_bytes() <= before - 6 * 256 * MIB, "the driver's count to fall", 10)


@in_fresh_interpreter
def test_a_million_messages_leave_memory_flat():
    q = cump.Queue()
    array = np.zeros(4, np.int64)

    def pass_messages(count):
        for number in range(count):
            array[0] = number
            q.put(array)
            assert q.get()[0] == number
        return psutil.Process().memory_info().rss, psutil.Process().num_fds()

    memory_before, descriptors_before = pass_messages(50_000)
    memory, descriptors = pass_messages(1_000_000)
    assert memory - memory_before < 2 * MIB
    assert descriptors <= descriptors_before
    assert cump.stats()["blocks"] == 0


@in_fresh_interpreter
def test_thousands_of_tensors_are_kept_under_a_low_descriptor_limit(device):
    round_trip(filled(0, device))
    limit = psutil.Process().num_fds() + 32
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    q = cump.Queue()
    put_values(q, range(5000), device, 16 * KIB)
    kept = [q.get(timeout=PATIENCE) for _ in range(5000)]
    assert [value_of(tensor) for tensor in kept[::50]] == list(range(0, 5000, 50))


def test_a_large_message_does_not_depend_on_the_size_of_dev_shm():
    got = round_trip(filled(1, "cpu", 512 * MIB))
    assert value_of(got) == 1
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= address_of(got) < end:
            assert "/memfd:" in line
            return
    pytest.fail("the tensor is in no mapping")


@in_fresh_interpreter
def test_running_out_of_host_memory_names_the_holders_and_the_queue_goes_on():
    q = cump.Queue(2)
    held = round_trip(filled(1, "cpu", MIB))
    put_values(q, [2])
    too_large = np.zeros(256 * MIB, np.uint8)
    room = psutil.Process().memory_info().vms + 128 * MIB
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    with pytest.raises(cump.OutOfMemoryError, match=str(os.getpid())):
        q.put(too_large)
    q.put_nowait(held + 2)
    assert get_values(q, 2) == [2, 3]


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_a_full_gpu_first_empties_torchs_cache_and_then_raises(torch, usage):
    q = cump.Queue()
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    large = torch.ones(free // 10 * 4, dtype=torch.uint8, device="cuda")
    torch.empty_like(large)  # Left in torch's cache, where it takes the room that the message needs.
    q.put(large)
    with pytest.raises(cump.OutOfMemoryError):
        q.put(large)
    assert q.get(timeout=PATIENCE)[-1] == 1
    q.put(large)
    assert q.get(timeout=PATIENCE)[-1] == 1
    del large
    finish_work("cuda")
    usage.wait_until_released()
    torch.cuda.empty_cache()
