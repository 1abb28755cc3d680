"""A program may close every descriptor, as a daemon does, and open its own files under the same numbers."""

import os
import socket
import tempfile
import time

import numpy as np
import pytest

import cump
from tests.support.processes import PATIENCE, in_fresh_interpreter
from tests.support.tensors import MIB, filled, value_of
from tests.support.usage import Usage
from tests.transport.common import blocked, get_values, put_values, round_trip

COUNT = 24
TEXT = b"the program's own"


def own_files():
    files = [tempfile.TemporaryFile(buffering=0) for _ in range(COUNT)]  # noqa: SIM115
    for file in files:
        file.write(TEXT)

    def are_untouched():
        return all((file.tell(), os.pread(file.fileno(), 100, 0)) == (len(TEXT), TEXT) for file in files)

    return are_untouched


def own_sockets():
    """Each has bytes waiting, which a stray read would take and a stray write would add to."""
    ends = [end for _ in range(COUNT // 2) for end in socket.socketpair()]
    for end in ends:
        end.send(TEXT)
    return lambda: all(end.recv(100, socket.MSG_PEEK | socket.MSG_DONTWAIT) == TEXT for end in ends)


def close_and_reuse(kind):
    os.closerange(3, 1024)
    return {"files": own_files, "sockets": own_sockets, "nothing": lambda: lambda: True}[kind]()


def holds_in_a_forked_child(condition):
    if (pid := os.fork()) == 0:
        try:
            os._exit(0 if condition() else 1)
        finally:
            os._exit(2)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("kind", ["files", "sockets", "nothing"])
@in_fresh_interpreter
def test_queues_go_on_working_and_leave_the_new_descriptors_alone(kind):
    usage, q = Usage(), cump.Queue()
    put_values(q, [1, 2], "cpu", MIB)
    kept, keeper = q.get(), cump.stats()["keeper_pid"]
    are_untouched = close_and_reuse(kind)
    assert holds_in_a_forked_child(are_untouched)

    put_values(q, [3], "cpu", 40 * MIB)  # This needs a new segment, and the next a larger ledger.
    q.put_many(range(5000))
    assert get_values(q, 2) == [2, 3]
    assert q.get_many(5000) == list(range(5000))
    assert holds_in_a_forked_child(lambda: put_values(q, [4], "cpu", 80 * MIB) or are_untouched())
    assert (get_values(q, 1), value_of(kept), cump.stats()["keeper_pid"]) == ([4], 1, keeper)
    del kept
    usage.wait_until_released()
    cump.empty_cache()
    assert are_untouched()


@in_fresh_interpreter
def test_a_waiting_reader_and_a_shared_array_outlast_the_closing():
    q, shared = cump.Queue(), cump.empty(MIB, np.uint8)
    shared[:] = 7
    reader = blocked(q.get)
    are_untouched = close_and_reuse("sockets")
    time.sleep(1)  # Time for the keeper to take the closing for an exit, if it would.
    _overwriters = round_trip([filled(-1, "cpu", MIB) for _ in range(4)])
    q.put(shared)
    assert value_of(reader.result(PATIENCE)) == 7
    assert are_untouched()


@in_fresh_interpreter
def test_a_forked_child_that_closes_its_descriptors_can_still_send():
    q = cump.Queue()

    def send_as_a_daemon():
        are_untouched = close_and_reuse("files")
        put_values(q, [1], "cpu", 40 * MIB)
        return are_untouched()

    assert holds_in_a_forked_child(send_as_a_daemon)
    assert get_values(q, 1) == [1]
